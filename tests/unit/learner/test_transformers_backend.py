"""The transformers back end: its checks, and what it shares with OLMo-core's."""

import inspect
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import architectures, learning, tiny
from support.learning import gradient, plain_gradient, relative_error, saved_run, weights
from support.policies import packed_logprobs
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoConfig
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_next import modeling_qwen3_next

from grpo_core.common.errors import InputError, RunError
from grpo_core.learner import attention
from grpo_core.learner.admission import admit
from grpo_core.learner.backends.catalogue import uses_olmo_core
from grpo_core.learner.backends.transformers import attention as packed_attention
from grpo_core.learner.backends.transformers import policy as policy_module
from grpo_core.learner.backends.transformers.backend import verdict_on
from grpo_core.learner.backends.transformers.policy import Abilities
from grpo_core.learner.backends.transformers.self_check import self_check
from grpo_core.learner.lora_export import export_adapter
from grpo_core.learner.packing import collate, pack
from grpo_core.learner.updates import sample_logprobs
from grpo_core.models.source import ModelSource
from grpo_core.objectives.grpo_update import train_step, warm_up
from grpo_core.objectives.inputs import open_model
from grpo_flows.cli.export import export_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

SAMPLES = tiny.samples((6, [2, 19, 4]), (3, [18, 5]))
SETTINGS = {"response_length": 40, "learning_rate": 3e-3}
LORA = {"use_peft": True, "lora_r": 3}


def trained(folder, steps=2, **settings):
    state = learning.state(folder, model_name_or_path=folder, **SETTINGS | settings)
    for step in range(steps):
        train_step(state, SAMPLES, step, state.config)
    return state


@torch.no_grad()
def assert_same_logprobs(state, model):
    expected = [tiny.logprobs(model, s.prompt_P, s.response_T).sum().item() for s in SAMPLES]
    assert sample_logprobs(state, SAMPLES, of_reference=False) == pytest.approx(expected, abs=1e-3)


def test_the_back_end_follows_the_model_unless_it_is_forced():
    def on_olmo_core(model_type, backend="auto", **options):
        learners = learning.config(learner_backend=backend).learners
        return uses_olmo_core(AutoConfig.for_model(model_type, **options), learners)

    assert on_olmo_core("llama") and not on_olmo_core("llama", "transformers")
    assert not on_olmo_core("mistral") and not on_olmo_core("llama", hidden_act="gelu")
    with pytest.raises(InputError, match="lacks the RoPE scaling dynamic"):
        on_olmo_core("llama", "olmo_core", rope_parameters={"rope_type": "dynamic", "factor": 2.0})


def test_a_published_config_is_checked_with_a_window_that_a_short_row_exceeds(monkeypatch):
    hf = AutoConfig.for_model("mistral", sliding_window=4096, num_hidden_layers=2)
    assert self_check(hf).abilities == Abilities(packs=True, shares_prompts=True)

    monkeypatch.setattr(
        packed_attention, "attention_mask", lambda row, _, kind: attention.attention_mask(row, None, kind)
    )
    verdict = self_check(hf)

    assert verdict.abilities == Abilities() and "logprobs differ" in verdict.reason


def test_a_model_whose_logits_would_be_wrong_in_any_layout_is_refused(monkeypatch):
    monkeypatch.setattr(policy_module, "_scale_and_cap", lambda markers: (1.0, 0.0))
    assert self_check(AutoConfig.for_model("gemma2", num_hidden_layers=2)).abilities is None


def test_the_check_does_without_an_installed_kernel_that_needs_a_gpu(monkeypatch):
    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("expected a CUDA tensor")

    monkeypatch.setitem(sys.modules, "gpu_kernels", SimpleNamespace(scan=needs_a_gpu))
    plain = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)
    kernel = use_kernel_func_from_hub_with_fallback("scan", "gpu_kernels")(plain)
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", kernel)

    assert self_check(architectures.config("qwen3_next")).abilities == Abilities(replays_routing=True)
    with pytest.raises(RuntimeError, match="CUDA"):
        modeling_qwen3_next.torch_chunk_gated_delta_rule()


def test_the_learner_does_not_start_if_its_own_kernel_disagrees(architecture_folder, monkeypatch):
    folder = architecture_folder("mistral")
    assert verdict_on(ModelSource(folder).hf_config()).abilities.packs
    monkeypatch.setattr(
        packed_attention, "attend", lambda q, k, v, mask, *_: attention.attend(q, k, v, mask.T)
    )

    with pytest.raises(RunError, match="real weights"):
        learning.state(folder)


def test_the_driver_says_what_a_model_goes_without_and_refuses_what_it_cannot_do(architecture_folder, caplog):
    def admitted(model_type, **settings):
        config = learning.config(**settings)
        return admit(config, ModelSource(architecture_folder(model_type)), has_engines=False)

    with caplog.at_level(logging.INFO, "grpo"):
        assert admitted("mamba").is_recurrent
    assert "one sample at a time" in caplog.text
    with pytest.raises(InputError, match="must be 1 on the transformers back end"):
        admitted("phi3", num_learners_per_node=[2], sequence_parallel_size=2)
    with pytest.raises(InputError, match=r"no q_proj of its own.*qkv_proj"):
        admitted("phi3", use_peft=True, lora_target_modules=["q_proj", "o_proj"])


