"""Verifiers of a response's length in tokens. Scores fall below 0 beyond `scale` tokens off."""

import math


def max_length(num_tokens: int, target: float, scale: int) -> float:
    return 1 - abs(num_tokens - target) / scale


def up_to_max_length(num_tokens: int, target: float, scale: int) -> float:
    return 1 - max(num_tokens - target, 0) / scale


def read_target(ground_truth: str) -> float:
    try:
        target = float(ground_truth)
    except ValueError:
        target = math.nan
    if not 0 <= target < math.inf:
        raise ValueError(f"expected a number of tokens, not {ground_truth[:40]!r}")
    return target
