"""How the tokens in a step's loss were spread over a mixture's experts.

T counts those tokens in a row, K the experts that each goes to, L layers and E all experts.
"""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.learner.backends.transformers.experts import Mixture


class ExpertLoad:
    """The counts stay on the device until the step ends."""

    def __init__(self, mixtures: Collection[Mixture], device: torch.device) -> None:
        self._mixtures = mixtures
        experts = max(mixture.count for mixture in mixtures)
        self._tokens_LE = torch.zeros(len(mixtures), experts, dtype=torch.int64, device=device)
        self._replayed, self._overruled = torch.zeros(2, dtype=torch.int64, device=device)

    def add(self, predictors_T: Tensor) -> None:
        """After a row's forward pass."""
        for tokens_E, mixture in zip(self._tokens_LE, self._mixtures, strict=True):
            chosen_TK = mixture.chosen_SK[predictors_T]
            tokens_E.index_add_(0, chosen_TK.flatten(), torch.ones_like(chosen_TK).flatten())
            if mixture.own_SK is not None and mixture.given_SK is not None:
                own_TK = mixture.own_SK[predictors_T]
                self._replayed += (mixture.given_SK[predictors_T] >= 0).sum()
                self._overruled += (chosen_TK[:, :, None] != own_TK[:, None]).all(dim=2).sum()

    def take(self) -> dict[str, float]:
        """Over all ranks, since the last call."""
        counts = (self._tokens_LE, self._replayed, self._overruled)
        for count in counts:
            dist.all_reduce(count)
        tokens_LE, replayed, overruled = (count.double() for count in counts)
        for count in counts:
            count.zero_()
        if not tokens_LE.any():
            return {}
        return {
            "experts/max_load": (tokens_LE.amax(dim=1) / tokens_LE.mean(dim=1)).mean().item(),
            "experts/idle_share": (tokens_LE == 0).double().mean().item(),
            "experts/replayed_share": (replayed / tokens_LE.sum()).item(),
            "experts/overruled_share": (overruled / replayed.clamp(min=1)).item(),
        }
