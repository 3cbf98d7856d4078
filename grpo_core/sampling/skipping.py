"""`skip_tied_prompts`: a prompt whose group tied sits out an epoch, and longer each time that it ties again.

This is the idea of GRESO (arXiv:2506.02177), with a fixed rest in place of a chance of being skipped. A
prompt is therefore sure to come back, and the log alone decides which turns are skipped.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from grpo_core.algorithm.filters import is_tie
from grpo_core.common.rollouts import Group, Slot
from grpo_core.data.order import PromptOrder
from grpo_core.store.log import Footer, Tie

RESTS = (1, 3, 7)
"""Epochs that a prompt sits out after one tie, after two in a row, and after more."""


class TieHistory:
    """The prompts whose last stored group tied, and the turns that were skipped for it."""

    def __init__(self, commits: Iterable[Footer], mixture: str) -> None:
        self._ties: dict[int, Tie] = {}  # by position
        self._skips: dict[int, Tie] = {}  # by turn, until a commit records them
        for commit in commits:
            if commit.mixture == mixture:
                self.learn(commit)

    def next_prompt(self, order: PromptOrder) -> tuple[int, Slot] | None:
        """Every rest ends, so this finds one even if all prompts have tied."""
        while following := order.next_prompt():
            turn, slot = following
            tie = self._ties.get(slot.position)
            if not tie or not 0 < slot.epoch - tie.epoch <= RESTS[min(tie.streak, len(RESTS)) - 1]:
                break
            self._skips[turn] = tie
        return following

    def skips_before(self, cursor: int) -> dict[int, Tie]:
        """Those for a commit to record, by turn. A resume would decide the later ones afresh."""
        return {turn: tie for turn, tie in self._skips.items() if turn < cursor}

    def changes(self, groups: Iterable[Group], full_score: float) -> list[Tie]:
        """What a step's groups add to the history. One that could hardly be scored adds nothing."""
        changed: dict[int, Tie] = {}
        for group in groups:
            position, scored_G = group.slot.position, ~np.isnan(group.rewards_G)
            last = changed.get(position) or self._ties.get(position)
            streak = last.streak if last else 0
            if is_tie(group.rewards_G):
                reward, full = group.rewards_G[scored_G][0], group.full_scores_G(full_score)[scored_G][0]
                changed[position] = Tie(position, group.slot.epoch, streak + 1, float(reward), float(full))
            elif last and scored_G.sum() > 1:
                changed[position] = last._replace(streak=0)
        return list(changed.values())

    def learn(self, commit: Footer) -> None:
        for tie in commit.ties:
            if tie.streak:
                self._ties[tie.position] = tie
            else:
                self._ties.pop(tie.position, None)
        for turn in commit.skipped:
            self._skips.pop(turn, None)


def skip_metrics(drawn_mean: float, groups: int, skips: Sequence[Tie]) -> dict[str, float]:
    """A skipped prompt counts at the reward of its last tie, or solving one would lower the mean."""
    return {
        "unfiltered_scores": (drawn_mean * groups + sum(tie.reward for tie in skips)) / (groups + len(skips)),
        "batch/drawn_scores": drawn_mean,
        "batch/skipped_prompts": len(skips),
    }
