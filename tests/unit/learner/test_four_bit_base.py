"""LoRA on a 4-bit base, against transformers and PEFT on the values that the base stands for."""

import pytest
import torch
from peft import PeftModel
from support import adapting, architectures
from support.adapting import SAMPLES, ours, peft_gradient, theirs
from support.learning import gradient, relative_error, weights
from torch import nn

from grpo_core import InputError
from grpo_core.engines.builtin import BuiltinEngine
from grpo_core.engines.interface import EngineSpec
from grpo_core.learner.conversion import gather_adapters
from grpo_core.learner.four_bit import keep_in_four_bits
from grpo_core.models.four_bit import PACKED, dequantise
from grpo_flows.cli.export import export_checkpoint

pytestmark = pytest.mark.slow

CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama3-biased", {"lora_target_modules": ["v_proj", "down_proj"], "gradient_checkpointing": True}),
        ("phi3", {}),
        pytest.param("gemma3", {}, marks=pytest.mark.long),
    ],
)
def test_the_learner_its_engine_and_its_exports_are_one_model(one_rank, tmp_path, kind, settings):
    full, run = adapting.save(kind, tmp_path / "full"), tmp_path / "run"
    settings = settings | {"load_in_4bit": True, "lora_r": 4, "lora_alpha": 12}
    start = adapting.learner(full, run, steps=0, **settings)
    start.export(0, "base", ())
    policy, source = start.state.policy, start.state.source
    engine = BuiltinEngine(EngineSpec(str(source.folder()), "float32", 64, 1), torch.device("cpu"))
    for name, tensor in weights(policy).items():
        assert torch.equal(engine._model.get_parameter(name), tensor)
    assert all(p.ndim == 1 or p.requires_grad for p in policy.blocks.parameters())
    for name, _ in policy.as_in_files(gather_adapters(policy, torch.float32)):  # as vLLM gets them
        assert name.rpartition(".")[0] + PACKED in source.weight_files()
    assert (theirs(run / "base") - theirs(full)).abs().max() > 0.05

    learner = adapting.learner(full, run, **settings)
    learner.checkpoint(2)
    learner.export(2, "model", ())
    merged, adapter = (export_checkpoint(str(run), 2, "float32", flag, False) for flag in (False, True))

    expected = ours(learner.state)
    assert (expected - theirs(run / "base")).abs().max() > 0.5
    model = PeftModel.from_pretrained(architectures.load(run / "base"), adapter, is_trainable=True)
    _, merged_by_us = adapting.opened(adapter, use_peft=False)
    for other in (run / "model", merged, model, merged_by_us.folder()):
        torch.testing.assert_close(theirs(other), expected, **CLOSE)
    continued = adapting.learner(adapter, tmp_path / "next", steps=0, load_in_4bit=True)
    torch.testing.assert_close(ours(continued.state), expected, **CLOSE)
    with pytest.raises(InputError, match="was trained on a 4-bit base, so it needs --load_in_4bit"):
        adapting.opened(adapter)
    plain = peft_gradient(model, learner.state.config, architectures.load(run / "base"))
    assert relative_error(gradient(learner.state, SAMPLES)[0], plain) < 1e-4


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_dequantised_matrix_waits_for_the_backward_pass(compiled):
    layer = nn.Linear(64, 48, bias=False, device="meta")
    keep_in_four_bits(layer, groups=2)
    packed, scales_NG, zeros_NG = layer.to_empty(device="cpu").matrix()
    packed.random_(-(2**31), 2**31), scales_NG.uniform_(), zeros_NG.random_(16)
    x, kept = torch.randn(1, 5, 64, requires_grad=True), []

    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        y = (torch.compile(layer, fullgraph=True) if compiled else layer)(x)

    assert max(kept) == packed.numel()
    plain = x @ dequantise(*layer.matrix()).T
    torch.testing.assert_close(y, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (y, plain)))
