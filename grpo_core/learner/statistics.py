"""A step's training metrics, summed over rows and ranks."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.planning.hardware import known_speeds


class TokenMeans:
    """Means over tokens, or pairs. The sums stay on the device until the end, so no row waits for a copy.

    Ranks that share a row each add all of it, which leaves every mean as it is.
    """

    def __init__(self, device: torch.device) -> None:
        self._names: list[str] = []
        self._sums = torch.zeros((), dtype=torch.float64, device=device)
        self._largest_gap = torch.zeros(1, device=device)

    def add(self, terms: Mapping[str, Tensor], gap_T: Tensor | None = None) -> None:
        """`gap_T` is the distance between an engine's logprobs and the learner's."""
        terms = {**terms, "count": torch.ones_like(next(iter(terms.values())))}
        if gap_T is not None:
            terms |= {"gap": gap_T, "gap_squared": gap_T**2}
            self._largest_gap = torch.cat((self._largest_gap, gap_T)).amax(dim=0, keepdim=True)
        self._names = list(terms)
        self._sums = self._sums + torch.stack([term.double() for term in terms.values()]).sum(dim=1)

    def over_all_ranks(self) -> dict[str, float]:
        dist.all_reduce(self._sums)
        sums = dict(zip(self._names, self._sums.tolist(), strict=True))
        count = max(sums.pop("count"), 1)
        means = {name: total / count for name, total in sums.items()}
        if "gap" not in means:
            return means
        dist.all_reduce(self._largest_gap, dist.ReduceOp.MAX)
        gap, gap_squared = means.pop("gap"), means.pop("gap_squared")
        return means | {
            "debug/vllm_vs_local_logprob_diff_mean": gap,
            "debug/vllm_vs_local_logprob_diff_std": max(gap_squared - gap**2, 0) ** 0.5,
            "debug/vllm_vs_local_logprob_diff_max": self._largest_gap.item(),
        }


def gpu_metrics(device: torch.device, flops_per_second: float) -> dict[str, float]:
    """`flops_per_second` is one rank's share."""
    if device.type != "cuda":
        return {}
    free, total = torch.cuda.mem_get_info(device)
    gib = torch.tensor([torch.cuda.max_memory_reserved(device), total - free], device=device) / 2**30
    dist.all_reduce(gib, dist.ReduceOp.MAX)
    metrics = dict(zip(("learner_peak_memory_gib", "gpu_memory_used_gib"), gib.tolist(), strict=True))
    if speeds := known_speeds(torch.cuda.get_device_name(device)):
        metrics["learner_mfu"] = 100 * flops_per_second / speeds.flops
    return metrics
