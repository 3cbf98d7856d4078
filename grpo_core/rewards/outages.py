"""Calls to an outside service: when to try again, and what to say if it stays down."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from tenacity import stop_never

from grpo_core.common.redaction import redact
from grpo_core.common.retries import RetryPolicy, retry_after

T = TypeVar("T")

ATTEMPTS = 3
RATE_LIMITED_ATTEMPTS = 10
RETRIES = RetryPolicy.doubling(1.0, 60.0, jitter=0.5)


class ServiceError(Exception):
    """A service gave no usable answer. The message is stored with the rollouts, so secrets are taken out."""

    def __init__(
        self, message: str, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(redact(message[:10_000])[:300].encode(errors="replace").decode())
        self.status = status
        self.retry_after = retry_after(headers)
        self.is_refusal = status in (400, 401, 402, 403, 404, 405, 413, 422)
        """The same request would only be refused again."""


async def with_back_off(attempt: Callable[[], Awaitable[T]]) -> T:
    """A rate limit gets more attempts than another failure, and a refused request only one."""
    failures = Counter[bool]()

    def is_transient(error: BaseException) -> bool:
        if not isinstance(error, ServiceError) or error.is_refusal:
            return False
        failures[is_limited := error.status == 429] += 1
        return failures[is_limited] < (RATE_LIMITED_ATTEMPTS if is_limited else ATTEMPTS)

    return await RETRIES.call_async(attempt, is_transient, stop=stop_never)
