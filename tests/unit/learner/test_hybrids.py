"""Olmo-Hybrid and Qwen3.5: packing resets the recurrent state, and their files keep their layout."""

import shutil
from importlib import import_module
from inspect import unwrap

import pytest
import torch
from support import learning, tiny
from support.learning import gradient, plain_gradient, relative_error
from support.running import grpo, write_recipe
from transformers import AutoModelForCausalLM

from grpo_core import InputError
from grpo_core.learner.conversion import check_round_trip
from grpo_core.learner.lora_export import export_adapter
from grpo_core.learner.updates import sample_logprobs
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import tensor_in
from grpo_core.planning.layouts import check_layout
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.record import RunRecord

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

# Among them: a sample that is longer than the rule's chunk of 64, and two that take one token each.
SAMPLES = tiny.samples((6, [2, 90, 4]), (1, [1, 1]), (3, [18, 5]))
PATHS = ["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in ("kernels", "float32 torch"))]


@pytest.fixture(autouse=True)
def transformers_in_plain_torch(monkeypatch):
    """Or where they are installed, it would use the kernels that are being tested."""
    for family in ("olmo_hybrid", "qwen3_5"):
        module = import_module(f"transformers.models.{family}.modeling_{family}")
        plain = unwrap(module.torch_chunk_gated_delta_rule)
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", plain)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("olmo-hybrid", {}),
        ("olmo-hybrid-nope", {"gradient_checkpointing_modules": ["attention"]}),
        ("qwen3.5", {"gradient_checkpointing": True}),
    ],
)
def test_packed_rows_give_the_gradient_of_samples_on_their_own(
    model_folder, monkeypatch, variant, settings, path
):
    device = learning.CPU if path == "cpu" else torch.device("cuda:0")
    if path == "kernels":
        pytest.importorskip("fla", reason="needs flash-linear-attention")
    if path == "float32 torch":
        monkeypatch.setattr("grpo_core.learner.backends.olmo_core.delta_net.find_spec", lambda _: None)
        settings = settings | {"model_dtype": "float32", "compile_model": False, "attention_backend": "sdpa"}
    check_round_trip(ModelSource(model_folder(variant)))
    state = learning.state(model_folder(variant), device, **settings)

    got, metrics = gradient(state, SAMPLES)

    def in_transformers(dtype):
        plain_gradient(model := tiny.model(variant).to(dtype), SAMPLES, state.config)
        for parameter in model.parameters():
            parameter.data = parameter.grad
        return {name: tensor_in(model, name).detach().float() for name in got}

    expected = in_transformers(torch.float32)
    # In bfloat16, transformers' own gradient of the decay rates is off by up to a quarter.
    tolerance = 2 * relative_error(in_transformers(torch.bfloat16), expected) if path == "kernels" else 1e-4
    error = relative_error({name: tensor.cpu() for name, tensor in got.items()}, expected)
    print(f"relative error of the worst tensor: {error:.2e}")
    assert error < tolerance
    assert metrics["learner_row_tokens"] == sum(len(s.prompt_P) + len(s.response_T) - 1 for s in SAMPLES)


@pytest.fixture(scope="module")
def with_vision(tmp_path_factory):
    return tiny.save(tiny.with_vision(tiny.model("qwen3.5")), tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("variant", ["olmo-hybrid", "with vision"])
def test_an_export_gives_our_logprobs_in_transformers(model_folder, with_vision, tmp_path, variant, use_peft):
    start = with_vision if variant == "with vision" else model_folder(variant)
    shutil.copytree(start, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    config = learning.config(model_name_or_path=start, learning_rate=1e-2, use_peft=use_peft)
    folder = RunFolder(str(tmp_path))
    folder.write_record(
        RunRecord.model_validate({"settings": config.model_dump(mode="json"), "stop_token_ids": [tiny.EOS]})
    )
    check_round_trip(ModelSource(start))
    learner = learning.learner(config, ModelSource(start), folder)
    gradient(learner.state, SAMPLES)
    learner.version = 1

    learner.export(1, "model", (tiny.EOS,))

    models = [AutoModelForCausalLM.from_pretrained(tmp_path / "model")]
    if use_peft:
        peft = pytest.importorskip("peft", reason="needs peft, of the `test` extra")
        learner.checkpoint(1)
        export_adapter(folder, 1, "adapter")
        base = AutoModelForCausalLM.from_pretrained(start)
        models.append(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    for model in models:
        theirs = [tiny.logprobs(model, s.prompt_P, s.response_T).sum().item() for s in SAMPLES]
        assert sample_logprobs(learner.state, SAMPLES, False) == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    if variant == "with vision":
        assert (
            ModelSource(str(tmp_path / "model")).weight_files().keys()
            == ModelSource(start).weight_files().keys()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["olmo-hybrid", "qwen3.5"])
def test_a_run_on_vllm_learns_and_its_logprobs_stay_the_learners(tmp_path, variant):
    model, steps = tiny.model(variant, head_scale=1.0), 16
    folder = tiny.save(tiny.with_vision(model) if variant == "qwen3.5" else model, tmp_path / "start")
    settings = {"async_steps": 0, "beta": 0, "load_ref_policy": False, "total_episodes": 32 * steps}

    grpo("train", write_recipe(tmp_path, folder, pack_length=512, **settings)).finish()

    rows = list(map(MetricsTable(RunFolder(str(tmp_path / "run")).storage).row, range(steps)))
    gaps = [row["debug/vllm_vs_local_logprob_diff_mean"] for row in rows]
    rewards = [row["unfiltered_scores"] for row in rows]
    print(f"mean gap {sum(gaps) / steps:.4f}, largest {max(gaps):.4f}; rewards {rewards}")
    assert max(gaps) < 0.1  # stale weights give more than 1
    assert min(rewards[-5:]) > 2 * rewards[0] + 1


def test_a_row_cannot_be_split_over_ranks():
    config = learning.config(num_learners_per_node=[2], sequence_parallel_size=2)
    with pytest.raises(InputError, match="must be 1 for recurrent layers"):
        check_layout(config, ModelShape.of(tiny.model("qwen3.5").config))
