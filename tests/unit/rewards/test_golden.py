"""open-instruct's outputs on fixed inputs, through the functions that training uses.

Where it grades wrongly, a case holds the right value. A score of null marks a ground truth that is refused.
"""

import asyncio
import functools
import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support.paths import DATA
from support.scoring import open_scorer, prepare, rewards, score

from grpo_core.algorithm.filters import filter_group
from grpo_core.algorithm.loss import LossInputs, grpo_loss, loss_denominator
from grpo_core.algorithm.pass_at_k import pass_at_k_metrics
from grpo_core.common.rollouts import Completion, Group, Prompt, Score, Slot, Status
from grpo_core.config.algorithm import FilterConfig, LossConfig
from grpo_core.config.data import DataConfig
from grpo_core.data.columns import map_row
from grpo_core.data.rows import Row
from grpo_core.rewards.composition import compose
from grpo_core.rewards.metrics import reward_metrics
from grpo_core.rewards.sample import TextSample

GOLDEN = {path.stem: json.loads(path.read_text()) for path in (DATA / "golden").glob("*.json")}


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


@pytest.fixture(scope="module")
def scorer_for():
    """Cases with the same settings share a scorer, as its workers take a while to start."""
    with ExitStack() as stack:
        yield functools.cache(
            lambda names, **flags: stack.enter_context(open_scorer(prepare(names, **flags)))
        )


def verifiers_and_truths(case):
    example = map_row(Row(case | {"prompt": "?"}, "golden", case["id"]), DataConfig())
    return example.datasets, example.ground_truths


@pytest.mark.slow
@cases("verifiers")
def test_verifier(case, scorer_for):
    options = case.get("options", {})
    alike = frozenset(c["dataset"] for c in GOLDEN["verifiers"]["cases"] if c.get("options", {}) == options)
    row = Prompt("id", np.ones(1, np.int32), *verifiers_and_truths(case))
    response = case["response"] or "x" * case.get("num_response_tokens", 0)  # A token for each byte.

    (result,) = score(scorer_for(alike, verification_reward=1, **options), row, response)

    if case["score"] is None:
        assert result.reward is None and "ValueError" in result.error
    else:
        assert_close("verifiers", result.reward, case["score"])


@pytest.mark.slow
@cases("verifiers", "reward_cases")
def test_reward(case):
    names, truths = verifiers_and_truths(case)
    options = GOLDEN["verifiers"]["reward_defaults"] | case["options"]
    spec = prepare(names, **options)
    samples = [
        TextSample(response, names, truths, finish_reason=reason)
        for response, reason in zip(case["responses"], case["finish_reasons"], strict=True)
    ]

    with open_scorer(spec) as scorer:
        checks = asyncio.run(scorer.check(samples))
    episodes = zip(samples, checks, case["turn_rewards"], strict=True)
    scores = [compose(spec.config, *episode) for episode in episodes]

    assert_close("verifiers", rewards(scores), case["expected"]["scores"])
    metrics = reward_metrics(scores)
    assert metrics.keys() == case["expected"]["metrics"].keys()
    for name, value in case["expected"]["metrics"].items():
        assert_close("verifiers", metrics[name], value, name)
