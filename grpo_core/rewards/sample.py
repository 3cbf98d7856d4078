"""What a reward sees of one response, and what it says about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_core.data.rows import Columns
from grpo_core.rewards.tags import after_thinking


@dataclass(frozen=True)
class TextSample:
    """One response and its row, as text. Reward functions take this."""

    response: str
    """Decoded without special tokens, but for think and answer tags."""
    datasets: tuple[str, ...] = ()
    """The names of the row's verifiers."""
    ground_truths: tuple[str, ...] = ()
    """One per verifier."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """The columns of the row, by their names in any case."""
    num_response_tokens: int | None = None
    """With the stop token. Unknown only in `grpo score`, given neither that column nor a model."""
    finish_reason: str = "stop"
    own_text: str | None = None
    """The response without the output of tools, after any tag that the prompt left open for it."""
    response_tokens: Sequence[int] | None = field(default=None, repr=False)
    """The ids, with the stop token. Unknown only in `grpo score`, given no model."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "row", Columns(self.row))

    @property
    def answer(self) -> str:
        """What the policy wrote after its thinking. Empty if the thinking never ended."""
        return after_thinking(self.response if self.own_text is None else self.own_text)

    @property
    def prefill(self) -> str:
        """The start of the assistant's turn, where the prompt gave one."""
        return "".join(
            turn.get("content") or "" for turn in self.messages[-1:] if turn["role"] == "assistant"
        )

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation before the response, as `role` and `content`."""
        return self.row.get("messages") or []

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")

    @property
    def ground_truth(self) -> Any:
        """The first verifier's ground truth, or else that column of the row."""
        return self.ground_truths[0] if self.ground_truths else self.row.get("ground_truth")


@dataclass(frozen=True)
class Verdict:
    """What one verifier or reward function made of one sample, before any scaling."""

    score: float = 0.0
    parts: Mapping[str, float] = field(default_factory=dict)
    timed_out: bool = False
    """With an `error` it is an outage. Without, the answer was too costly to check, and scores 0."""
    error: str | None = None
    cost: float | None = None
    """Dollars, if a model with a known price was asked."""
    applies: bool = True
    """False if a reward function returned None."""
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """A verdict, and whose it is."""

    name: str
    verdict: Verdict
    weight: float = 1.0
    built_in: bool = True
