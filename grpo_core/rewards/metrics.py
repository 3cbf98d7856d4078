"""Reward metrics under open-instruct's names, and what judges cost, from the parts of each score."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Score
from grpo_core.config.rewards import RewardConfig


def reward_metrics(scores: Sequence[Score]) -> dict[str, float]:
    """Each part is averaged over the samples that have it. Samples that failed to score are left out."""
    scored = [score for score in scores if score.reward is not None]
    values_of = defaultdict(list)
    for score in scored:
        for part, value in score.parts.items():
            values_of[part].append(value)

    metrics = {}
    for part, values in values_of.items():
        match part.split("/", 2):
            case ["format"]:
                metrics["val/format_scores"] = fmean(values)
            case ["verifiable" as name] | ["verifier" | "function", name]:
                metrics[f"objective/{name}_reward"] = fmean(values)
                metrics[f"objective/{name}_correct_rate"] = fmean(value > 0 for value in values)
            case ["function", name, named_part]:
                metrics[f"objective/{name}/{named_part}"] = fmean(values)
            case ["timeout" | "error" as failure, name]:
                metrics[f"objective/{name}_{failure}_rate"] = len(values) / len(scored)
    return metrics


def cost_of(scores: Iterable[Score]) -> float:
    return cost_metrics(scores).get("cost/total", 0.0)


def cost_metrics(scores: Iterable[Score]) -> dict[str, float]:
    """Dollars for each `cost/NAME` part, and `cost/total`. Filtered and failed samples count too."""
    sums: dict[str, float] = defaultdict(float)
    for score in scores:
        for part, dollars in score.parts.items():
            if part.startswith("cost/"):
                sums[part] += dollars
                sums["cost/total"] += dollars
    return dict(sums)


def check_budget(spent: float, config: RewardConfig) -> None:
    """Raises RunError once the budget is used up."""
    if config.llm_judge_budget is not None and spent >= config.llm_judge_budget:
        raise RunError(
            f"The judges have cost ${spent:,.4f}, and --llm_judge_budget is ${config.llm_judge_budget:g}. "
            "Raise it to go on."
        )
