"""Calls to an outside service: when to try again, and what to say if it stays down."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from grpo_core.common.outages import retry_after
from grpo_core.common.redaction import redact

T = TypeVar("T")

ATTEMPTS = 3
RATE_LIMITED_ATTEMPTS = 10
FIRST_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 60.0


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
    """Pauses double, with jitter. A rate limit gets more patience, and a refused request none."""
    failures = rate_limits = 0
    while True:
        try:
            return await attempt()
        except ServiceError as error:
            rate_limits += error.status == 429
            failures += error.status != 429
            if error.is_refusal or failures == ATTEMPTS or rate_limits == RATE_LIMITED_ATTEMPTS:
                raise
            pause = FIRST_PAUSE_SECONDS * 2 ** (failures + rate_limits - 1) * random.uniform(1, 1.5)
            await asyncio.sleep(min(MAX_PAUSE_SECONDS, max(pause, error.retry_after)))
