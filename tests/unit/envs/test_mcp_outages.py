"""An MCP tool's error is the model's to see only if the model caused it."""

import asyncio
import sys

import pytest

from grpo_core.envs.interface import ServiceError, ToolCall, ToolError
from grpo_core.envs.mcp_client import McpTools

pytestmark = pytest.mark.slow

SERVER = """
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

ERRORS = ["connect ECONNREFUSED 10.0.0.1:5432", "HTTP 503", "The search backend is down"]
ERRORS += ["No row has the id 503", "Could not connect to typo.example"]
ERRORS += ["[Errno -2] Name or service not known", "Invalid API key"]
server = MCPServer("test")

@server.tool()
def fail(index: int, note: str = "") -> str:
    raise ToolError(ERRORS[index] + note)

@server.tool()
def invert(a: int) -> float:
    return 1 / a

server.run()
"""


def test_a_back_end_that_is_down_is_an_outage_and_a_bad_call_is_not():
    calls = [
        *((ServiceError, "fail", {"index": index}) for index in (0, 1, 2, 5, 6)),
        (ServiceError, "fail", {"index": 1, "note": " in a search for: what is a rate limit?"}),
        (ToolError, "fail", {"index": 3}),
        (ToolError, "fail", {"index": 3, "note": " connection refused"}),
        (ToolError, "fail", {"index": 4, "note": " https://typo.example/a"}),
        (ToolError, "invert", {"a": "x"}),
        # A crash gives no reason. It is an outage until the tool is seen to serve another call.
        (str, "invert", {"a": 1}),
        *[(ServiceError, "invert", {"a": 0})] * 2,
        (str, "invert", {"a": 1}),
        (ToolError, "invert", {"a": 0}),
    ]

    async def outcomes():
        tools = McpTools(command=sys.executable, args=("-c", SERVER))
        steps = [tools.step(ToolCall(name, arguments)) for _, name, arguments in calls]
        results = [(await asyncio.gather(step, return_exceptions=True))[0] for step in steps]
        await tools.close()
        return results

    assert list(map(type, asyncio.run(outcomes()))) == [kind for kind, _, _ in calls]
