"""The learner as a reader of the log: repeated calls, checkpoints, catching up and export."""

import asyncio
import json
import shutil

import pytest
import torch
from support import learning, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_core import RunError
from grpo_core.common.rollouts import Prompt, Score
from grpo_core.engines.builtin import BuiltinEngine
from grpo_core.engines.interface import EngineSpec
from grpo_core.learner import export
from grpo_core.learner.conversion import gather_weights
from grpo_core.models.source import ModelSource
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import Sampler, SamplingRound
from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

SETTINGS = {
    "num_unique_prompts_rollout": 2,
    "num_samples_per_prompt_rollout": 4,
    "response_length": 6,
    "total_episodes": 24,
    "learning_rate": 1e-3,
}
SETTINGS |= {"load_ref_policy": True, "beta": 0.1, "ref_policy_update_freq": 1, "lr_scheduler_type": "cosine"}


@pytest.fixture
def folder(tmp_path, model_folder):
    """Three stored steps."""
    folder = RunFolder(str(tmp_path))
    prompts = [Prompt("id", sample.prompt_P, (), ()) for sample in tiny.samples((3, [1]), (5, [1]))]

    async def score(prompt, completions, memory, evolve):
        return [Score(float(index)) for index in range(len(completions))]

    async def fill():
        engine = BuiltinEngine(EngineSpec(model_folder("llama"), "float32", 64, 64), learning.CPU)
        producer = GroupProducer([engine.generate], score)
        sampler = Sampler(learning.config(**SETTINGS), prompts, (tiny.EOS,), producer, folder.rollouts)
        for step in range(3):
            await sampler.advance(step)
            await sampler.filter(SamplingRound(step, 0))

    asyncio.run(fill())
    return folder


@pytest.fixture
def new_learner(folder, model_folder):
    def build(version=0, variant="llama", **settings):
        config, source = learning.config(**SETTINGS | settings), ModelSource(model_folder(variant))
        return learning.learner(config, source, folder, version)

    return build


def weights(learner):
    return {name: tensor.clone() for name, tensor in gather_weights(learner.state.policy, torch.float32)}


def test_a_repeated_call_does_not_update_twice_and_one_out_of_turn_is_refused(new_learner):
    learner = new_learner()
    metrics, after = learner.train(0), weights(learner)

    assert learner.train(0) == metrics
    torch.testing.assert_close(weights(learner), after, rtol=0, atol=0)
    with pytest.raises(RunError, match="has trained 1 steps"):
        learner.train(2)


def test_catching_up_gives_the_same_bits_even_if_the_settings_have_since_changed(new_learner):
    learner = new_learner()
    learner.train(0)
    learner.checkpoint(1)
    for step in (1, 2):
        learner.train(step)

    resumed = new_learner(version=1, learning_rate=0.5, beta=0.9, total_episodes=800)
    for step in (1, 2):
        resumed.train(step)

    torch.testing.assert_close(weights(resumed), weights(learner), rtol=0, atol=0)


def test_a_damaged_checkpoint_is_passed_over_and_later_written_again(new_learner, folder):
    learner = new_learner()
    for step in range(2):
        learner.train(step)
        learner.checkpoint(step + 1, wait=False)
    learner.checkpoint(2)
    shard = "checkpoints/000002/__0_0.distcp"
    data = bytearray(folder.storage.read(shard))
    data[len(data) // 2] ^= 1
    folder.storage.write(shard, bytes(data))

    resumed = new_learner(version=3)

    assert resumed.version == 1
    assert resumed.damaged_checkpoints == [f"{folder.url}/{shard} is not as it was written"]
    resumed.train(1)
    resumed.checkpoint(2)
    torch.testing.assert_close(weights(new_learner(version=3)), weights(learner), rtol=0, atol=0)
    assert folder.storage.names("checkpoints") == ["000001", "000002"]


def test_an_upload_that_fails_in_the_background_is_reported_and_prunes_nothing(new_learner, folder):
    learner = new_learner(keep_last_n_checkpoints=1)
    learner.train(0)
    learner.checkpoint(1)
    learner.train(1)

    def refuse(*_):
        raise PermissionError("read-only")

    folder.checkpoints.seal = refuse
    learner.checkpoint(2, wait=False)
    for call in (lambda: learner.checkpoint(2), lambda: learner.train(2)):
        with pytest.raises(PermissionError):
            call()
    assert folder.checkpoints.versions() == [1]


def test_half_updated_weights_are_never_saved_or_served(new_learner):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    learner = new_learner()
    learner.state.optimizer.step = out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        learner.train(0)
    for call in (lambda: learner.train(0), lambda: learner.checkpoint(1), lambda: learner.gather(0, list)):
        with pytest.raises(RunError, match="failed half way"):
            call()


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_every_family_exports_in_shards_and_loads_in_transformers(
    new_learner, folder, model_folder, monkeypatch, variant
):
    monkeypatch.setattr(export, "SHARD_BYTES", 200_000)
    shutil.copytree(
        model_folder(variant), f"{folder.url}/tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
    )
    folder.storage.write("model/model.safetensors", b"left by an earlier export")
    learner = new_learner(variant=variant)
    learner.train(0)

    learner.export(1, "model", (tiny.EOS, 5))

    model = AutoModelForCausalLM.from_pretrained(f"{folder.url}/model")
    torch.testing.assert_close(dict(model.named_parameters()), weights(learner), rtol=0, atol=0)
    assert (
        len(set(json.loads(folder.storage.read("model/model.safetensors.index.json"))["weight_map"].values()))
        > 2
    )
    assert model.generation_config.eos_token_id == [tiny.EOS, 5]
    assert AutoTokenizer.from_pretrained(f"{folder.url}/model").chat_template == tiny.TEMPLATE
