"""A training step on one rank, against the same step written plainly."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import learning, tiny
from support.learning import gradient, plain_gradient, relative_error, weights

from grpo_core.objectives.grpo_update import train_step

pytestmark = pytest.mark.usefixtures("one_rank")

SAMPLES = tiny.samples((20, [2, 200, 1, 150]), (7, [30, 90]), (31, [5, 5]))
SHORT = tiny.samples((6, [2, 9, 4]), (3, [8, 5, 1]))


@pytest.mark.parametrize("variant", ["llama-tied", "olmo3-sliding"])
@pytest.mark.parametrize(
    "split",
    [
        {"pack_length": 1000},
        {"pack_length": 232},
        {"pack_length": 232, "share_prompts": False},
        {"pack_length": 232, "per_device_train_batch_size": 2},
    ],
    ids=["one row", "groups span rows", "prompts not shared", "two rows a pass"],
)
def test_the_gradient_does_not_depend_on_the_split(model_folder, variant, split):
    state = learning.state(model_folder(variant), rho_mask_sequence_level=True, **split)

    got, _ = gradient(state, SAMPLES)

    assert relative_error(got, plain_gradient(tiny.model(variant), SAMPLES, state.config)) < 1e-5


def test_sharing_prompts_and_longer_rows_mean_less_work(model_folder):
    def work(**settings):
        state, passes = learning.state(model_folder("llama"), **settings), []
        state.policy.register_forward_hook(lambda *_: passes.append(1))
        metrics = gradient(state, SAMPLES)[1]
        assert metrics["learner_loss_tokens"] == 483
        return metrics["learner_row_tokens"], len(passes)

    responses = 483 - len(SAMPLES)
    assert work(pack_length=1000) == (20 + 7 + 31 + responses, 1)
    assert work(pack_length=1000, share_prompts=False) == (4 * 20 + 2 * 7 + 2 * 31 + responses, 1)
    assert work(pack_length=300)[1] == 2
    assert work(pack_length=300, per_device_train_batch_size=2)[1] == 1


def test_masked_tokens_count_in_neither_the_loss_nor_its_denominator(model_folder):
    (extra,) = tiny.samples((9, [100]), seed=1)
    extra = replace(extra, group_id=9, loss_mask_T=np.zeros(100, bool))
    holed = [replace(SHORT[1], loss_mask_T=np.arange(9) % 3 > 0), *SHORT[3:]]

    got, _ = gradient(state := learning.state(model_folder("llama")), [*holed, extra])
    assert relative_error(got, plain_gradient(tiny.model("llama"), holed, state.config)) < 1e-5

    got, metrics = gradient(learning.state(model_folder("llama")), [extra])
    assert all((tensor == 0).all() for tensor in got.values())
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", ["dapo", "cispo"])
def test_minibatches_epochs_and_a_moving_reference_match_a_plain_loop(model_folder, loss_fn):
    settings = {"num_mini_batches": 2, "num_epochs": 2, "learning_rate": 1e-3, "weight_decay": 0.5}
    settings |= {"load_ref_policy": True, "beta": 0.3, "ref_policy_update_freq": 2, "alpha": 0.25}
    settings |= {"lr_scheduler_type": "linear", "max_train_steps": 3, "max_grad_norm": 0.1}
    state = learning.state(model_folder("llama"), loss_fn=loss_fn, **settings)
    model, reference = tiny.model("llama"), tiny.model("llama")
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / 12)

    for step in range(3):
        metrics = train_step(state, SHORT, step, state.config)
        old = copy.deepcopy(model)
        for part in (SHORT[:3], SHORT[3:]) * 2:
            learning.plain_loss(model, part, state.config, old, reference).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step == 1:
            for ours, theirs in zip(reference.parameters(), model.parameters(), strict=True):
                ours.data = 0.25 * theirs.data + 0.75 * ours.data

    for got, expected in ((state.policy, model), (state.reference, reference)):
        moves = [
            {name: w[name] - start[name] for name in start} for w in (weights(got), expected.state_dict())
        ]
        assert relative_error(*moves) < 1e-2
    assert metrics["policy/clipfrac_avg"] > 0
    assert metrics["objective/kl2_avg"] > 0


@pytest.mark.parametrize(
    ("settings", "passes_without_gradient"),
    [
        ({}, 0),
        ({"num_epochs": 2}, 0),
        ({"num_mini_batches": 3}, 2),
        ({"num_mini_batches": 3, "use_vllm_logprobs": True, "use_rho_correction": False}, 0),
    ],
)
def test_old_logprobs_get_a_pass_of_their_own_only_when_they_must(
    model_folder, settings, passes_without_gradient
):
    state, grad_modes = learning.state(model_folder("llama"), **settings), []
    state.policy.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    train_step(state, SHORT, 0, state.config)
    assert grad_modes.count(False) == passes_without_gradient


def test_the_logprob_gap_and_entropy_are_measured(model_folder):
    model = tiny.model("llama")
    exact = [tiny.logprobs(model, s.prompt_P, s.response_T, 0.8).detach().numpy() for s in SHORT]
    samples = [replace(s, logprobs_T=logprobs - 0.25) for s, logprobs in zip(SHORT, exact, strict=True)]

    _, metrics = gradient(learning.state(model_folder("llama"), record_entropy=True), samples)

    assert metrics["debug/vllm_vs_local_logprob_diff_mean"] == pytest.approx(0.25, abs=1e-4)
    assert metrics["debug/vllm_vs_local_logprob_diff_max"] == pytest.approx(0.25, abs=1e-4)
    assert metrics["val/rho_weight"] == pytest.approx(np.exp(0.25), abs=1e-4)
    assert 0.1 < metrics["policy/entropy_avg"] < np.log(len(tiny.VOCABULARY))


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model_folder):
    state = learning.state(model_folder("llama"))
    before = weights(state.policy)

    metrics = train_step(state, [replace(SHORT[0], advantage=np.inf), *SHORT[1:]], 0, state.config)

    assert metrics["optim/skipped_updates"] == 1
    torch.testing.assert_close(weights(state.policy), before, rtol=0, atol=0)
    assert train_step(state, SHORT, 1, state.config)["optim/skipped_updates"] == 0


def test_bfloat16_computes_while_the_master_weights_stay_float32(model_folder):
    state = learning.state(model_folder("llama"), model_dtype="bfloat16", use_rho_correction=False)

    got, _ = gradient(state, SHORT)

    assert {parameter.dtype for parameter in state.optimizer.masters.values()} == {torch.float32}
    assert 1e-3 < relative_error(got, plain_gradient(tiny.model("llama"), SHORT, state.config)) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "settings", "tolerance"),
    [
        ("olmo3-sliding", {"load_ref_policy": True, "record_entropy": True}, 0.1),
        ("qwen2-tied", {"activation_memory_budget": 0.3}, 0.1),
        ("qwen2-sliding", {"model_dtype": "float32", "compile_model": False}, 1e-3),
    ],
)
def test_the_compiled_gpu_path_gives_the_plain_float32_gradient(model_folder, variant, settings, tolerance):
    device = torch.device("cuda:0")
    state = learning.state(
        model_folder(variant), device, pack_length=384, use_rho_correction=False, **settings
    )

    got, _ = gradient(state, SAMPLES)

    error = relative_error(got, plain_gradient(tiny.model(variant).to(device), SAMPLES, state.config))
    print(f"relative error of the worst tensor: {error:.2e}")
    assert error < tolerance
