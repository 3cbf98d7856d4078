"""The vocabulary of a run: prompt, completion, score, group.

Array names end in their shape. P counts prompt tokens and T response tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]
TopTokens = tuple[NDArray[np.int32], NDArray[np.float32]]
"""A model's K likeliest tokens at each of T positions, and their logprobs. Both are T x K."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data set, tokenised once and for all."""

    prompt_id: str
    """A hash of the row's content, so the same in every run."""
    tokens_P: NDArray[np.int32]
    """Empty if an agent or an environment writes the whole prompt."""
    datasets: tuple[str, ...]
    """The verifiers that score this prompt, in lower case."""
    ground_truths: tuple[str, ...]
    """One per verifier. A value that is not text is held as JSON."""
    columns: str = "{}"
    """A JSON object of the row's other columns, `messages` among them."""
    setup: str | None = None
    """JSON: the tools and environments of its episodes. None if it is answered in one turn."""


@dataclass(frozen=True)
class AgentResult:
    """What the user's `rollout` function made of an episode."""

    reward: float | None = None
    """None leaves the reward to the row's verifiers and the reward functions."""
    parts: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    """What the policy did that kept the function from returning."""


@dataclass(frozen=True, eq=False)
class Completion:
    """One response, exactly as an engine sampled it. A stop token is part of it.

    An agent's episode may be several sequences, its segments. It is then the last, and holds the others.
    """

    tokens_T: NDArray[np.int32]
    logprobs_T: NDArray[np.float32]
    """Of the distribution sampled from, so after temperature."""
    policy_versions_T: NDArray[np.int32]
    """How many steps had been trained when each token was sampled."""
    finish_reason: FinishReason
    loss_mask_T: NDArray[np.bool_] | None = None
    """False for tokens that a tool or the template wrote. None if the policy sampled them all."""
    turn_rewards: tuple[float, ...] = ()
    """From an environment."""
    tool_info: str | None = None
    """JSON: an episode's turns, calls, errors and timings."""
    error: str | None = None
    """Why the episode cannot be scored, such as a tool's service being down."""
    prompt_P: NDArray[np.int32] | None = None
    """What the response follows, if that is not its group's prompt."""
    earlier: tuple["Completion", ...] = ()
    agent: AgentResult | None = None
    routing_TLK: NDArray[np.signedinteger] | None = None
    """In a mixture, the K experts of each of L layers that predicted a token. -1 where it was not sampled."""

    @property
    def segments(self) -> tuple["Completion", ...]:
        return (*self.earlier, self)

    @property
    def sampled_tokens(self) -> int:
        """In all its segments."""
        return sum(int(segment.sampled_T.sum()) for segment in self.segments)

    def follows(self, prompt: Prompt) -> NDArray[np.int32]:
        return prompt.tokens_P if self.prompt_P is None else self.prompt_P

    @property
    def sampled_T(self) -> NDArray[np.bool_]:
        return np.ones(len(self.tokens_T), dtype=bool) if self.loss_mask_T is None else self.loss_mask_T


@dataclass(frozen=True)
class Score:
    """A completion's reward, or the reason it has none: a failure is not a zero."""

    reward: float | None
    parts: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    memory: str | None = None
    """JSON for the next scoring of the same prompt, such as its rubrics. The group's first score has it."""
    full_score: float | None = None
    """What a wholly right response to this row earns. Where it is unknown, that of one verifier stands in."""
    notes: str | None = None
    """JSON: what reward functions returned that is not a number, by the name of its part."""


@dataclass(frozen=True)
class Slot:
    """One prompt's turn in one epoch. `position` indexes the mixture, before shuffling."""

    epoch: int
    position: int


@dataclass(frozen=True, eq=False)
class Group:
    """The scored completions of one prompt."""

    slot: Slot
    prompt: Prompt
    completions: tuple[Completion, ...]
    scores: tuple[Score, ...]
    generation_seconds: float = 0.0
    scoring_seconds: float = 0.0

    @property
    def rewards_G(self) -> NDArray[np.float64]:
        """NaN where scoring failed."""
        return np.array([np.nan if score.reward is None else score.reward for score in self.scores])

    @property
    def oldest_version(self) -> float:
        """Of the policy, in any of its tokens. NaN if it has none, as when an agent made no call."""
        firsts = [part.policy_versions_T[:1] for one in self.completions for part in one.segments]
        return float(min(np.concatenate(firsts), default=np.nan))

    def full_scores_G(self, default: float) -> NDArray[np.float64]:
        return np.array([default if score.full_score is None else score.full_score for score in self.scores])


class Status(StrEnum):
    """Whether a sample is trained on, and if not, why."""

    TRAINED = "trained"
    ZERO_STD = "zero_std"
    TRUNCATED = "truncated"
    ERROR = "error"


@dataclass(frozen=True, eq=False)
class FilteredGroup:
    """A group with the filters' verdict on each sample. Nothing is ever removed from it."""

    group: Group
    advantages_G: NDArray[np.float64]
    statuses: tuple[Status, ...]

    @property
    def survives(self) -> bool:
        return Status.TRAINED in self.statuses


@dataclass(frozen=True, eq=False)
class Sample:
    """What the learner needs of one stored row."""

    group_id: int
    prompt_P: NDArray[np.int32]
    response_T: NDArray[np.int32]
    logprobs_T: NDArray[np.float32]
    loss_mask_T: NDArray[np.bool_]
    advantage: float
    reference_logprob: float = 0.0
    """In DPO: of the tokens in the loss together, under the starting model."""
    teacher: TopTokens | None = None
    """At each token in the loss."""
    segment_idx: int = 0
    """Above 0, it belongs to the same episode as the sample before it."""
    episode_length: int | None = None
    """Tokens in the loss in all the episode's segments. None: its own."""
    routing_TLK: NDArray[np.signedinteger] | None = None
