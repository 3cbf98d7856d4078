"""The one retry policy, and what a failed HTTP call says: that a service is down, and how long to wait."""

import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception, stop_after_attempt

T = TypeVar("T")
ErrorTest = Callable[[BaseException], bool]

_HTTPX = {"NetworkError", "TimeoutException", "RemoteProtocolError"}
# By package and name, so that none of them has to be installed.
_UNREACHABLE = {
    "aiohttp": {"ClientConnectionError"},
    "anthropic": {"APIConnectionError"},
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": {"APIConnectionError"},
    "requests": {"ConnectionError", "Timeout"},
    "urllib": {"URLError"},
}


def _any_error(error: BaseException) -> bool:
    return True


@dataclass(frozen=True)
class RetryPolicy:
    """A call is repeated after each pause in turn, and then its last error is raised.

    `options` are tenacity's. If they give another `stop`, the last pause is repeated until then.
    """

    pauses_seconds: tuple[float, ...]
    max_pause_seconds: float = 60.0
    """A service may ask for a longer pause than ours, up to this."""
    jitter: float = 0.0
    """Up to this share of our pause is added, so that calls which failed together do not return together."""

    @classmethod
    def doubling(cls, first: float, longest: float, jitter: float = 0.0) -> "RetryPolicy":
        count = math.ceil(math.log2(longest / first))
        return cls((*(first * 2**power for power in range(count)), longest), longest, jitter)

    def call(self, action: Callable[[], T], is_transient: ErrorTest = _any_error, **options: Any) -> T:
        return Retrying(**self._options(is_transient) | options)(action)

    async def call_async(
        self, action: Callable[[], Awaitable[T]], is_transient: ErrorTest = _any_error, **options: Any
    ) -> T:
        async def attempt() -> T:  # tenacity would not await what a lambda returns
            return await action()

        return await AsyncRetrying(**self._options(is_transient) | options)(attempt)

    def _options(self, is_transient: ErrorTest) -> dict[str, Any]:
        retry = retry_if_exception(lambda error: isinstance(error, Exception) and is_transient(error))
        stop = stop_after_attempt(len(self.pauses_seconds) + 1)
        return {"retry": retry, "stop": stop, "wait": self._pause, "reraise": True}

    def _pause(self, state: RetryCallState) -> float:
        pause = self.pauses_seconds[min(state.attempt_number, len(self.pauses_seconds)) - 1]
        error = state.outcome.exception() if state.outcome else None
        asked = max(map(wait_asked_by, _causes(error)), default=0.0)
        return min(max(pause, asked), self.max_pause_seconds) + pause * self.jitter * random.random()


# The Hugging Face Hub counts requests in windows of five minutes.
_HUB_RETRIES = RetryPolicy((2.0, 10.0, 60.0), max_pause_seconds=300.0)


def is_busy(error: BaseException) -> bool:
    """The service answered 429 or 5xx. With no answer at all, a machine is more likely offline for good."""
    return is_outage(error) and hasattr(error, "response")


def with_hub_retries(action: Callable[[], T], is_transient: ErrorTest = is_busy) -> T:
    """The Hub's clients repeat only some of their calls, and wrap a reply in errors of their own."""
    return _HUB_RETRIES.call(action, lambda error: any(map(is_transient, _causes(error))))


def is_outage(error: BaseException) -> bool:
    if isinstance(error, ConnectionError):
        return True
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__]
    if not any(package in _UNREACHABLE for package, _ in kinds):
        return False
    reply = _reply_of(error)
    if status := getattr(reply, "status_code", None) or getattr(reply, "status", None):
        return status == 429 or status >= 500
    return any(name in _UNREACHABLE.get(package, ()) for package, name in kinds)


def wait_asked_by(error: BaseException) -> float:
    """In seconds: the error's own `retry_after`, or that of the reply which it holds."""
    if isinstance(seconds := getattr(error, "retry_after", None), int | float):
        return seconds
    return retry_after(getattr(_reply_of(error), "headers", None))


def retry_after(headers: Mapping[str, str] | None) -> float:
    """In seconds, and 0 if the headers name no wait."""
    named = {name.lower(): value for name, value in (headers or {}).items()}
    text = named.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0.0)
    # The Hugging Face Hub's form: `r` requests remain for the next `t` seconds.
    used_up = re.search(r";\s*r=0\s*;\s*t=(\d+)", named.get("ratelimit", ""))
    return _number(text) or (_number(used_up[1]) if used_up else 0.0)


def _number(text: str) -> float:
    try:
        return value if 0 < (value := float(text)) < math.inf else 0.0
    except ValueError:
        return 0.0


def _reply_of(error: BaseException) -> Any:
    """The errors of aiohttp and urllib stand for the reply themselves."""
    response = getattr(error, "response", None)
    return error if response is None else response


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
