"""Prefect's server as we run it. Run as a module, it serves on the socket whose descriptor it is given.
A second argument is the path of its SQLite database, if that is a private one.

`prefect server start` can take neither a socket nor middleware, which the password's header and the pages'
content policy need. So this module, and no other, uses the internals of Prefect's server.
"""

import asyncio
import base64
import gc
import json
import logging
import os
import shutil
import sqlite3
import sys
from collections.abc import Coroutine
from contextlib import closing, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import prefect
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.events import triggers
from prefect.server.events.models import automations
from prefect.server.orchestration.core_policy import CoreFlowPolicy, MinimalFlowPolicy
from prefect.server.orchestration.rules import FlowRunOrchestrationRule
from prefect.server.schemas.states import StateType
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grpo_core.common.caches import cache_folder
from grpo_flows.server.event_loop import serve_until_hung
from grpo_flows.server.password import HEADER

# The browser then loads nothing from other hosts. The UI would call an analytics host whatever its settings.
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
_is_queued = ContextVar("whether the request waits for the write lock", default=False)


def _confined(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", _POLICY)]
            await send(message)

        is_submission = scope.get("path", "").startswith(("/api/deployments/", "/api/flow_runs/"))
        _is_queued.set(is_submission or scope.get("method") in ("PATCH", "PUT", "DELETE"))
        await app(scope, receive, send_with_policy)

    return serve


def _reading_our_header(app: ASGIApp) -> ASGIApp:
    """Moves its password to where Prefect checks one: basic authentication, or a socket's first message."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        if not (password := headers.get(HEADER.encode())) or b"authorization" in headers:
            return await app(scope, receive, send)
        is_first = True

        async def receive_with_password() -> Message:
            nonlocal is_first
            message = await receive()
            if is_first and message["type"] == "websocket.receive":
                is_first, asked = False, json.loads(message.get("text") or "{}")
                return {
                    **message,
                    "text": json.dumps(asked | {"token": asked.get("token") or password.decode()}),
                }
            return message

        basic = b"authorization", b"Basic " + base64.b64encode(password)
        await app({**scope, "headers": [*scope["headers"], basic]}, receive_with_password, send)

    return serve


def _reloading_automations(app: ASGIApp) -> ASGIApp:
    """Reloads a changed automation on the event loop, and holds the reply until it is in force.

    On SQLite, Prefect before 3.8.6 would block the loop for this, and for ever if one of its tasks holds the
    lock. Later releases would reply too early, and an alarm could miss its run's first heartbeat.
    """
    reloads = set[asyncio.Task[None]]()

    def start(reload: Coroutine[Any, Any, None]) -> None:
        reloads.add(task := asyncio.create_task(reload))
        task.add_done_callback(reloads.discard)

    automations.run_coro_as_sync = automations.create_task = start  # type: ignore[assignment, attr-defined]

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_when_reloaded(message: Message) -> None:
            if reloads and scope.get("path", "").startswith("/api/automations"):
                await asyncio.wait(reloads)
            await send(message)

        await app(scope, receive, send_when_reloaded)

    return serve


def _queue_submissions() -> None:
    """Makes edits, and changes to deployments and flow runs, take SQLite's write lock at once, and so wait.

    They read before they write, which fails with a 503 if another wrote in between, as a worker's poll does.
    The server's other transactions are too many to queue.
    """
    begin = AioSqliteConfiguration.begin_transaction

    def begin_with_lock(self: AioSqliteConfiguration, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update or _is_queued.get())

    AioSqliteConfiguration.begin_transaction = begin_with_lock  # type: ignore[method-assign]


def _queue_triggers() -> None:
    """The same for automations, which would otherwise drop an event after four tries in quick succession."""

    def session(begin_transaction: bool = False, with_for_update: bool = True) -> Any:
        return provide_database_interface().session_context(begin_transaction, with_for_update)

    triggers.automations_session = session


class _KeepRetry(FlowRunOrchestrationRule):
    """A worker reports a crash or a cancellation again once it has imported the flow to look for hooks.

    That takes seconds, and would undo a Retry that was pressed in between.
    """

    FROM_STATES = {StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING}  # noqa: RUF012
    TO_STATES = {StateType.CRASHED, StateType.CANCELLED}  # noqa: RUF012

    async def before_transition(self, initial_state: Any, proposed_state: Any, context: Any) -> None:
        report = proposed_state.message or ""
        is_late_crash = initial_state.is_scheduled() and report.startswith("Flow run infrastructure exited")
        # A cancellation that is meant for this attempt finds the run Cancelling.
        if is_late_crash or report.startswith("Flow run was cancelled successfully"):
            await self.abort_transition("The run has been retried since that process ended.")


def _keep_retries() -> None:
    for policy in (CoreFlowPolicy, MinimalFlowPolicy):  # the second is for a forced change
        policy.priority = [_KeepRetry, *policy.priority()].copy  # type: ignore[method-assign]


def _create_database(path: Path) -> None:
    """Migrating a new one is half of the server's start, so an empty one is kept for each release."""
    empty = cache_folder("prefect") / f"{prefect.__version__}.db"
    if empty.exists():
        shutil.copyfile(empty, path)
        return
    asyncio.run(provide_database_interface().create_db())
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(path)) as database:
        empty.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=empty.parent) as folder:
            database.execute("VACUUM INTO ?", [f"{folder}/copy"])
            os.replace(f"{folder}/copy", empty)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """At each poll two of the server's background tasks race for that lock, and the loser is run again."""
    return not (record.exc_info and "database is locked" in str(record.exc_info[1]))


if __name__ == "__main__":
    gc.set_threshold(50_000)  # at the default, collecting takes a quarter of the start
    if sys.argv[2:] and not os.path.exists(sys.argv[2]):
        _create_database(Path(sys.argv[2]))
    _queue_submissions()
    _queue_triggers()
    _keep_retries()
    # It logs only failures of tasks that will run again. One that is out of tries goes to another logger.
    logging.getLogger("docket.dependencies").addFilter(is_worth_logging)
    # A worker whose heartbeat loses that race connects again, and sends another.
    logging.getLogger("prefect.server.utilities.worker_channel").addFilter(is_worth_logging)
    app = _confined(_reading_our_header(_reloading_automations(create_app(final=True))))
    serve_until_hung(app, int(sys.argv[1]))
