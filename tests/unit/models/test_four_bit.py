"""Models in 4 bits: made from full weights, repacked from other formats, or refused."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from support import learning, tiny

from grpo_core import InputError
from grpo_core.models.four_bit import PARTS, check_quantization
from grpo_core.models.quantising import quantization_config
from grpo_core.models.source import ModelSource
from grpo_core.models.stored_weights import DequantisedWeights, StoredWeights
from grpo_core.objectives.inputs import open_model

pytestmark = pytest.mark.slow

GROUP = 32
FOUR_BIT = {"use_peft": True, "load_in_4bit": True}
W4A16 = quantization_config(GROUP, [], symmetric=True)


def opened(folder, **settings):
    return open_model(learning.config(model_name_or_path=str(folder), **settings), trains=True)[0]


def test_full_weights_go_to_the_nearest_code_and_the_library_reads_the_same_values(
    model_folder, tmp_path, monkeypatch
):
    full, source = tiny.model("qwen2-tied").state_dict(), opened(model_folder("qwen2-tied"), **FOUR_BIT)

    ours, files = DequantisedWeights(StoredWeights(source)), source.files()

    scheme = QuantizationScheme(**files.quantization["config_groups"]["blocks"])
    for name in full.keys() - {"lm_head.weight"}:
        if not name.endswith("_proj.weight"):
            assert torch.equal(ours.read(name), full[name])
            continue
        parts = {part[1:]: files.read(name.removesuffix(".weight") + part) for part in PARTS}
        assert torch.equal(ours.read(name), PackedQuantizationCompressor.decompress(parts, scheme)["weight"])
        steps = (ours.read(name) - full[name]).abs() / parts["weight_scale"].repeat_interleave(GROUP, 1)
        assert 0.4 < steps.max() < 0.501
    fingerprint = source.fingerprint()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (source.fingerprint(), tmp_path in source.folder().parents) == (fingerprint, True)


def words(codes):
    """Eight to an int32, along each row."""
    return pack_to_int32((codes - 8).to(torch.int8), 4)


def as_awq(codes_NK, zeros_NG, scales_NG):
    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    return {"qweight": interleaved(codes_NK), "qzeros": interleaved(zeros_NG), "scales": scales_NG.T}


def as_gptq(codes_NK, zeros_NG, scales_NG):
    packed = {"qweight": words(codes_NK).T, "qzeros": words(zeros_NG.T.contiguous() - 1)}
    return packed | {"scales": scales_NG.T, "g_idx": torch.arange(codes_NK.shape[1]) // GROUP}


def as_w4a16(codes_NK, _, scales_NG):
    shape = torch.tensor(codes_NK.shape)
    return {"weight_packed": words(codes_NK), "weight_scale": scales_NG, "weight_shape": shape}


@pytest.mark.parametrize(
    ("store", "quantization"),
    [
        (as_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
        (as_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}),
        (as_w4a16, W4A16),
    ],
)
def test_a_model_that_is_already_in_four_bits_keeps_every_value(tmp_path, store, quantization):
    folder = Path(tiny.save(tiny.model("llama"), tmp_path))
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        codes_NK = torch.randint(16, tensors.pop(name).shape)
        scales_NG = torch.rand(len(codes_NK), codes_NK.shape[1] // GROUP).half()
        zeros_NG = torch.randint(16, scales_NG.shape) if store is as_awq else torch.full(scales_NG.shape, 8)
        parts = store(codes_NK, zeros_NG, scales_NG).items()
        tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts}
        steps_NK = codes_NK - zeros_NG.repeat_interleave(GROUP, 1)
        values[name] = steps_NK * scales_NG.float().repeat_interleave(GROUP, 1)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))

    source = opened(folder, **FOUR_BIT)

    ours = DequantisedWeights(StoredWeights(source))
    torch.testing.assert_close({name: ours.read(name) for name in values}, values, rtol=0, atol=0)
    weights = source.files().quantization["config_groups"]["blocks"]["weights"]
    assert (weights["symmetric"], weights["group_size"]) == (store is not as_awq, GROUP)
    assert (source.folder() == folder) == (store is as_w4a16)
    with pytest.raises(InputError, match="needs --load_in_4bit"):
        opened(folder, use_peft=True)


def with_scheme(**changes):
    return W4A16 | {"config_groups": {"blocks": W4A16["config_groups"]["blocks"] | changes}}


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 8}, "gptq whose bits is 8"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "desc_act"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (W4A16 | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (with_scheme(input_activations={"num_bits": 8}), "input_activations"),
        (with_scheme(weights={"num_bits": 4, "actorder": "group"}), "actorder"),
    ],
)
def test_other_formats_are_refused_by_name(quantization, named):
    with pytest.raises(InputError, match=named):
        check_quantization("model", quantization)


def test_models_and_settings_that_four_bits_cannot_serve_are_refused(model_folder, architecture_folder):
    with pytest.raises(InputError, match=r"dense models .* has model.layers.0.mlp.experts"):
        ModelSource(architecture_folder("qwen3_moe"), four_bit=True).folder()
    with pytest.raises(InputError, match="load_in_4bit needs use_peft"):
        opened(model_folder("llama"), load_in_4bit=True)
    with pytest.raises(InputError, match="cannot go with tensor_parallel_size"):
        opened(model_folder("llama"), **FOUR_BIT, tensor_parallel_size=2, num_learners_per_node=[2])
