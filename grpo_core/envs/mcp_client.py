"""The tools of any MCP server, through the official SDK."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

from grpo_core.envs.interface import Schema, ServiceError, ToolCall, ToolError
from grpo_core.envs.service import Endpoint, Seconds, bearer, read_key

try:
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.types import INTERNAL_ERROR, INVALID_PARAMS
except ImportError as error:
    raise ValueError("the MCP SDK is not installed. Install grpo-flow[mcp]") from error

_MAX_PAGES = 100


class Connection:
    """One session for all episodes. It opens when first used, and again after it is lost."""

    def __init__(self, transport: Callable[[], Any], seconds: float) -> None:
        self._transport, self._seconds = transport, seconds
        self._session: tuple[asyncio.Task[None], asyncio.Future[Client]] | None = None
        self._holders: set[asyncio.Task[None]] = set()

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
        for holder in self._holders:
            if not holder.cancelling():
                holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    async def _ask(self, request: Callable[..., Awaitable[Any]]) -> Any:
        if not self._session or self._session[0].done() or self._session[0].cancelling():
            opened: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._hold(opened)), opened
            self._holders = {holder for holder in self._holders if not holder.done()} | {self._session[0]}
        holder, opened = self._session
        try:
            async with asyncio.timeout(self._seconds):
                return await request(await asyncio.shield(opened))
        except TimeoutError:
            if not opened.done() and not holder.cancelling():  # One slow call must not end the others.
                holder.cancel()
            raise ServiceError(f"its MCP server gave no reply within {self._seconds:g} s") from None
        except Exception as error:  # The SDK passes on the errors of each transport as they are.
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(str(error)) from None
            # That code, which the SDK also gives a 429, is from a live server. Other calls may be running.
            is_alive = isinstance(error, MCPError) and error.code == INTERNAL_ERROR
            if not is_alive and not holder.cancelling():
                holder.cancel()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise ServiceError(f"its MCP server failed: {type(error).__name__}: {error}") from None

    async def _hold(self, opened: asyncio.Future[Client]) -> None:
        """The SDK's session must be entered and left by one task."""
        failure: Exception = ConnectionError("the session did not open")
        try:
            async with Client(self._transport()) as client:
                opened.set_result(client)
                await asyncio.Future()
        except Exception as error:
            failure = error
        finally:
            if not opened.done():
                opened.set_exception(failure)
                opened.exception()  # Its callers may all have left, which asyncio would otherwise log.


@asynccontextmanager
async def http_transport(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    import httpx2  # The SDK's own HTTP library.

    # The tool's pool bounds the connections, and `Connection` the time.
    limits = httpx2.Limits(max_connections=None)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=None, limits=limits) as client,
        streamable_http_client(url, http_client=client) as streams,
    ):
        yield streams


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
            if server_url:
                return (sse_client if transport == "sse" else http_transport)(server_url, headers)
            env = {name: os.environ[name] for name in pass_env}
            server = StdioServerParameters(command=str(command), args=list(args), env=env)
            return stdio_client(server, sys.__stderr__ or sys.stderr)  # A stand-in may have no descriptor.

        self._connection, self._wanted = Connection(connect, timeout), tool_names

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
        text, is_error = await self._connection.call(call.name, call.args)
        if is_error:
            raise ToolError(text)
        return text

    async def close(self) -> None:
        await self._connection.close()