def test_files_and_sizes_that_the_miniature_cannot_show_are_refused(tmp_path):
    tied = architectures.save("gpt2", tmp_path / "tied")
    tensors = load_file(file := tmp_path / "tied/model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["transformer.wte.weight"]}, file)
    (hf := architectures.config("qwen3_moe")).update({"moe_intermediate_size": 50})
    odd = tiny.save(architectures.model(hf), tmp_path / "odd")

    for folder, reason in ((tied, "tie_word_embeddings"), (odd, "50 wide")):
        with pytest.raises(InputError, match=reason):
            admit(learning.config(), ModelSource(folder), has_engines=False)


def test_a_model_that_looks_ahead_is_refused_for_that():
    assert "not causal" in self_check(AutoConfig.for_model("bert", num_hidden_layers=1)).reason


@pytest.mark.parametrize(("model_type", "replays"), [("deepseek_v2", False), ("deepseek_v3", True)])
def test_routing_is_not_replayed_where_an_expert_of_another_group_would_get_no_weight(model_type, replays):
    groups = {"n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy", "num_experts_per_tok": 6}
    hf = AutoConfig.for_model(model_type, num_hidden_layers=1, first_k_dense_replace=0, **groups)
    assert self_check(hf).abilities.replays_routing == replays


def test_warming_up_fills_a_row_that_is_longer_than_the_models_positions(tmp_path):
    (hf := architectures.config("gpt2")).update({"n_positions": 32})
    sizes = {"max_prompt_token_length": 8, "response_length": 24, "pack_length": 128}
    state, rows = learning.state(tiny.save(architectures.model(hf), tmp_path), **sizes), []
    state.policy.register_forward_pre_hook(lambda _, args: rows.append(len(args[0].tokens_S)))

    warm_up(state)

    assert max(rows) == 127


def test_a_tokenizer_may_have_a_spare_marker_but_no_spare_word(tmp_path):
    hf, tokenizer = architectures.config("gemma3_text"), tiny.tokenizer()
    hf.update({"vocab_size": len(tokenizer)})
    hf.save_pretrained(tmp_path)
    config = learning.config(model_name_or_path=str(tmp_path))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert len(open_model(config, trains=True)[1]) == hf.vocab_size + 1

    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="but the model only"):
        open_model(config, trains=True)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "gemma3_text"])
def test_a_config_of_full_size_and_depth_passes_the_check(model_type):
    hf = AutoConfig.for_model(model_type, **({"num_hidden_layers": 48} if model_type == "qwen3_moe" else {}))
    assert self_check(hf).abilities == Abilities(True, True, replays_routing=model_type != "gemma3_text")


def test_longrope_is_held_to_the_length_at_which_its_angles_change(tmp_path):
    hf = architectures.config("phi3")
    factors = {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48, "original_max_position_embeddings": 64}
    hf.update({"rope_parameters": hf.rope_parameters | factors | {"rope_type": "longrope"}})
    hf.original_max_position_embeddings = 64
    tiny.save(hf, tmp_path)

    with pytest.raises(InputError, match="only 64 positions"):
        open_model(learning.config(model_name_or_path=str(tmp_path)), trains=True)


@pytest.mark.parametrize("model_type", ["gemma3_text", "mamba"])
@pytest.mark.parametrize(
    ("samples", "settings"),
    [
        (tiny.conversations(), {"objective": "sft", "distill_weight": 1.0}),
        (tiny.samples((5, [2, 9]), (7, [10, 3])), {"objective": "dpo", "loss_type": "dpo", "beta": 0.1}),
    ],
    ids=["distillation", "dpo"],
)
def test_supervised_losses_follow_the_models_own_logits(architecture_folder, model_type, samples, settings):
    folder = architecture_folder(model_type)
    got, _ = gradient(learning.state(folder, max_seq_length=50, **settings), samples)

    model = architectures.load(folder)
    if settings["objective"] == "dpo":
        sums = torch.stack([tiny.logprobs(model, s.prompt_P, s.response_T).sum() for s in samples]).view(
            -1, 2
        )
        loss = -torch.nn.functional.logsigmoid(0.1 * (sums[:, 0] - sums[:, 1])).mean()
    else:
        loss = sum(teacher_loss(model, s) for s in samples) / sum(s.loss_mask_T.sum() for s in samples)
    loss.backward()
    assert relative_error(got, {name: p.grad for name, p in model.named_parameters()}) < 1e-3


def teacher_loss(model, sample):
    if not sample.teacher:
        return -tiny.logprobs(model, sample.prompt_P, sample.response_T)[sample.loss_mask_T].sum()
    tokens, logprobs = map(torch.tensor, sample.teacher)
    ours = tiny.all_logprobs(model, sample.prompt_P, sample.response_T)[sample.loss_mask_T]
    return -(logprobs.softmax(dim=1) * ours.gather(1, tokens.long())).sum()


