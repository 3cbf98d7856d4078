"""A failed HTTP call, from any client: whether the service is down, and how long it asks us to wait."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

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
    """`retry_after` of the reply that an HTTP client's error holds."""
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
