"""FP8 and MXFP4 models are trained from a plain copy."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import architectures, learning, tiny

from grpo_core.learner.admission import admit
from grpo_core.models.source import ModelSource
from grpo_core.objectives.inputs import open_model

pytestmark = pytest.mark.slow

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = [24, 48]  # which divides few of the sides


def as_fp8(name, tensor):
    """The tensors that a file holds in its place, and the values that they stand for."""
    if not name.endswith("_proj.weight"):
        return {name: tensor}, tensor
    rows, columns = (torch.arange(side) // size for side, size in zip(tensor.shape, BLOCK, strict=True))
    scales = 2.0 ** -torch.randint(4, (rows[-1] + 1, columns[-1] + 1))
    values = tensor.to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, values.float() * scales[rows[:, None], columns]


def as_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(120, 124, codes.shape[:3])
    stored = {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        f"{name}_scales": exponents.byte(),
    }
    return stored, (FP4[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT


@pytest.mark.parametrize(
    ("model_type", "quantise", "quantization"),
    [
        ("qwen3_moe", as_fp8, {"quant_method": "fp8", "weight_block_size": BLOCK}),
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantised_model_opens_with_the_values_that_it_stands_for(
    tmp_path, model_type, quantise, quantization
):
    hf = architectures.config(model_type)
    hf.hidden_size = 64
    folder = Path(tiny.save(architectures.model(hf), tmp_path))
    pairs = {name: quantise(name, tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({k: v for stored, _ in pairs.values() for k, v in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    settings = learning.config(model_name_or_path=str(folder))

    source, _, _ = open_model(settings, trains=True)

    admit(settings, source, has_engines=False)
    plain = {
        name: tensor.float() for name, tensor in load_file(source.folder() / "model.safetensors").items()
    }
    torch.testing.assert_close(plain, {name: values for name, (_, values) in pairs.items()}, rtol=0, atol=0)
    assert source.read_json("config.json", weights=True) == config
    assert architectures.load(source.folder()).num_parameters() == sum(map(torch.numel, plain.values()))
    assert open_model(settings, trains=False)[0] == ModelSource(str(folder)), "an evaluation runs it as it is"
