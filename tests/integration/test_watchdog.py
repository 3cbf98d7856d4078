"""A server whose event loop hangs is replaced, and one that is only idle is not."""

import socket
import subprocess
import sys
import time

import httpx
import pytest

from grpo_flows.server.launcher import url_of
from grpo_flows.server.watchdog import Watchdog

pytestmark = pytest.mark.slow

SERVER = """
import ctypes, os, sys
from grpo_flows.server.event_loop import serve_until_hung

async def app(scope, receive, send):
    if scope["path"] == "/hang":
        ctypes.PyDLL(None).sleep(100)  # keeps the GIL
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": str(os.getpid()).encode()})

serve_until_hung(app, int(sys.argv[1]), hung_seconds=4)
"""

NEVER_STARTING = """
import asyncio, sys
from grpo_flows.server.event_loop import serve_until_hung

async def app(scope, receive, send):
    await asyncio.Event().wait()

serve_until_hung(app, int(sys.argv[1]), start_seconds=1)
"""


def test_only_a_hung_server_is_replaced_and_it_says_where_it_hung(capfd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        server = Watchdog(lambda: subprocess.Popen(command, pass_fds=[listener.fileno()]))
        try:
            with httpx.Client(base_url=url_of(listener), timeout=60, trust_env=False) as client:
                first = client.get("/").text
                time.sleep(6)
                assert client.get("/").text == first

                with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                    client.get("/hang")

                assert client.get("/").text != first
        finally:
            server.close()
            if process := server.process:
                process.kill()
    assert "in app" in capfd.readouterr().err


def test_a_server_that_hangs_while_it_starts_fails_so_that_it_is_replaced():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", NEVER_STARTING, str(listener.fileno())]
        ended = subprocess.run(command, pass_fds=[listener.fileno()], capture_output=True, timeout=60)

    assert ended.returncode == 1 and ended.stderr.startswith(b"Timeout (0:00:01)")
