"""The tools of any MCP server, through the official SDK."""

import asyncio
import json
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

from grpo_core.common.redaction import redact
from grpo_core.common.retries import retry_after
from grpo_core.envs.interface import Schema, ServiceError, ToolCall, ToolError
from grpo_core.envs.service import MAX_REPLY_BYTES, Endpoint, Seconds, bearer, read_key

try:
    import httpx2  # The SDK's own HTTP library.
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import ConnectionClosedError
    from mcp.types import INVALID_PARAMS
except ImportError as error:
    raise ValueError("it needs the MCP SDK, 2.4 or later. Install grpo-flow[mcp]") from error

_MAX_PAGES = 100
_RATE_LIMITED = "HTTP 429: too many requests"
# MCP has one kind of error for a tool, so only its words tell a back end that is down from a bad call.
_IS_DOWN = re.compile(
    r"connect(?:ion)? ?(?:was |attempts )?(?:refused|reset|aborted|closed|error|failed|timeout)"
    r"|\bECONN[A-Z]+|ETIMEDOUT|fetch failed|try again later"
    r"|ENOTFOUND|EAI_AGAIN|getaddrinfo|name or service not known|no route to host"
    r"|(?:invalid|incorrect|expired|missing) API[- _]?key"
    r"|(?:cannot|can't|could not|couldn't|unable to|failed to) (?:connect|reach)|max retries exceeded"
    r"|(?:service|server|back[- ]?end|upstream|database|API|network|host)\b[^.\n]{0,30}\b"
    r"(?:unavailable|down|unreachable|overloaded|offline|not responding|timed out|timeout)\b"
    r"|temporar(?:il)?y (?:unavailable|failure)|(?:request|read|connection|connect) timed? ?out|bad gateway"
    r"|gateway time-?out|internal server error|too many requests|rate[- _]?limit|quota exceeded"
    r"|(?:HTTP|status|code|error|returned|responded)\W{1,3}(?:with )?(?:429|50[0234])\b",
    re.IGNORECASE,
)
# All that the SDK's server says of an exception that the tool did not expect.
_CRASH = re.compile(r"Error (?:executing|calling) tool '?[\w.-]+'?")


class _Session:
    def __init__(self, transport: Callable[[], Any]) -> None:
        self.opened: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.holder = asyncio.create_task(self._hold(transport))
        self.is_retired = False
        """It takes no new calls, and ends with the last that it has."""
        self._calls = 0

    async def ask(self, request: Callable[[Client], Awaitable[Any]], seconds: float, is_process: bool) -> Any:
        self._calls += 1
        try:
            async with asyncio.timeout(seconds):
                return await request(await asyncio.shield(self.opened))
        except Exception as error:  # The SDK passes on the errors of each transport as they are.
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(str(error)) from None
            if isinstance(cause := _cause(error), MCPError) and cause.message == _RATE_LIMITED:
                raise ServiceError(f"its MCP server replied {_RATE_LIMITED}", cause.data) from None
            # Over HTTP no other error proves a session alive: after a restart, many servers answer 400.
            self.is_retired |= not (is_process and self._is_running(error))
            if isinstance(error, TimeoutError):
                raise ServiceError(f"its MCP server gave no reply within {seconds:g} s") from None
            raise ServiceError(f"its MCP server failed: {type(cause).__name__}: {cause}") from None
        finally:
            self._calls -= 1
            if self.is_retired and not self._calls:
                self.end()

    def end(self) -> None:
        if not self.holder.cancelling():
            self.holder.cancel()

    def _is_running(self, error: Exception) -> bool:
        is_slow_or_refusing = isinstance(error, TimeoutError | MCPError)
        return self.opened.done() and is_slow_or_refusing and not isinstance(error, ConnectionClosedError)

    async def _hold(self, transport: Callable[[], Any]) -> None:
        """The SDK's session must be entered and left by one task."""
        failure: Exception = ConnectionError("the session did not open")
        try:
            async with Client(transport()) as client:
                self.opened.set_result(client)
                await asyncio.Future()
        except Exception as error:
            failure = error
        finally:
            self.is_retired = True
            if not self.opened.done():
                self.opened.set_exception(failure)
                self.opened.exception()  # Its callers may all have left, which asyncio would otherwise log.


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


