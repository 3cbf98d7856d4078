"""What one rank can show of layouts: refusals, recomputation, Muon and the attention backend."""

import pytest
import torch
from support import learning, tiny
from support.learning import gradient, plain_gradient, relative_error

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.learner.attention import attention_kernel
from grpo_core.models.shape import ModelShape
from grpo_core.objectives.grpo_update import train_step
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.layouts import check_layout
from grpo_core.planning.plan import plan

SAMPLES = tiny.samples((6, [2, 19, 4]), (3, [18, 5]))
SMALL = {"max_prompt_token_length": 6, "response_length": 19, "pack_length": 30}


@pytest.mark.parametrize(
    "flags",
    [
        "--num_learners_per_node 1 --sequence_parallel_size 2",
        "--num_learners_per_node 6 --tensor_parallel_size 2 --sequence_parallel_size 2",
        "--num_learners_per_node 4 --fsdp_num_replicas 4 --tensor_parallel_size 2",
    ],
)
def test_ranks_that_share_a_row_must_fit_in_one_copy_of_the_model(flags):
    with pytest.raises(InputError, match=r"tensor_parallel_size x sequence_parallel_size \(\d\) must divide"):
        load_config(None, flags.split())


@pytest.mark.parametrize(
    ("tensor", "sequence", "mlp", "reason"),
    [
        (4, 1, 96, r"tensor_parallel_size \(4\) must divide the model's num_key_value_heads \(2\)"),
        (2, 4, 96, r"sequence_parallel_size \(8\) must divide the model's num_attention_heads \(4\)"),
        (2, 1, 95, r"intermediate_size \(95\)"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused_by_name(tensor, sequence, mlp, reason):
    hf = tiny.model("llama").config
    hf.intermediate_size = mlp
    sizes = {"tensor_parallel_size": tensor, "sequence_parallel_size": sequence}
    with pytest.raises(InputError, match=reason):
        check_layout(learning.config(num_learners_per_node=[8], **sizes), ModelShape.of(hf))


@pytest.mark.parametrize(
    ("variant", "settings", "reason"),
    [
        ("qwen3.5", {}, "cannot go with recurrent layers"),
        ("llama", {"vllm_enable_prefix_caching": False}, "needs vllm_enable_prefix_caching"),
        ("llama", {"model_dtype": "float32"}, "needs bfloat16 in vLLM, but model_dtype is float32"),
        ("llama", {"engine": "builtin"}, "needs vLLM on a GPU"),
        ("llama", {"device": "cpu"}, "needs vLLM on a GPU"),
    ],
)
def test_grouped_decoding_is_refused_where_it_would_do_nothing(variant, settings, reason):
    shape, config = ModelShape.of(tiny.model(variant).config), load_config(None, []).with_settings(settings)
    check_layout(config, shape)
    with pytest.raises(InputError, match=f"vllm_grouped_decode {reason}"):
        check_layout(config.with_settings({"vllm_grouped_decode": True}), shape)


def test_the_attention_backend_is_detected_and_can_be_overridden(monkeypatch):
    gpu = torch.device("cuda:0")
    for major, expected in {7: "sdpa", 8: "flex", 9: "segments", 10: "flex"}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=(major, 0): found)
        assert [attention_kernel(name, gpu) for name in ("auto", "flex", "sdpa")] == [
            expected,
            "flex",
            "sdpa",
        ]
    assert attention_kernel("auto", learning.CPU) == "sdpa"


def test_flex_attention_is_refused_on_a_cpu(model_folder, one_rank):
    with pytest.raises(InputError, match="--attention_backend flex needs a GPU"):
        learning.state(model_folder("llama"), attention_backend="flex")


@pytest.mark.slow
def test_recomputing_keeps_fewer_activations_and_the_same_gradient(model_folder, one_rank):
    def run(**settings):
        state, saved = learning.state(model_folder("olmo3-sliding"), **SMALL, **settings), []

        def keep(tensor):
            saved.append(0 if isinstance(tensor._base, torch.nn.Parameter) else tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            got, _ = gradient(state, SAMPLES)
        deep = tiny.model("olmo2").config
        deep.num_hidden_layers = 16  # with two, the block being recomputed is half of them
        return got, sum(saved), plan(state.config, ModelShape.of(deep), Hardware(2)).learner_bytes

    parts = [{"gradient_checkpointing_modules": m} for m in (["feed_forward"], ["attention", "feed_forward"])]
    gradients, *sizes = zip(
        *(run(**one) for one in ({}, *parts, {"gradient_checkpointing": True})), strict=True
    )

    for got in gradients[1:]:
        torch.testing.assert_close(got, gradients[0], rtol=0, atol=0)
    for kept in sizes:  # as measured, and as estimated
        assert kept[0] > kept[1] > kept[2] > kept[3]


@pytest.mark.slow
def test_muon_moves_matrices_as_torchs_does_and_the_rest_as_adamw(model_folder, one_rank):
    settings = {"optimizer_type": "muon", "learning_rate": 1e-3, "weight_decay": 0.5}
    settings |= {"model_dtype": "bfloat16"}  # in which torch orthogonalises
    state, model = learning.state(model_folder("llama"), **SMALL, **settings), tiny.model("llama")
    start = learning.masters(state)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, 1e-3, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 1e-3, weight_decay=0.5),
    ]

    for _ in range(2):
        for name, grad in gradient(state, SAMPLES)[0].items():
            model.get_parameter(name).grad = grad
        for optimizer in optimizers:
            optimizer.step()

    got, expected = learning.masters(state), model.state_dict()
    assert relative_error(learning.moves(got, start), learning.moves(expected, start)) < 1e-3
    torch.testing.assert_close(got["lm_head.weight"], expected["lm_head.weight"], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_recomputing_blocks_in_bfloat16_leaves_the_gradient_as_it_is(model_folder, one_rank):
    settings = {**SMALL, "model_dtype": "bfloat16"}
    kept, recomputed = (
        gradient(learning.state(model_folder("llama"), gradient_checkpointing=again, **settings), SAMPLES)[0]
        for again in (False, True)
    )
    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_does_not_depend_on_what_is_recomputed(model_folder, one_rank, tmp_path):
    settings = {**SMALL, "optimizer_type": "muon", "learning_rate": 1e-3}
    first = learning.state(model_folder("llama"), gradient_checkpointing_modules=["attention"], **settings)
    train_step(first, SAMPLES, 0, first.config)
    first.save(str(tmp_path))
    second = learning.state(model_folder("llama"), gradient_checkpointing=True, **settings)
    second.load(str(tmp_path))

    for state in (first, second):
        train_step(state, SAMPLES, 1, state.config)

    torch.testing.assert_close(
        learning.weights(second.policy), learning.weights(first.policy), rtol=0, atol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"attention_backend": "sdpa"},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing_modules": ["attention", "feed_forward"]},
        {"optimizer_type": "muon"},
    ],
    ids=str,
)
def test_each_option_gives_the_plain_gradient_when_compiled(model_folder, one_rank, settings):
    device = torch.device("cuda:0")
    state = learning.state(
        model_folder("olmo3-sliding"), device, use_rho_correction=False, **SMALL, **settings
    )

    got, _ = gradient(state, SAMPLES)

    assert (
        relative_error(got, plain_gradient(tiny.model("olmo3-sliding").to(device), SAMPLES, state.config))
        < 0.1
    )
    assert all(tensor.isfinite().all() for tensor in learning.weights(state.policy).values())
