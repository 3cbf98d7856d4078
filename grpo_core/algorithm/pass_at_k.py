"""pass@k, with the unbiased estimator of arXiv:2107.03374."""

from math import comb

import numpy as np
from numpy.typing import NDArray


def is_correct(rewards: NDArray[np.float64], full_score: float) -> NDArray[np.bool_]:
    return rewards >= full_score - 1e-8


def pass_at_k_metrics(correct_PN: NDArray[np.bool_]) -> dict[str, float]:
    """Means over P prompts with N samples each."""
    n = correct_PN.shape[1]
    counts = correct_PN.sum(axis=1).tolist()
    metrics = {"eval/pass_at_1": float(correct_PN.mean())}
    if n > 1:
        metrics[f"eval/pass_at_{n}"] = float(correct_PN.any(axis=1).mean())
    for k in (2**power for power in range(n.bit_length())):
        estimates = [1 - comb(n - count, k) / comb(n, k) for count in counts]
        metrics[f"eval/pass_at_{k}_unbiased"] = float(np.mean(estimates))
    return metrics
