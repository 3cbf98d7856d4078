"""One MCP session for many calls, against a server of the 2025-06-18 protocol, which keeps sessions."""

import asyncio
import json
import threading
from functools import partial

import pytest
from support.scripted_service import DROP, Reply, serving

from grpo_core.envs.interface import ServiceError

pytestmark = pytest.mark.slow


class Server:
    """Lists its tools on two pages. The tool `say` gives what `answer` makes of its text."""

    def __init__(self, service):
        self.service, self.sessions, self.opened = service, set(), 0
        self.answer = lambda text: text
        service.answer = self.respond

    def respond(self, body):
        def event(result, **headers):
            message = json.dumps({"jsonrpc": "2.0", "id": body["id"], "result": result})
            return Reply(
                f"data: {message}\n\n".encode(), 200, {"Content-Type": "text/event-stream"} | headers
            )

        request = next(one for one in self.service.requests if one.body is body)
        params = body.get("params") or {}
        if body["method"] == "initialize":
            self.opened += 1
            self.sessions.add(session := str(self.opened))
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
            return event({"protocolVersion": "2025-06-18", **about}, **{"Mcp-Session-Id": session})
        if request.headers["Mcp-Session-Id"] not in self.sessions:
            return Reply(b"Bad Request: No valid session ID provided", 400, {"Content-Type": "text/plain"})
        if "id" not in body:
            return Reply(b"", 202)
        if body["method"] == "tools/list":
            name, more = ("other", {}) if params.get("cursor") else ("say", {"nextCursor": "2"})
            return event({"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more})
        answer = self.answer(params["arguments"]["text"])
        return answer if isinstance(answer, Reply) else event({"content": [{"type": "text", "text": answer}]})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as service:
        yield Server(service)


def connected(server, use):
    from grpo_core.envs.mcp_client import Connection, http_transport

    async def main():
        connection = Connection(partial(http_transport, server.service.url, {}), 30)
        try:
            return await use(connection)
        finally:
            await connection.close()

    return asyncio.run(main())


async def say(connection, text):
    return (await connection.call("say", {"text": text}))[0]


def test_every_page_of_tools_is_read(server):
    assert [tool.name for tool in connected(server, lambda one: one.tools())] == ["say", "other"]


def test_a_result_may_be_larger_than_the_sdks_default_limit(server):
    server.answer = lambda text: text * 2**21
    assert len(connected(server, partial(say, text="x"))) == 2**21


def test_a_server_that_restarts_gets_a_new_session(server):
    async def use(connection):
        await say(connection, "a")
        server.sessions.clear()
        with pytest.raises(ServiceError):
            await say(connection, "b")
        return [await say(connection, text) for text in "cd"]

    assert (connected(server, use), server.opened) == (["c", "d"], 2)


LIMITED = Reply({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Rate limit exceeded"}})


@pytest.mark.parametrize("failure", [LIMITED, DROP], ids=["its own error", "a lost connection"])
def test_one_calls_failure_does_not_end_the_others(server, failure):
    started, failed = threading.Event(), threading.Event()

    def answer(text):
        if text == "fails":
            return failure
        started.set()
        failed.wait(30)
        return text

    async def use(connection):
        slow = asyncio.create_task(say(connection, "slow"))
        await asyncio.to_thread(started.wait, 30)
        with pytest.raises(ServiceError):
            await say(connection, "fails")
        failed.set()
        return await slow

    server.answer = answer
    assert connected(server, use) == "slow"


def test_a_rate_limit_keeps_the_session_and_passes_on_its_wait(server):
    server.answer = lambda text: Reply(b"Slow down", 429, {"Retry-After": "7"}) if text == "a" else text

    async def use(connection):
        with pytest.raises(ServiceError, match="429") as caught:
            await say(connection, "a")
        return caught.value.retry_after, await say(connection, "b")

    assert (connected(server, use), server.opened) == ((7, "b"), 1)
