"""How verdicts, the format and an environment's rewards become one reward.

The keys of `Score.parts` are stored with every rollout:

    verifiable            V, the scaled sum of verifier scores and weighted reward functions
    verifier/NAME         one verifier's part of V
    function/NAME         what a reward function returned, before its weight and the scale
    function/NAME/PART    a named part that it returned
    function/rollout      what an agent returned, which counts as a reward function's result does
    format                F, the format reward
    timeout/NAME          1, where NAME ran out of time: a verifier then scores 0
    error/NAME            1, where a reward function of weight 0 failed
    cost/NAME             dollars spent on the judge NAME, even if the sample has no reward
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from grpo_core.common.rollouts import AgentResult, Score
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.sample import Check, TextSample, Verdict

AGENT_REWARD = "rollout"

_ANSWER_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")


def compose(
    config: RewardConfig,
    sample: TextSample,
    checks: Sequence[Check],
    turn_rewards: Sequence[float] = (),
    tool_info: str | None = None,
    environment_pays: bool = False,
) -> Score:
    """The reward of one sample. `turn_rewards` are the environment's, one per turn: all or the last count.

    With `environment_pays`, a wholly right response earns the environment's 1 beside the row's other rewards.
    """
    costs: dict[str, float] = defaultdict(float)
    for check in checks:
        if check.verdict.cost is not None:
            costs[f"cost/{check.name}"] += check.verdict.cost
    # A reward that is only recorded must not change training, even by failing.
    if errors := describe_errors([check for check in checks if check.weight]):
        return Score(None, dict(costs), errors)
    graded = [check for check in checks if check.weight and check.name != "passthrough"]
    applying = [check for check in graded if check.verdict.applies]
    if graded and not (applying or turn_rewards or environment_pays):
        error = f"{graded[0].name}: returned None, and the sample has no other reward"
        return Score(None, dict(costs), error)

    reward, parts = 0.0, {}
    deciding, shaping = _by_role(applying)
    earns = is_rewarded(config, tool_info)
    full = config.verification_reward * sum(check.weight for check in deciding)
    # Shaping is in the full score at what it paid, so that it neither solves a sample nor fails one.
    shaped = config.verification_reward * total_score(shaping)
    if earns:
        parts = _parts(checks, config.verification_reward)
        counted_turns = turn_rewards if config.reward_aggregator == "sum" else turn_rewards[-1:]
        reward = parts["verifiable"] + sum(counted_turns)
        if environment_pays or not graded:
            full += _full_environment_reward(counted_turns, tool_info)
    elif config.apply_verifiable_reward:
        parts, full = {"verifiable": 0.0}, config.verification_reward

    if config.apply_r1_style_format_reward:
        well_formed = _has_r1_format(sample.response if sample.own_text is None else sample.own_text)
        parts["format"] = config.r1_style_format_reward if well_formed else 0.0
        if config.additive_format_reward or not earns:
            reward += parts["format"]
            full += config.r1_style_format_reward
        elif not well_formed:
            reward = shaped = 0.0

    if config.non_stop_penalty and sample.finish_reason != "stop":
        reward, shaped = config.non_stop_penalty_value, 0.0
    notes = {
        f"function/{one.name}/{name}": text for one in checks for name, text in one.verdict.notes.items()
    }
    return Score(reward, parts | costs, full_score=full + shaped, notes=json.dumps(notes) if notes else None)


def agent_check(result: AgentResult) -> Check:
    applies = result.reward is not None or bool(result.failure)
    verdict = Verdict(result.reward or 0.0, result.parts, applies=applies, notes=result.notes)
    return Check(AGENT_REWARD, verdict, built_in=False)


def with_failures_last(scores: Sequence[Score], failed: Sequence[bool]) -> list[Score]:
    """A failed episode earns no more than any in its group, or failing would be a way out of penalties."""
    lowest = min([0.0, *(score.reward for score in scores if score.reward is not None)])
    return [
        replace(score, reward=lowest) if flag else score for score, flag in zip(scores, failed, strict=True)
    ]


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


def _by_role(checks: Sequence[Check]) -> tuple[list[Check], list[Check]]:
    """Those that say whether a sample is right, and those that only shape its reward."""
    has_verifier = any(check.built_in for check in checks)
    deciding, shaping = list[Check](), list[Check]()
    for check in checks:
        (deciding if (check.built_in if has_verifier else check.weight > 0) else shaping).append(check)
    return deciding, shaping if deciding else []


def _full_environment_reward(counted_turns: Sequence[float], tool_info: str | None) -> float:
    """1, less what the turns on the way cost. An environment that reports `solved` has the last word."""
    paid, full = sum(counted_turns), 1.0 + min(sum(counted_turns[:-1]), 0.0)
    reports = (json.loads(tool_info or "{}").get("rollout_state") or {}).get("info") or {}
    said = [one["solved"] for one in reports.values() if isinstance(one, dict) and "solved" in one]
    if said and all(said):
        return min(full, paid)
    return paid + 1.0 if said and paid > full - 1e-6 else full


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
            if verdict.applies:
                parts[f"function/{name}"] = verdict.score
            parts.update({f"function/{name}/{part}": value for part, value in verdict.parts.items()})
    return dict(parts)


def _has_r1_format(response: str) -> bool:
    opening = _ANSWER_AFTER_THOUGHT.search(response)
    return opening is not None and "</answer>" in response[opening.end() :]
