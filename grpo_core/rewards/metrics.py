"""Reward metrics under open-instruct's names, from the parts that composition.py records."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from grpo_core.common.rollouts import Score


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
            case ["timeout" | "error" as mishap, name]:
                metrics[f"objective/{name}_{mishap}_rate"] = len(values) / len(scored)
    return metrics
