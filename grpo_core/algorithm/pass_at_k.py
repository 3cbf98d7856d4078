"""pass@k, with the unbiased estimator of arXiv:2107.03374."""

from math import comb

import numpy as np
from numpy.typing import NDArray


def is_correct(rewards: NDArray[np.float64], full_scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    return rewards >= full_scores - 1e-8


def share_of_full(rewards: NDArray[np.float64], full_scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row that has only penalties has no full score above 0, and counts as 1 or 0. NaN stays NaN."""
    all_or_nothing = np.where(np.isnan(rewards), np.nan, is_correct(rewards, full_scores))
    return np.divide(rewards, full_scores, out=all_or_nothing, where=full_scores > 0)


def pass_at_k_metrics(
    correct_PN: NDArray[np.bool_], scored_PN: NDArray[np.bool_] | None = None
) -> dict[str, float]:
    """Means over P prompts with N samples each. pass@k covers the prompts that have k scored samples."""
    n = correct_PN.shape[1]
    sizes = np.full(len(correct_PN), n) if scored_PN is None else scored_PN.sum(axis=1)
    counts = list(zip(sizes.tolist(), correct_PN.sum(axis=1).tolist(), strict=True))
    names = {"eval/pass_at_1": 1, f"eval/pass_at_{n}": n}
    names |= {f"eval/pass_at_{2**power}_unbiased": 2**power for power in range(n.bit_length())}
    return {
        name: float(np.mean(estimates))
        for name, k in names.items()
        if (estimates := [1 - comb(size - right, k) / comb(size, k) for size, right in counts if size >= k])
    }
