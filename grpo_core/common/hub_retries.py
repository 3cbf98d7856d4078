"""Waiting out the Hugging Face Hub's rate limit and outages. Its client repeats only some of its calls."""

import time
from collections.abc import Callable
from typing import TypeVar

from grpo_core.common.outages import is_outage, wait_asked_by

T = TypeVar("T")

PAUSES_SECONDS = (2.0, 10.0, 60.0)
MAX_PAUSE_SECONDS = 300.0
"""The Hub counts requests in windows of five minutes."""


def is_busy(error: BaseException) -> bool:
    """The Hub answered 429 or 5xx. With no answer at all, a machine is more likely offline for good."""
    return is_outage(error) and hasattr(error, "response")


def patiently(call: Callable[[], T], may_pass: Callable[[BaseException], bool] = is_busy) -> T:
    for pause in PAUSES_SECONDS:
        try:
            return call()
        except Exception as error:
            cause: BaseException | None = error
            while cause and not may_pass(cause):  # the clients wrap the reply in errors of their own
                cause = cause.__cause__
            if not cause:
                raise
            time.sleep(min(max(pause, wait_asked_by(cause)), MAX_PAUSE_SECONDS))
    return call()
