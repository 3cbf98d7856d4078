"""open-instruct's outputs on fixed inputs, through the functions that training uses."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from grpo_core.algorithm.filters import filter_group
from grpo_core.algorithm.loss import LossInputs, grpo_loss, loss_denominator
from grpo_core.algorithm.pass_at_k import pass_at_k_metrics
from grpo_core.config.algorithm import FilterConfig, LossConfig
from grpo_core.rollouts import Completion, Group, Prompt, Score, Slot, Status

GOLDEN = {
    path.stem: json.loads(path.read_text()) for path in (Path(__file__).parent / "golden").glob("*.json")
}


def cases(name, key="cases"):
    return pytest.mark.parametrize("case", GOLDEN[name][key], ids=lambda case: case["id"])


def assert_close(name, got, expected, label=""):
    got, expected = np.asarray(got, dtype=np.float64), np.asarray(expected, dtype=np.float64)
    np.testing.assert_allclose(
        got, expected, GOLDEN[name]["rtol"], GOLDEN[name]["atol"], err_msg=label, strict=True
    )


@cases("loss")
def test_loss(case):
    config = LossConfig(**GOLDEN["loss"]["defaults"] | case["options"])
    batch = {
        k: torch.tensor(v, dtype=torch.float64) for k, v in GOLDEN["loss"]["batches"][case["batch"]].items()
    }
    mask = batch["response_mask"].bool()
    new = batch["new_logprobs"].requires_grad_()
    rows = mask.nonzero()[:, 0]
    inputs = LossInputs(
        new_logprobs_T=new[mask],
        old_logprobs_T=batch["old_logprobs"][mask],
        engine_logprobs_T=batch["vllm_logprobs"][mask],
        ref_logprobs_T=batch["ref_logprobs"][mask] if config.load_ref_policy else None,
        advantages_T=batch["advantages"][rows],
        sample_T=rows.unique(return_inverse=True)[1],
    )

    loss = grpo_loss(inputs, loss_denominator(len(rows), config), config)
    loss.value.backward()

    expected = case["expected"]
    assert_close("loss", loss.value.item(), expected["loss"])
    assert_close("loss", new.grad, expected["grad_new_logprobs"], "gradient")
    per_token = {
        "rho_weights": loss.terms.get("val/rho_weight", torch.ones(len(rows))),
        "policy_loss": loss.terms["loss/policy_avg"],
        "clipped": loss.terms["policy/clipfrac_avg"],
        "kl": loss.terms.get(f"objective/kl{config.kl_estimator}_avg", torch.zeros(len(rows))),
    }
    for name, values in per_token.items():
        assert_close("loss", values, np.array(expected[name])[mask], name)
    assert loss.terms.keys() == expected["metrics"].keys()
    for name, value in expected["metrics"].items():
        assert_close("loss", loss.terms[name].double().mean(), value, name)


@cases("advantages")
def test_advantages(case):
    config = FilterConfig(advantage_normalization_type=case["options"]["advantage_normalization_type"])
    one = np.ones(1, np.int32)
    prompt, completion = Prompt("id", one, (), ()), Completion(one, one.astype(np.float32), one, "stop")
    groups = [
        filter_group(
            Group(Slot(0, 0), prompt, (completion,) * len(scores), tuple(map(Score, scores))), config
        )
        for scores in np.reshape(case["scores"], (-1, case["options"]["num_samples_per_prompt_rollout"]))
    ]

    assert_close(
        "advantages", np.concatenate([g.advantages_G for g in groups]), case["expected"]["advantages"]
    )
    assert [Status.ZERO_STD in group.statuses for group in groups] == case["expected"]["zero_std"]


@cases("pass_at_k")
def test_pass_at_k(case):
    metrics = pass_at_k_metrics(np.array(case["correct"], dtype=bool))

    assert metrics.keys() == case["expected"].keys()
    for name, value in case["expected"].items():
        assert_close("pass_at_k", metrics[name], value, name)
