"""The built-in engine, the log and the transformers back end together, above all on mixtures of experts."""

import asyncio
import pickle
import threading
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import architectures, learning, tiny
from support.engines import Rig
from support.learning import gradient, relative_error, weights

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Prompt, Score
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.builtin import BuiltinEngine
from grpo_core.engines.interface import EngineSpec, Request
from grpo_core.learner.learner import Learner, join_ranks
from grpo_core.learner.sharded_tensors import local
from grpo_core.models.shape import shape_of
from grpo_core.models.source import ModelSource
from grpo_core.objectives.grpo_update import UPDATE
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.layouts import stored_routing
from grpo_core.planning.memory import EngineMemory
from grpo_core.planning.needs import step_bytes
from grpo_core.planning.plan import plan
from grpo_core.sampling.episode import Transcript
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import Sampler, SamplingRound
from grpo_core.store.folder import RunFolder
from grpo_core.store.schema import trained_samples
from grpo_core.tracking.warnings import GAP
from grpo_core.weights.process_groups import host_store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

SETTINGS = {"num_unique_prompts_rollout": 2, "num_samples_per_prompt_rollout": 4, "response_length": 12}
SETTINGS |= {"learning_rate": 1e-2, "total_episodes": 24, "async_steps": 0}
PROMPTS = [Prompt("id", sample.prompt_P, (), ()) for sample in tiny.samples((3, [1]), (8, [1]))]
TIMEOUT = timedelta(minutes=3)


def engine_for(model, **settings):
    routing = stored_routing(learning.config(**settings), shape_of(ModelSource(model).hf_config()))
    return BuiltinEngine(EngineSpec(model, "float32", 64, 64, routing=routing), learning.CPU)


def store_steps(engine, run, steps=1, after_each=lambda step: None):
    folder = RunFolder(str(run))

    async def score(prompt, completions, memory, evolve):
        return [Score(float(index)) for index in range(len(completions))]

    async def fill():
        producer = GroupProducer([engine.generate], score)
        sampler = Sampler(learning.config(**SETTINGS), PROMPTS, (tiny.EOS,), producer, folder.rollouts)
        for step in range(steps):
            await sampler.advance(step)
            await sampler.filter(SamplingRound(step, 0))
            after_each(step)

    asyncio.run(fill())
    return folder


def learner_of(model, folder):
    config, source = learning.config(**SETTINGS), ModelSource(model)
    return Learner(
        config, UPDATE, source, folder, learning.CPU, plan(config, shape_of(source.hf_config()), Hardware(0))
    )


@pytest.mark.parametrize(
    ("model_type", "is_cached"),
    [("qwen3_moe", True), ("gemma2", True), ("qwen3_vl", True), ("mamba", False)],
)
def test_the_engine_serves_the_model_and_follows_the_learner(
    architecture_folder, tmp_path, model_type, is_cached
):
    model, metrics = architecture_folder(model_type), []
    engine, learner = engine_for(model), learner_of(model, RunFolder(str(tmp_path)))

    def train_and_sync(step):
        metrics.append(learner.train(step))
        learner.send(step + 1, lambda weights: engine._load(list(weights)))

    store_steps(engine, tmp_path, 2, train_and_sync)

    assert max(one["debug/vllm_vs_local_logprob_diff_max"] for one in metrics) < 1e-3
    assert (asyncio.run(engine.warnings()) == []) == is_cached
    if model_type == "qwen3_moe":
        assert metrics[1]["experts/replayed_share"] > 0.7 and metrics[1]["experts/overruled_share"] == 0
        assert 1 < metrics[1]["experts/max_load"] <= 2, "two of four experts take each token"


def test_nothing_is_trained_if_the_engine_computes_another_model(architecture_folder, tmp_path):
    model = architecture_folder("mistral")
    engine = engine_for(model)
    engine._model.config.sliding_window = 3
    learner = learner_of(model, store_steps(engine, tmp_path))
    before = weights(learner.state.policy)

    with pytest.raises(RunError, match="do not compute the same model"):
        learner.train(0)

    torch.testing.assert_close(weights(learner.state.policy), before, rtol=0, atol=0)


def test_samples_from_an_fp8_cache_are_checked_on_olmo_core_too(model_folder, tmp_path, monkeypatch):
    engine = engine_for(model := model_folder("llama"))
    engine._model.model.layers[0].self_attn.k_proj.weight.data.zero_()
    with monkeypatch.context() as patch:
        patch.setitem(SETTINGS, "vllm_kv_cache_dtype", "fp8")
        folder = store_steps(engine, tmp_path)

    with pytest.raises(RunError, match="do not compute the same model"):
        learner_of(model, folder).train(0)


def swayed_samples(model, run, **settings):
    """From an engine whose routers settle near ties in another way, as rounding would make them."""
    engine = engine_for(model, **settings)

    def sway(router, args, output):
        probs_SE = output[0].softmax(dim=1)
        is_prompt = len(probs_SE) > 8
        ids_SK = (output[0] + torch.tensor([0, 0.5, 0, -0.5]) * (not is_prompt)).topk(2).indices
        return output[0], probs_SE.gather(1, ids_SK), ids_SK

    for layer in engine._model.model.layers:
        layer.mlp.gate.register_forward_hook(sway)
    return trained_samples(store_steps(engine, run).rollouts.read(0)[0])


