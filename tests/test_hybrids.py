"""Olmo-Hybrid and Qwen3.5: packing resets the recurrent state, and their files keep their layout."""

import shutil

import learning
import pytest
import tiny
import torch
from learning import gradient, plain_gradient, relative_error
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpo_core import InputError
from grpo_core.learner.conversion import check_round_trip
from grpo_core.learner.layout import check_layout
from grpo_core.learner.learner import Learner
from grpo_core.learner.lora_export import export_adapter
from grpo_core.learner.supervised import sample_logprobs
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import tensor_in
from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

# Among them: a sample that is longer than the rule's chunk of 64, and two that take one token each.
SAMPLES = tiny.samples((6, [2, 90, 4]), (1, [1, 1]), (3, [18, 5]))
DEVICES = [learning.CPU, pytest.param(torch.device("cuda:0"), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("olmo-hybrid", {}),
        ("olmo-hybrid-nope", {"gradient_checkpointing_modules": ["attention"]}),
        ("qwen3.5", {"gradient_checkpointing": True}),
    ],
)
def test_packed_rows_give_the_gradient_of_samples_on_their_own(model_folder, variant, settings, device):
    check_round_trip(ModelSource(model_folder(variant)))
    state, model = learning.state(model_folder(variant), device, **settings), tiny.model(variant).to(device)

    got, metrics = gradient(state, SAMPLES)

    plain_gradient(model, SAMPLES, state.config)
    for parameter in model.parameters():
        parameter.data = parameter.grad
    expected = {name: tensor_in(model, name).detach() for name in got}
    assert relative_error(got, expected) < (1e-4 if device.type == "cpu" else 0.1)
    assert metrics["learner_row_tokens"] == sum(len(s.prompt_P) + len(s.response_T) - 1 for s in SAMPLES)


@pytest.fixture(scope="module")
def with_vision(tmp_path_factory):
    """Qwen3.5 as it is published: the text model inside one that also takes images."""
    text = tiny.model("qwen3.5")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    return tiny.save(whole, tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("variant", ["olmo-hybrid", "with vision"])
def test_an_export_gives_our_logprobs_in_transformers(model_folder, with_vision, tmp_path, variant, use_peft):
    start = with_vision if variant == "with vision" else model_folder(variant)
    shutil.copytree(start, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    config = learning.config(model_name_or_path=start, learning_rate=1e-2, use_peft=use_peft)
    folder = RunFolder(str(tmp_path))
    folder.write_record({"settings": config.model_dump(mode="json")})
    check_round_trip(ModelSource(start))
    learning.forget_mesh()
    learner = Learner(config, ModelSource(start), folder, learning.CPU)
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


def test_a_row_cannot_be_split_over_ranks():
    config = learning.config(num_learners_per_node=[2], sequence_parallel_size=2)
    with pytest.raises(InputError, match="must be 1 for recurrent layers"):
        check_layout(config, tiny.model("qwen3.5").config)