@pytest.mark.parametrize(
    "settings",
    [{"gradient_checkpointing": True}, {"gradient_checkpointing_modules": ["attention", "feed_forward"]}],
)
def test_recomputing_keeps_less_and_changes_no_gradient(architecture_folder, settings):
    def step(**settings):
        state, saved = learning.state(architecture_folder("olmoe"), **SETTINGS, **settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            return gradient(state, SAMPLES)[0], sum(saved)

    (got, kept), (expected, usual) = step(**settings), step()

    assert relative_error(got, expected) < 1e-5 and kept < usual / 2


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v3", {"optimizer_type": "muon"}),  # files with each expert apart, and a router's bias
        pytest.param("gemma3", {}, marks=pytest.mark.long),  # a tower, and other names in its files
        ("qwen3_moe", LORA),
        pytest.param("gpt_oss", LORA, marks=pytest.mark.long),  # whose experts are transposed
    ],
)
def test_a_checkpoint_resumes_and_exports_what_was_trained(
    architecture_folder, tmp_path, model_type, settings
):
    folder = architecture_folder(model_type)
    state, resumed = trained(folder, **settings), trained(folder, steps=0, **settings)
    start, run = weights(resumed.policy), saved_run(state, tmp_path / "run")
    run.checkpoints.seal(2, {})

    exported = architectures.load(export_checkpoint(run.url, None, "float32", False, False))

    assert_same_logprobs(state, exported)
    moved = {name for name, tensor in weights(state.policy).items() if not tensor.equal(start[name])}
    before, after = architectures.load(folder).state_dict(), exported.state_dict()
    assert {name for name in before if not before[name].equal(after[name])} - {"lm_head.weight"} <= moved
    assert any(name.endswith(("experts.down_proj", "mlp.down_proj.weight")) for name in moved)
    resumed.load(run.checkpoints.url(2))
    for one in (state, resumed):
        train_step(one, SAMPLES, 2, one.config)
    torch.testing.assert_close(weights(resumed.policy), weights(state.policy), rtol=0, atol=0)
    if settings is LORA:
        with pytest.raises(InputError, match="Adapters on experts"):
            export_adapter(run, 2, "adapter")


def test_an_export_keeps_a_mixtures_layers_for_speculative_decoding(tmp_path):
    folder = architectures.save("qwen3_next", tmp_path / "model")
    file, extra = tmp_path / "model/model.safetensors", torch.arange(8.0)
    save_file(load_file(file) | {"mtp.norm.weight": extra}, file)
    run = saved_run(trained(folder, steps=0), tmp_path / "run")
    run.checkpoints.seal(2, {})

    exported = export_checkpoint(run.url, None, "float32", False, False)

    assert load_file(f"{exported}/model.safetensors")["mtp.norm.weight"].equal(extra)


def test_peft_loads_an_adapter_on_fused_matrices(architecture_folder, tmp_path):
    state = trained(folder := architecture_folder("phi3"), **LORA)
    export_adapter(run := saved_run(state, tmp_path / "run"), 2, "adapter")

    assert len(state.policy.adapters) == 4 * len(state.policy.blocks)
    assert_same_logprobs(state, PeftModel.from_pretrained(architectures.load(folder), f"{run.url}/adapter"))


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss", "deepseek_v3", "phi", "mamba"])
def test_bfloat16_stays_near_float32(architecture_folder, model_type):
    folder = architecture_folder(model_type)
    state = learning.state(folder, model_dtype="bfloat16", **SETTINGS)
    got, expected = (
        gradient(state, SAMPLES)[0],
        plain_gradient(architectures.load(folder), SAMPLES, state.config),
    )

    flat = [torch.cat([one[name].flatten() for name in got]) for one in (got, expected)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.95


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
@torch.no_grad()
def test_flex_attention_caps_scores_and_has_sinks_as_the_dense_mask_does(
    architecture_folder, monkeypatch, model_type
):
    """Uncompiled and forward only, which is all that it can do on a CPU."""
    policy = learning.state(architecture_folder(model_type)).policy
    row = collate(pack(SAMPLES, 256, share_prompts=True)[0], 256)
    expected, _ = policy(row, 1.0)
    monkeypatch.setattr(attention, "_flex_attention", flex_attention)
    policy._kernel = "flex"

    torch.testing.assert_close(policy(row, 1.0)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe"])
def test_compiled_blocks_soon_stop_compiling(architecture_folder, model_type):
    """With the compiler's front end alone."""
    torch.compiler.reset()
    state, counter, graphs = learning.state(architecture_folder(model_type)), CompileCounter(), []
    expected = packed_logprobs(state.policy, SAMPLES)
    for block in state.policy.blocks:
        block.forward = torch.compile(block.forward, backend=counter)

    for padding in (0, 8, 16, 24):
        torch.testing.assert_close(
            packed_logprobs(state.policy, SAMPLES, padding=padding), expected, atol=1e-4, rtol=0
        )
        graphs.append(counter.frame_count)

    assert 0 < graphs[1] == graphs[3] <= 12
