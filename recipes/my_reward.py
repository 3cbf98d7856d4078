"""Rewards for recipes/my_reward.yaml, where the task is to pick the order number out of a customer's note."""

import re

from grpo_core.rewards.sample import TextSample


def order_number(sample: TextSample) -> dict[str, float]:
    """1 for the number alone, and 0.5 if it comes with words but no other number."""
    found = re.findall(r"\d+", sample.response) == [sample.row["order"]]
    bare = sample.response.strip() == sample.row["order"]
    return {"found": 0.5 * found, "bare": 0.5 * bare}


def variety(samples: list[TextSample]) -> list[bool]:
    """For each response, 1 if no other in its group is the same."""
    responses = [sample.response for sample in samples]
    return [responses.count(response) == 1 for response in responses]