class Connection:
    """One session for all episodes. It opens when first used, and another takes over if it may be lost."""

    def __init__(self, transport: Callable[[], Any], seconds: float, is_process: bool = False) -> None:
        self._transport, self._seconds, self._is_process = transport, seconds, is_process
        self._sessions: list[_Session] = []

    async def tools(self) -> list[Any]:
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self._ask(lambda client, cursor=cursor: client.list_tools(cursor=cursor))
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result as text, and whether the server calls it an error."""
        result = await self._ask(lambda client: client.call_tool(name, arguments))
        parts = [
            getattr(getattr(part, "resource", part), "text", f"[{part.type} not shown]")
            for part in result.content
        ]
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        return "\n".join(parts), bool(result.is_error)

    async def close(self) -> None:
        for session in self._sessions:
            session.end()
        await asyncio.gather(*(session.holder for session in self._sessions), return_exceptions=True)

    async def _ask(self, request: Callable[..., Awaitable[Any]]) -> Any:
        if not self._sessions or self._sessions[-1].is_retired:
            self._sessions = [session for session in self._sessions if not session.holder.done()]
            self._sessions.append(_Session(self._transport))
        return await self._sessions[-1].ask(request, self._seconds, self._is_process)


class _HttpClient(httpx2.AsyncClient):
    """The SDK drops a reply's status and headers, but passes on an error in its body."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        reply = await super().send(request, **options)
        if reply.status_code != 429:
            return reply
        await reply.aclose()
        error = {"code": 429, "message": _RATE_LIMITED, "data": retry_after(reply.headers)}
        return httpx2.Response(429, json={"jsonrpc": "2.0", "id": None, "error": error}, request=request)


@asynccontextmanager
async def http_transport(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    # The tool's pool bounds the connections, and `Connection` the time.
    limits = httpx2.Limits(max_connections=None)
    async with (
        _HttpClient(headers=headers, timeout=None, limits=limits) as client,
        # By default the SDK refuses a result over 1 MiB, and ends every call when one loses its connection.
        streamable_http_client(
            url, http_client=client, max_sse_event_size=MAX_REPLY_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _says_it_is_down(error: str, arguments: str) -> bool:
    """Not if the words, or the address that failed, are the model's own."""
    if any(host in error for host in re.findall(r"://([\w.-]+)", arguments)):
        return False
    return any(words.lower() not in arguments.lower() for words in _IS_DOWN.findall(error))


class McpTools:
    def __init__(
        self,
        server_url: Endpoint | None = None,
        transport: Literal["http", "sse", "stdio"] | None = None,
        command: str | None = None,
        args: tuple[str, ...] = (),
        pass_env: tuple[str, ...] = (),
        token_env: str | None = None,
        tool_names: tuple[str, ...] = (),
        timeout: Seconds = 60,
    ) -> None:
        if bool(server_url) == bool(command) or (transport and (transport == "stdio") != bool(command)):
            raise ValueError("give either a server_url (http or sse) or a command (stdio) in tool_configs")
        if missing := [name for name in pass_env if name not in os.environ]:
            raise ValueError(f"set {missing[0]} in the environment")
        headers = bearer(read_key(token_env, required=True)) if token_env else {}

        def connect() -> Any:
            if server_url and transport == "sse":
                return sse_client(server_url, headers, max_sse_event_size=MAX_REPLY_BYTES)
            if server_url:
                return http_transport(server_url, headers)
            env = {name: os.environ[name] for name in pass_env}
            server = StdioServerParameters(command=str(command), args=list(args), env=env)
            return stdio_client(server, sys.__stderr__ or sys.stderr)  # A stand-in may have no descriptor.

        self._connection, self._wanted = Connection(connect, timeout, bool(command)), tool_names
        self._worked_at: dict[str, float] = {}
        self._first_tried_at: dict[str, float] = {}

    async def reset(self) -> list[Schema]:
        offered = {tool.name: tool for tool in await self._connection.tools()}
        if missing := [name for name in self._wanted if name not in offered]:
            raise ValueError(f"the server has no tool {missing[0]}. It has: {', '.join(offered)}")
        # Sorted, so that the prompts do not change with the order in which a server lists its tools.
        return [
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in map(offered.__getitem__, self._wanted or sorted(offered))
        ]

    async def step(self, call: ToolCall) -> str:
        started, arguments = time.monotonic(), json.dumps(call.args)
        text, is_error = await self._connection.call(call.name, call.args)
        if not is_error:
            self._worked_at[call.name] = time.monotonic()
            return text
        if _CRASH.fullmatch(text.strip()):
            # The arguments are to blame only if the tool has served another call since they were first tried.
            since = self._first_tried_at.setdefault(call.name + arguments, started)
            if since == started or self._worked_at.get(call.name, -1.0) < since:
                raise ServiceError(f"{call.name} crashed, and its server gave no reason")
            self._first_tried_at.pop(call.name + arguments)
        elif _says_it_is_down(text, arguments):
            raise ServiceError(f"{call.name} says that its back end is down: {redact(text):.300}")
        raise ToolError(text)

    async def close(self) -> None:
        await self._connection.close()
