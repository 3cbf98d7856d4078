"""Four gloo ranks do what one does, in any layout. One spawn runs them all, since starting ranks is slow."""

import pickle
import shutil
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support import learning, tiny
from support.learning import gradient, moves, plain_gradient, relative_error
from transformers import AutoModelForCausalLM

from grpo_core.learner.conversion import gather_weights
from grpo_core.learner.learner import join_ranks
from grpo_core.learner.updates import sample_logprobs
from grpo_core.models.source import ModelSource
from grpo_core.objectives.grpo_update import train_step
from grpo_core.store.folder import RunFolder
from grpo_core.weights.process_groups import host_store

pytestmark = pytest.mark.slow

RANKS = 4
ODD = {"spare_words": 1}  # 45 words, which no number of ranks here divides
TIMEOUT = timedelta(minutes=3)
SAMPLES = tiny.samples((20, [2, 40, 1, 30]), (7, [10, 19]), (31, [5, 36]), (3, [38]))
SETTINGS = {"response_length": 40, "pack_length": 73, "learning_rate": 1e-3, "record_entropy": True}
HSDP, TENSOR, SEQUENCE = {"fsdp_num_replicas": 2}, {"tensor_parallel_size": 2}, {"sequence_parallel_size": 2}
WHOLE_SAMPLES = {"loss_fn": "gspo", "loss_denominator": "sample", "rho_mask_sequence_level": True}
RECOMPUTED = {"gradient_checkpointing": True}
SCENARIOS = {
    "sharded, tied": ("qwen2-tied", SAMPLES, WHOLE_SAMPLES),
    "replicated": ("olmo2", SAMPLES, {"fsdp_num_replicas": RANKS}),
    "fewer samples than ranks": ("olmo3-sliding", SAMPLES[:1], {}),
    "2 x 2 HSDP": ("olmo3-sliding", SAMPLES, HSDP | RECOMPUTED),
    "tensor": ("olmo3-sliding", SAMPLES, TENSOR),
    "tensor, tied, one sample": ("qwen2-tied", SAMPLES[:1], TENSOR | RECOMPUTED),
    "tensor in replicas": ("llama3-biased", SAMPLES, TENSOR | HSDP),
    "sequence": ("olmo3-sliding", SAMPLES, SEQUENCE | WHOLE_SAMPLES),
    "sequence in replicas, one sample": ("llama", SAMPLES[:1], SEQUENCE | HSDP),
    "more stretches than key heads": ("qwen2-sliding", SAMPLES, {"sequence_parallel_size": 4} | RECOMPUTED),
    "tensor and sequence": (
        "qwen3",
        SAMPLES,
        TENSOR | SEQUENCE | {"gradient_checkpointing_modules": ["attention"]},
    ),
}
PAIRS = tiny.samples((20, [2, 9]), (7, [10, 19]), (3, [5, 30]))
SUPERVISED = {
    "distillation": (tiny.conversations(), {"objective": "sft", "distill_weight": 0.7, "max_seq_length": 50}),
    "wpo": (PAIRS, {"objective": "dpo", "loss_type": "wpo", "beta": 0.1, "max_seq_length": 36}),
}
SPLITS = {"sharded": {}, "tensor and sequence": TENSOR | SEQUENCE}
MOVING_REFERENCE = {"load_ref_policy": True, "beta": 0.5, "ref_policy_update_freq": 1}
LORA = {"load_ref_policy": True, "beta": 0.5, "use_peft": True, "lora_r": 3}
# What is learnt, and the layout that saves the checkpoint.
RESUMES = {
    "adamw": (MOVING_REFERENCE, {}),
    "muon": (
        MOVING_REFERENCE | {"optimizer_type": "muon"},
        TENSOR | RECOMPUTED | {"offload_optimizer": True},
    ),
    "8 bits, offloaded": ({"optimizer_type": "adamw_8bit"}, HSDP | {"offload_optimizer": True}),
    "lora": (LORA, TENSOR | SEQUENCE | RECOMPUTED),
    "lora in replicas": (LORA | {"optimizer_type": "muon"}, HSDP),
}


def learner_of(model, run, version=0, **settings):
    config = learning.config(**SETTINGS, **settings)
    return learning.learner(config, ModelSource(model), RunFolder(run), version)


def weights_after(state, step):
    train_step(state, SAMPLES, step, state.config)
    return learning.weights(state.policy)


