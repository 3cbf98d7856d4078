"""Several turns, and what the policy was shown between them, as one response."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.rollouts import Completion, FinishReason


class Transcript:
    """An episode's response as it grows. Sampled ids are only ever appended."""

    def __init__(self, limit: int, mask_observations: bool) -> None:
        self._limit, self._mask_observations = limit, mask_observations
        self._parts: list[Completion] = []
        self.length = 0

    @property
    def room(self) -> int:
        return self._limit - self.length

    @property
    def tokens_T(self) -> NDArray[np.int32]:
        return np.concatenate([part.tokens_T for part in self._parts])

    def add(self, turn: Completion) -> None:
        self._parts.append(turn)
        self.length += len(turn.tokens_T)

    def add_observation(self, tokens: list[int]) -> None:
        """What a tool or the template wrote, as far as it fits. It keeps the last token's policy version."""
        if count := min(len(tokens), self.room):
            last = self._parts[-1]
            observation = replace(
                last,
                tokens_T=np.array(tokens[:count], np.int32),
                logprobs_T=np.zeros(count, np.float32),
                policy_versions_T=np.full(count, last.policy_versions_T[-1], np.int32),
                loss_mask_T=np.full(count, not self._mask_observations),
                routing_TLK=None,
            )
            self.add(observation)

    def joined(self, finish_reason: FinishReason) -> Completion:
        return Completion(
            self.tokens_T,
            np.concatenate([part.logprobs_T for part in self._parts]),
            np.concatenate([part.policy_versions_T for part in self._parts]),
            finish_reason,
            np.concatenate([part.sampled_T for part in self._parts]),
            routing_TLK=self._routing(),
        )

    def _routing(self) -> NDArray[np.signedinteger] | None:
        known = next((part.routing_TLK for part in self._parts if part.routing_TLK is not None), None)
        if known is None:
            return None
        unknown_1LK = np.full_like(known[:1], -1)
        return np.concatenate(
            [
                unknown_1LK.repeat(len(part.tokens_T), 0) if part.routing_TLK is None else part.routing_TLK
                for part in self._parts
            ]
        )


def unstarted(error: str) -> Completion:
    """An episode that broke before the policy's first turn."""
    nothing = np.empty(0, np.int32)
    return Completion(nothing, np.empty(0, np.float32), nothing, "stop", error=error, prompt_P=nothing)
