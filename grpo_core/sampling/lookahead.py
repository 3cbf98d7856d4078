"""How far generation runs ahead of training, and which finished groups a step may take.

`async_steps` is a bound. Every group that waits grows older, so no more are admitted than keep the engines
full, and a step does not wait for a slow group that a later step may still take.
"""

from collections.abc import Sequence


class Lookahead:
    """`groups` may be admitted beyond those already trained on."""

    def __init__(self, groups_per_step: int, async_steps: int, is_fixed: bool) -> None:
        self._step, self._most = groups_per_step, (async_steps + 1) * groups_per_step
        # With fewer, nothing would be sampled while a step is scored and trained.
        self.groups = self._least = self._most if is_fixed else min(2 * groups_per_step, self._most)

    def adjust(self, scored: int, queued: int, blocked: int, was_held: bool) -> None:
        """Call it when the learner is ready for another step.

        Of the groups not yet trained on, so many are `scored`, so many are `queued` for room on an engine,
        and so many are `blocked`, waiting for a free tool, agent or scorer. If the last step `was_held` for a
        slow group, more groups would only have waited with it.
        """
        queued += max(blocked - self._step, 0)  # a step's worth keeps those busy until the next call
        if scored < self._step and not queued and not was_held:
            self.groups += max(self._step, self.groups // 2)
        else:
            self.groups -= max(queued - self._step // 2, 0) + max(scored - self._step + 1, 0) // 2
        self.groups = min(max(self.groups, self._least), self._most)


def can_wait(deadlines: Sequence[int], next_step: int, groups_per_step: int) -> bool:
    """Whether later steps, taking these groups in order, would reach each by its deadline, a step."""
    return all(next_step + index // groups_per_step <= deadline for index, deadline in enumerate(deadlines))
