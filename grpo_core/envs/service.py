"""A JSON service over HTTP, and the line between its being down and its refusing one request."""

import asyncio
import os
import ssl
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from grpo_core.common.retries import retry_after
from grpo_core.envs.interface import ServiceError, ToolError

MAX_REPLY_BYTES = 32 * 2**20

Endpoint = Annotated[str, StringConstraints(pattern=r"^https?://[^/@\s]+(/\S*)?$")]
"""With no user or password in it, since settings are stored."""
Seconds = Annotated[float, Field(gt=0, le=86400)]
Reply = TypeVar("Reply", bound=BaseModel)


def read_key(variable: str, required: bool = False) -> str:
    key = os.environ.get(variable, "").strip()
    if required and not key:
        raise ValueError(f"set {variable} in the environment")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{variable} holds a character that no key has")
    return key


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class Service:
    """`refused(status, body)` tells a reply that is the model's fault. Any other failure is an outage."""

    def __init__(
        self,
        url: str,
        seconds: float,
        headers: Mapping[str, str],
        key: str,
        refused: Callable[[int, str], bool] = lambda status, body: False,
    ) -> None:
        self._url, self._seconds, self._key, self._refused = url, seconds, key, refused
        # The tool's pool bounds the connections, and `ask` the time.
        limits = httpx.Limits(max_connections=None)
        self._client = httpx.AsyncClient(headers=dict(headers), timeout=None, limits=limits, verify=tls())

    async def ask(self, method: str, shape: type[Reply], **request: Any) -> Reply:
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._seconds),
                self._client.stream(method, self._url, **request) as reply,
            ):
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise ToolError(f"The result is larger than {MAX_REPLY_BYTES // 2**20} MiB.")
        except TimeoutError:
            raise ServiceError(f"its service gave no reply within {self._seconds:g} s") from None
        except httpx.HTTPError as error:
            raise ServiceError(f"its service cannot be reached ({type(error).__name__})") from None
        if not reply.is_success:
            text = body.decode(errors="replace")
            text = (text.replace(self._key, "[key]") if self._key else text)[:300]
            if self._refused(reply.status_code, text):
                raise ToolError(f"The request failed: {text}")
            raise ServiceError(f"its service replied {reply.status_code}: {text}", retry_after(reply.headers))
        try:
            return shape.model_validate_json(body)
        except ValidationError as error:
            detail = error.errors()[0]
            problem = ": ".join([*map(str, detail["loc"]), detail["msg"]])
            raise ServiceError(f"its service gave a malformed reply ({problem})") from None

    async def close(self) -> None:
        await self._client.aclose()


@cache
def tls() -> ssl.SSLContext:
    """Takes tens of milliseconds to make, which each client would spend again."""
    return httpx.create_ssl_context()
