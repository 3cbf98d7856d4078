"""Starting from a checkpoint that OLMo-core wrote."""

import json
import shutil

import numpy as np
import pytest
import torch
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from olmo_core.nn.attention import SlidingWindowAttentionConfig
from olmo_core.nn.rope import YaRNRoPEScalingConfig
from olmo_core.nn.transformer import TransformerConfig
from support import tiny
from support.policies import load, packed_logprobs
from transformers import AutoModelForCausalLM

from grpo_core import InputError
from grpo_core.config.run_config import ModelConfig
from grpo_core.learner.conversion import check_round_trip
from grpo_core.learner.pretrained import ensure_converted, resolve_model
from grpo_core.models.families import check_supported

pytestmark = pytest.mark.slow

(SAMPLE,) = tiny.samples((9, [30]))


def save_native(folder, sliding=False):
    window = SlidingWindowAttentionConfig(pattern=[6, -1], force_full_attention_on_first_layer=False)
    config = TransformerConfig.olmo2_1M(
        48, n_layers=2, n_heads=2, head_dim=6, rope_theta=1000, sliding_window=window if sliding else None
    )
    if sliding:
        config = config.with_rope_scaling(YaRNRoPEScalingConfig(old_context_len=16))
    model = config.build()
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=random)
    save_model_and_optim_state(folder / "model_and_optim", model, torch.optim.AdamW(model.parameters()))
    tiny.tokenizer().save_pretrained(folder.parent / "named")
    experiment = {
        "model": config.as_config_dict(),
        "dataset": {"sequence_length": 512, "tokenizer": {"identifier": str(folder.parent / "named")}},
    }
    experiment["model"]["block"]["sequence_mixer"]["backend"] = "flash_3"  # which is not installed
    (folder / "config.json").write_text(json.dumps(experiment))
    return model


def source_of(folder):
    return resolve_model(ModelConfig(model_name_or_path=str(folder)))


@pytest.mark.parametrize("sliding", [False, True], ids=["OLMo 2", "Olmo 3"])
def test_the_learner_and_an_engine_get_olmo_cores_own_logprobs(tmp_path, sliding):
    native = save_native(tmp_path / "step10", sliding)
    tokens = torch.tensor(np.concatenate([SAMPLE.prompt_P, SAMPLE.response_T])).long()
    expected = (native(tokens[None])[0, 8:-1] / 0.7).log_softmax(-1).gather(1, tokens[9:, None])[:, 0]
    assert expected.std() > 2

    source = source_of(tmp_path / "step10")

    check_supported(source.name, source.read_json("config.json"))
    check_round_trip(source)
    assert source.stop_token_ids(source.tokenizer()) == (tiny.EOS,)
    served = AutoModelForCausalLM.from_pretrained(source.folder())
    for got in (
        packed_logprobs(load(source.name), [SAMPLE])[0],
        tiny.logprobs(served, SAMPLE.prompt_P, SAMPLE.response_T, 0.7),
    ):
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)

    fingerprint = source.fingerprint()
    shutil.rmtree(source.folder())  # as on another machine
    assert source.tokenizer().chat_template == tiny.TEMPLATE
    assert ensure_converted(source).fingerprint() == fingerprint


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda c: c["model"]["block"]["sequence_mixer"].update(clip_qkv=8.0), "clip_qkv is 8.0"),
        (
            lambda c: c["model"]["block"]["sequence_mixer"].update(use_head_qk_norm=True),
            "differs in blocks.0",
        ),
        (lambda c: c["model"]["block"].update(name="default"), "does not describe an OLMo 2 or Olmo 3"),
        (lambda c: c["model"].update(_CLASS_="mine.Config"), "needs the class mine.Config"),
        (lambda c: c["model"].update(n_layers=3), "weights in .* cannot be read.*blocks.2"),
        (lambda c: c["dataset"].pop("tokenizer"), "names no tokenizer"),
    ],
)
def test_a_checkpoint_that_would_not_be_the_same_model_is_refused(tmp_path, spoil, reason):
    save_native(tmp_path / "step10")
    experiment = json.loads((path := tmp_path / "step10/config.json").read_text())
    spoil(experiment)
    path.write_text(json.dumps(experiment))

    with pytest.raises(InputError, match=reason):
        source_of(tmp_path / "step10")


def test_a_tokenizer_in_the_checkpoint_comes_before_the_named_one(tmp_path):
    save_native(tmp_path / "step10")
    shutil.move(tmp_path / "named", tmp_path / "step10/tokenizer")

    assert source_of(tmp_path / "step10").tokenizer().chat_template == tiny.TEMPLATE