def rank_main(rank, address, models, run):
    torch.set_num_threads(1)
    join_ranks(address, rank, RANKS, learning.CPU, TIMEOUT)
    results, ranks = {}, {"num_learners_per_node": [RANKS]}
    for name, (variant, samples, settings) in SCENARIOS.items():
        state = learning.state(models[variant], **ranks, **SETTINGS, **settings)
        parameters = list(state.policy.parameters())
        results[name] = {
            "share": sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters),
            "loaded": learning.weights(state.policy),
            "step": gradient(state, samples),
            "trained": dict(gather_weights(state.policy, torch.float32)),
        }

    for (name, (samples, settings)), (split, layout) in product(SUPERVISED.items(), SPLITS.items()):
        state = learning.state(models["qwen2-tied"], **ranks, **SETTINGS, **settings, **layout)
        results[name, split] = sample_logprobs(state, samples, False), *gradient(state, samples)

    for name, (settings, layout) in RESUMES.items():
        learner = learner_of(models["qwen2-tied"], f"{run}/{name}", **ranks, **settings, **layout)
        after_one = weights_after(learner.state, 0)
        learner.version = 1
        learner.checkpoint(1)
        learner.export(1, "model", (tiny.EOS,))
        with pytest.raises(ZeroDivisionError) if rank == 0 else torch.no_grad():
            learner.gather(1, lambda weights: next(weights) and 1 / 0)
        results[name] = after_one, weights_after(learner.state, 1)
    if rank == 0:
        RunFolder(run).storage.write("results", pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def spawned(model_folder, tmp_path_factory):
    run = str(tmp_path_factory.mktemp("ranks"))
    models = {variant: model_folder(variant, **ODD) for variant, _, _ in SCENARIOS.values()}
    for name in RESUMES:
        shutil.copytree(
            models["qwen2-tied"], f"{run}/{name}/tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
        )
    _store, address = host_store("127.0.0.1", TIMEOUT)
    # A server imports torch and OLMo-core once, for all the ranks. CUDA does not survive its fork.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.set_forkserver_preload(["grpo_core.learner.learner"])
    torch.multiprocessing.start_processes(rank_main, (address, models, run), RANKS, start_method=method)
    return run, pickle.loads(RunFolder(run).storage.read("results"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ranks_give_one_ranks_gradient_and_metrics(spawned, model_folder, one_rank, scenario):
    variant, samples, settings = SCENARIOS[scenario]
    got, metrics = spawned[1][scenario]["step"]
    algorithm = {name: value for name, value in settings.items() if name in WHOLE_SAMPLES}
    state = learning.state(model_folder(variant, **ODD), **SETTINGS, **algorithm)

    assert relative_error(got, plain_gradient(tiny.model(variant, **ODD), samples, state.config)) < 1e-5
    alone = gradient(state, samples)[1]
    for one in (alone, metrics):
        del one["learner_tokens_per_second_step"]
    assert metrics == pytest.approx(alone, rel=1e-4, abs=1e-6)
    assert metrics["learner_loss_tokens"] == sum(len(sample.response_T) for sample in samples)


@pytest.mark.parametrize(("name", "split"), list(product(SUPERVISED, SPLITS)))
def test_ranks_give_one_ranks_result_in_sft_and_dpo(spawned, model_folder, one_rank, name, split):
    (samples, settings), (logprobs, got, metrics) = SUPERVISED[name], spawned[1][name, split]
    state = learning.state(model_folder("qwen2-tied", **ODD), **SETTINGS, **settings)

    assert logprobs == pytest.approx(sample_logprobs(state, samples, False), rel=1e-5)
    expected, alone = gradient(state, samples)
    assert relative_error(got, expected) < 1e-4
    for one in (alone, metrics):
        del one["learner_tokens_per_second_step"]
    assert metrics == pytest.approx(alone, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_rank_holds_its_share_and_the_right_weights_are_gathered(spawned, scenario):
    variant, _, settings = SCENARIOS[scenario]
    result, model = spawned[1][scenario], tiny.model(variant, **ODD)
    weights = dict(model.named_parameters())

    assert result["share"] == pytest.approx(settings.get("fsdp_num_replicas", 1) / RANKS, rel=0.05)
    torch.testing.assert_close(result["loaded"], weights, rtol=0, atol=0)
    for name, parameter in weights.items():
        parameter.grad = result["step"][0][name]
    torch.optim.AdamW(model.parameters(), SETTINGS["learning_rate"], weight_decay=0).step()
    torch.testing.assert_close(result["trained"], weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RESUMES)
def test_a_tied_model_stays_tied_through_training_and_export(spawned, name):
    run, results = spawned
    exported = AutoModelForCausalLM.from_pretrained(f"{run}/{name}/model")

    torch.testing.assert_close(dict(exported.named_parameters()), results[name][0], rtol=0, atol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    start = tiny.model("qwen2-tied", **ODD)
    assert not torch.equal(
        exported.model.layers[0].mlp.up_proj.weight, start.model.layers[0].mlp.up_proj.weight
    )


@pytest.mark.parametrize("name", RESUMES)
def test_one_rank_makes_the_update_of_four_and_goes_on_from_their_checkpoint(
    spawned, model_folder, one_rank, name
):
    (after_one, after_two), settings = spawned[1][name], RESUMES[name][0]
    model, run = model_folder("qwen2-tied", **ODD), f"{spawned[0]}/{name}"
    start = dict(tiny.model("qwen2-tied", **ODD).named_parameters())

    first = weights_after(learner_of(model, run, **settings).state, 0)
    second = weights_after(learner_of(model, run, version=1, **settings).state, 1)

    assert relative_error(moves(first, start), moves(after_one, start)) < 1e-2
    assert relative_error(moves(second, after_one), moves(after_two, after_one)) < 1e-2


def gpu_rank_main(rank, address, model):
    device = torch.device("cuda", rank)
    join_ranks(address, rank, 2, device, TIMEOUT)
    settings = {**SETTINGS, "num_learners_per_node": [2], "use_rho_correction": False}
    for layout in ({}, HSDP, TENSOR, SEQUENCE | RECOMPUTED, TENSOR | {"optimizer_type": "muon"}):
        torch.compiler.reset()
        state = learning.state(model, device, **settings, **layout)
        plain = tiny.model("olmo3-sliding", **ODD).to(device)
        torch.testing.assert_close(
            learning.weights(state.policy), dict(plain.named_parameters()), rtol=0, atol=0
        )
        assert (
            relative_error(gradient(state, SAMPLES)[0], plain_gradient(plain, SAMPLES, state.config)) < 0.1
        ), layout
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_the_plain_gradient_in_each_compiled_layout(model_folder):
    _store, address = host_store("127.0.0.1", TIMEOUT)
    torch.multiprocessing.spawn(gpu_rank_main, (address, model_folder("olmo3-sliding", **ODD)), nprocs=2)