def test_replaying_the_stored_routing_closes_the_gap_to_the_engine(architecture_folder, tmp_path):
    model = architecture_folder("qwen3_moe")
    with_routing = swayed_samples(model, tmp_path / "with")
    without = swayed_samples(model, tmp_path / "without", routing_replay=False)

    got, replayed = gradient(learning.state(model, **SETTINGS), with_routing)
    _, own = gradient(learning.state(model, **SETTINGS), without)

    assert replayed[GAP] < 1e-4 < 0.01 < own[GAP]
    assert replayed["experts/overruled_share"] > 0.02 and own["experts/replayed_share"] == 0
    assert got["model.layers.0.mlp.gate.weight"].norm() > 0
    other_split = learning.state(model, **SETTINGS, share_prompts=False, gradient_checkpointing=True)
    assert relative_error(gradient(other_split, with_routing)[0], got) < 1e-4


def test_an_episode_keeps_each_turns_routing_and_has_none_for_a_tools_output(architecture_folder):
    first, second = asyncio.run(
        engine_for(architecture_folder("qwen3_moe")).generate(Request(PROMPTS[0].tokens_P, 2, 3))
    )
    transcript = Transcript(20, mask_observations=True)
    transcript.add(first)
    transcript.add_observation([7, 8])
    transcript.add(second)

    unknown = np.full_like(first.routing_TLK[:2], -1)
    expected = np.concatenate([first.routing_TLK, unknown, second.routing_TLK])
    np.testing.assert_array_equal(transcript.joined("stop").routing_TLK, expected)


def test_a_plan_counts_the_parameters_and_the_routing(architecture_folder):
    model = architecture_folder("qwen3_moe")
    shape = shape_of(ModelSource(model).hf_config())
    on, off = (step_bytes(learning.config(**SETTINGS, routing_replay=x), shape) for x in (True, False))

    assert shape.parameters == architectures.load(model).num_parameters()
    assert on - off == 8 * 12 * 2 * 2, "samples, tokens, layers and experts"


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3_text"])
def test_a_sync_lands_every_tensor_in_vllm(architecture_folder, importing_vllm, model_type):
    model = architecture_folder(model_type, head_scale=1.0)
    state, shape = learning.state(model, **SETTINGS), shape_of(ModelSource(model).hf_config())
    spec = EngineSpec(model, "float32", 64, 64, is_mixture=shape.is_mixture, routing=shape.routing)

    async def build():
        from grpo_core.engines.vllm.engine import VllmEngine

        return VllmEngine(spec, EngineConfig(vllm_enforce_eager=True), EngineMemory(0.02, 2**26))

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with importing_vllm():
        engine = asyncio.run_coroutine_threadsafe(build(), loop).result()
    try:
        rig = Rig(engine, loop, ModelSource(model), state.policy)
        rig.connect("cpu")
        rig.scramble()
        stale = rig.generate()
        rig.sync()
        assert rig.gap(rig.generate()) < 1e-4 < 0.1 < rig.gap(stale)
    finally:
        engine.close()
        loop.call_soon_threadsafe(loop.stop)


LAYOUTS = {
    "sharded": {"gradient_checkpointing": True, "optimizer_type": "muon", "ref_policy_update_freq": 1}
    | {"load_ref_policy": True},
    "replicated, with LoRA": {"fsdp_num_replicas": 2, "use_peft": True, "lora_r": 3},
}


def step_of(model, samples, **settings):
    state = learning.state(model, **SETTINGS, pack_length=44, **settings)
    experts = state.policy.model.model.layers[0].mlp.experts.down_proj
    return len(local(experts)), *gradient(state, samples)


def rank_main(rank, address, model, samples, path):
    torch.set_num_threads(1)
    join_ranks(address, rank, 2, learning.CPU, TIMEOUT)
    results = {
        (name, count): step_of(model, samples[:count], num_learners_per_node=[2], **settings)
        for name, settings in LAYOUTS.items()
        for count in (1, 8)  # one sample leaves a rank with an empty row
    }
    if rank == 0:
        path.write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


@pytest.mark.long
def test_two_ranks_each_hold_half_the_experts_and_give_one_ranks_step(architecture_folder, tmp_path):
    model = architecture_folder("qwen3_moe")
    samples = swayed_samples(model, tmp_path / "run")
    _store, address = host_store("127.0.0.1", TIMEOUT)
    torch.multiprocessing.spawn(rank_main, (address, model, samples, tmp_path / "results"), 2)

    for (name, count), (held, got, metrics) in pickle.loads((tmp_path / "results").read_bytes()).items():
        settings = {key: value for key, value in LAYOUTS[name].items() if key != "fsdp_num_replicas"}
        _, expected, alone = step_of(model, samples[:count], **settings)
        assert held == (2 if name == "sharded" else 4)
        assert relative_error(got, expected) < 1e-4
        assert metrics["experts/max_load"] == alone["experts/max_load"]
