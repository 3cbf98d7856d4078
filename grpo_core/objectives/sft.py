"""SFT: the cross-entropy of the assistant's turns, or the KL to a teacher's stored logprobs."""

from typing import TYPE_CHECKING

from grpo_core.objectives.base import Metrics, Workers
from grpo_core.objectives.supervised import Supervised

if TYPE_CHECKING:
    from grpo_core.learner.learner import Update


class Sft(Supervised):
    @staticmethod
    def update() -> "Update":
        from grpo_core.objectives.sft_update import UPDATE

        return UPDATE

    def evaluate(self, version: int, workers: Workers) -> Metrics:
        """The cross-entropy, even with a teacher."""
        logprobs_N, _, lengths_N = self._held_out_logprobs(workers)
        return {"eval/loss": float(-logprobs_N.sum() / lengths_N.sum())}
