"""Serving an app in a process that fails when its event loop hangs, so that a watchdog can replace it."""

import faulthandler
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

START_SECONDS = 300  # which may include migrating a database


def serve_until_hung(
    app: ASGIApp, descriptor: int, hung_seconds: float = 60, start_seconds: float = START_SECONDS
) -> None:
    """`descriptor` is a listening socket's. After a hang, the process prints where it stood."""

    async def postpone_exit() -> None:
        # This timer needs no GIL, so it also ends a deadlock in compiled code.
        faulthandler.dump_traceback_later(hung_seconds, exit=True)

    always = -sys.maxsize  # uvicorn waits by the wall clock, which may be set back
    config = uvicorn.Config(app, log_level="warning", callback_notify=postpone_exit, timeout_notify=always)
    faulthandler.dump_traceback_later(start_seconds, exit=True)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])
