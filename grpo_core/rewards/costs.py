"""What judges cost, in dollars. Every sample counts, whether it is trained on, filtered out or in error."""

from collections import defaultdict
from collections.abc import Iterable

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Score
from grpo_core.config.rewards import RewardConfig


def cost_of(scores: Iterable[Score]) -> float:
    return cost_metrics(scores).get("cost/total", 0.0)


def cost_metrics(scores: Iterable[Score]) -> dict[str, float]:
    """The sum of each `cost/NAME` part, and `cost/total`. Empty if nothing had a price."""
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
