"""How verdicts, the format and an environment's rewards become one reward.

The keys of `Score.parts` are stored with every rollout:

    verifiable            V, the scaled sum of verifier scores and weighted reward functions
    verifier/NAME         one verifier's part of V
    function/NAME         what a reward function returned, before its weight and the scale
    function/NAME/PART    a named part that it returned
    format                F, the format reward
    timeout/NAME          1, where NAME ran out of time and so scored 0
    error/NAME            1, where a reward function of weight 0 failed
    cost/NAME             dollars spent on the judge NAME, even if the sample has no reward
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.sample import Check, TextSample
from grpo_core.rollouts import Score

_ANSWER_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")


def compose(
    config: RewardConfig,
    sample: TextSample,
    checks: Sequence[Check],
    turn_rewards: Sequence[float] = (),
    tool_info: str | None = None,
) -> Score:
    """The reward of one sample. `turn_rewards` are the environment's, one per turn: all or the last count."""
    costs: dict[str, float] = defaultdict(float)
    for check in checks:
        if check.verdict.cost is not None:
            costs[f"cost/{check.name}"] += check.verdict.cost
    # A reward that is only recorded must not change training, even by failing.
    if errors := describe_errors([check for check in checks if check.weight]):
        return Score(None, dict(costs), errors)

    reward, parts = 0.0, {}
    earns = is_rewarded(config, tool_info)
    if earns:
        parts = _parts(checks, config.verification_reward)
        counted_turns = turn_rewards if config.reward_aggregator == "sum" else turn_rewards[-1:]
        reward = parts["verifiable"] + sum(counted_turns)
    elif config.apply_verifiable_reward:
        parts = {"verifiable": 0.0}

    if config.apply_r1_style_format_reward:
        well_formed = _has_r1_format(sample.response)
        parts["format"] = config.r1_style_format_reward if well_formed else 0.0
        if config.additive_format_reward or not earns:
            reward += parts["format"]
        elif not well_formed:
            reward = 0.0

    if config.non_stop_penalty and sample.finish_reason != "stop":
        reward = config.non_stop_penalty_value
    return Score(reward, {**parts, **costs})


def is_rewarded(config: RewardConfig, tool_info: str | None) -> bool:
    """Whether a sample can earn more than the format reward."""
    if not config.only_reward_good_outputs:
        return config.apply_verifiable_reward
    info = json.loads(tool_info or "{}")
    is_good = bool(info.get("tool_outputs")) and not (info.get("tool_errors") or info.get("timeouts"))
    return config.apply_verifiable_reward and is_good


def total_score(checks: Sequence[Check]) -> float:
    """V before it is scaled."""
    return sum((check.weight * check.verdict.score for check in checks), 0.0)


def describe_errors(checks: Sequence[Check]) -> str:
    return "; ".join(f"{check.name}: {check.verdict.error}" for check in checks if check.verdict.error)


def _parts(checks: Sequence[Check], scale: float) -> dict[str, float]:
    parts = defaultdict(float, verifiable=scale * total_score(checks))
    for check in checks:
        name, verdict = check.name, check.verdict
        if verdict.timed_out:
            parts[f"timeout/{name}"] = 1.0
        if verdict.error:
            parts[f"error/{name}"] = 1.0
        elif check.built_in:
            parts[f"verifier/{name}"] += scale * verdict.score  # A row may name a verifier twice.
        else:
            parts[f"function/{name}"] = verdict.score
            parts.update({f"function/{name}/{part}": value for part, value in verdict.parts.items()})
    return dict(parts)


def _has_r1_format(response: str) -> bool:
    opening = _ANSWER_AFTER_THOUGHT.search(response)
    return opening is not None and "</answer>" in response[opening.end() :]
