"""LoRA: what is trained, synced, saved and exported, against PEFT."""

import shutil

import pytest
import torch
from support import learning, tiny
from support.learning import gradient, relative_error, saved_run, weights
from support.policies import packed_logprobs
from torch.distributed.checkpoint import FileSystemReader
from transformers import Olmo3Config

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.learner.lora_export import export_adapter, merged_weights
from grpo_core.learner.packing import collate
from grpo_core.models.shape import ModelShape
from grpo_core.objectives.grpo_update import train_step
from grpo_core.planning.hardware import GIB, Hardware
from grpo_core.planning.layouts import check_layout
from grpo_core.planning.plan import plan

SAMPLES = tiny.samples((6, [2, 19, 4]), (3, [18, 5]))
SETTINGS = {"max_prompt_token_length": 6, "response_length": 19, "pack_length": 30, "learning_rate": 3e-3}
SETTINGS |= {"use_peft": True, "lora_r": 4, "lora_alpha": 12, "load_ref_policy": True, "beta": 0.5}


def trained(model, steps=2, **settings):
    state = learning.state(model, model_name_or_path=model, **SETTINGS | settings)
    for step in range(steps):
        train_step(state, SAMPLES, step, state.config)
    return state


def ours(state):
    with torch.no_grad():
        return torch.cat(packed_logprobs(state.policy, SAMPLES))


def theirs(model):
    return torch.cat([tiny.logprobs(model, s.prompt_P, s.response_T, 0.7) for s in SAMPLES])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "settings"),
    [("qwen2-tied", {}), ("olmo3-sliding", {"lora_target_modules": ["v_proj", "down_proj"]})],
)
def test_peft_gives_our_logprobs_and_gradient_from_an_exported_adapter(
    model_folder, one_rank, tmp_path, variant, settings
):
    peft = pytest.importorskip("peft", reason="needs peft, of the `test` extra")
    state = trained(model_folder(variant), **settings)

    export_adapter(saved_run(state, tmp_path), 2, "adapter")

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    torch.testing.assert_close(ours(state), theirs(model), atol=1e-4, rtol=0)
    assert (ours(state) - theirs(tiny.model(variant))).abs().max() > 0.5
    learning.plain_loss(model, SAMPLES, state.config, ref=tiny.model(variant)).backward()
    expected = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert relative_error(gradient(state, SAMPLES)[0], expected) < 1e-4


@pytest.mark.slow
def test_engines_and_exports_get_merged_weights_and_the_base_is_the_reference(
    model_folder, one_rank, tmp_path
):
    model, folder = (
        tiny.model("llama3-biased"),
        shutil.copytree(model_folder("llama3-biased"), tmp_path / "base"),
    )
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(weights(trained(str(folder), steps=0).policy), start, rtol=0, atol=0)
    state = trained(str(folder), weight_decay=0.1)

    with torch.no_grad():
        reference = state.reference_logprobs(collate([[SAMPLES[1]]], 30), 0.7)
    expected = tiny.logprobs(model, SAMPLES[1].prompt_P, SAMPLES[1].response_T, 0.7)
    torch.testing.assert_close(reference, expected, atol=1e-4, rtol=0)
    assert state.reference is None

    model.load_state_dict(synced := weights(state.policy))
    torch.testing.assert_close(ours(state), theirs(model), atol=1e-4, rtol=0)
    changed = {name for name in start if not torch.equal(synced[name], start[name])}
    assert changed == {name for name in start if name.endswith("_proj.weight")}

    run = saved_run(state, tmp_path / "run")
    torch.testing.assert_close(dict(merged_weights(run, 2, torch.float32)), synced, rtol=0, atol=0)
    tiny.save(model, folder)
    with pytest.raises(InputError, match=r"is not the model that .* began with"):
        merged_weights(run, 2, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_holds_only_adapters_and_resumes_bit_for_bit(model_folder, one_rank, tmp_path, dtype):
    state = trained(model_folder("qwen2-tied"), steps=1, model_dtype=dtype)
    state.save(str(tmp_path))
    resumed = trained(model_folder("qwen2-tied"), steps=0, model_dtype=dtype, gradient_checkpointing=True)
    resumed.load(str(tmp_path))

    for one in (state, resumed):
        train_step(one, SAMPLES, 1, one.config)

    torch.testing.assert_close(weights(resumed.policy), weights(state.policy), rtol=0, atol=0)
    assert all(".lora_" in key for key in FileSystemReader(tmp_path).read_metadata().state_dict_metadata)
    kept = {(parameter.requires_grad, parameter.dtype) for parameter in state.policy.parameters()}
    assert kept == {(True, getattr(torch, dtype)), (False, getattr(torch, dtype))}


def test_the_seed_draws_the_adapters_and_the_estimate_counts_them(model_folder, one_rank):
    first, other = (trained(model_folder("qwen3"), steps=0, seed=seed).policy for seed in (1, 2))

    assert not torch.equal(first.adapters[0].lora_A, other.adapters[0].lora_A)
    widths = ModelShape.of(tiny.model("qwen3").config).adapter_widths
    assert sum(p.numel() for p in first.trained().values()) == SETTINGS["lora_r"] * sum(widths.values())


def test_by_the_estimate_a_7b_model_shares_one_gpu_with_its_engine_only_under_lora():
    shape = ModelShape.of(Olmo3Config(vocab_size=100_278))

    assert plan(learning.config(use_peft=True), shape, Hardware(1)).engine.cache_bytes > 10 * GIB
    assert plan(learning.config(offload_optimizer=False), shape, Hardware(1)).misfit


def test_settings_that_would_not_do_what_they_say_are_refused():
    with pytest.raises(InputError, match="lora_r needs use_peft"):
        load_config(None, ["--lora_r", "8"])
    shape = ModelShape.of(tiny.model("llama").config)
    with pytest.raises(InputError, match="ref_policy_update_freq cannot go with use_peft"):
        check_layout(learning.config(**SETTINGS, ref_policy_update_freq=2), shape)


@pytest.mark.gpu
def test_compiled_adapters_follow_the_cpus_and_switch_off_for_the_reference(model_folder, one_rank, tmp_path):
    settings = SETTINGS | {"use_rho_correction": False}
    on_cpu = trained(model_folder("olmo3-sliding"), **settings)
    on_cpu.save(str(tmp_path))
    on_gpu = learning.state(model_folder("olmo3-sliding"), torch.device("cuda:0"), **settings)
    on_gpu.load(str(tmp_path))

    (got, metrics), (expected, plain) = (gradient(state, SAMPLES) for state in (on_gpu, on_cpu))

    assert relative_error({name: tensor.cpu() for name, tensor in got.items()}, expected) < 0.15
    assert metrics["objective/kl1_avg"] == pytest.approx(plain["objective/kl1_avg"], rel=0.15)
