"""What passes between an episode and a tool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]
"""OpenAI's form: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote."""

    name: str
    args: dict[str, Any]
    id: str = ""
    """Unique within the episode."""


@dataclass(frozen=True)
class StepResult:
    """The answer to one call, or to one turn of a text environment."""

    result: str = ""
    """What the model is shown."""
    reward: float = 0.0
    done: bool = False
    """Ends the episode."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Stored with the episode. The last value of each number becomes the metric `env/NAME/KEY`."""


class ToolError(Exception):
    """The call was wrong. The model is shown the message, and may try again."""


class ServiceError(Exception):
    """Something that the tool depends on is down, through no fault of the model's.

    The call is made again, so raise this only where that is safe. If it keeps failing, the episode is
    stored with an error and has no reward.
    """

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The least number of seconds to wait, if the service named one."""
