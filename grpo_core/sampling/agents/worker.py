"""What runs in an agent's process: the user's function, for many episodes at once on one event loop."""

import asyncio
import ctypes
import gc
import inspect
import os
import signal
import ssl
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, Literal

from grpo_core.common.redaction import redact
from grpo_core.common.retries import is_outage
from grpo_core.common.rollouts import AgentResult
from grpo_core.common.threads import in_background
from grpo_core.common.user_code import UserCode, describe
from grpo_core.data.rows import Columns
from grpo_core.rewards.worker import read_verdict
from grpo_core.sampling.agents.calls import FULL_CONTEXT, TOO_MANY_CALLS

READY = 0
"""In place of an episode's number, which counts from 1."""

# What the Agents SDK, the `openai` client, LangGraph and Pydantic AI raise when a model misbehaves.
_POLICY_ERRORS = {"MaxTurnsExceeded", "ModelBehaviorError", "LengthFinishReasonError"}
_POLICY_ERRORS |= {"GraphRecursionError", "UnexpectedModelBehavior", "UsageLimitExceeded"}
# The last two are what using the None of a search that found nothing raises.
_PARSING = (ValueError, SyntaxError, IndexError, AttributeError, TypeError)
_BORROWED = (
    "The agent used the `client` of another episode. Episodes share a process, so pass it down as an "
    "argument, and keep it out of globals such as that of set_default_openai_client."
)
_MAX_ERROR_CHARS = 2000
_MAX_THREADS = 1024

_episode: ContextVar[int] = ContextVar("episode", default=READY)


@dataclass(frozen=True)
class Job:
    row: dict[str, Any]
    base_url: str
    api_key: str


@dataclass(frozen=True)
class Outcome:
    """How the user's function ended."""

    result: AgentResult = field(default_factory=AgentResult)
    error: str | None = None
    blame: Literal["policy", "agent"] | None = None
    """For the error. None: that depends on what the policy last did."""
    is_from_parsing: bool = False
    """Whether the error is of a kind that reading an unfinished text raises."""


class _MarkingLoop(asyncio.SelectorEventLoop):
    """Keeps the number of the episode that is running where the parent can read it after a crash."""

    def __init__(self, running: ctypes.c_int64) -> None:
        super().__init__()
        self._running_episode = running

    def call_soon(self, callback: Callable, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return super().call_soon(self._marked, callback, *args, context=context)

    def _marked(self, callback: Callable, *args: Any) -> None:
        self._running_episode.value = _episode.get()
        callback(*args)
        self._running_episode.value = READY


def serve(code: UserCode, parent: Connection, running: ctypes.c_int64) -> None:
    """`parent` sends a number with a `Job`, or with None to give up on it. It gets back the `Outcome`."""
    os.setpgid(0, 0)  # so that what the agent starts can be ended with it
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # The SDK would upload every episode.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        loop = _MarkingLoop(running)
        loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        asyncio.set_event_loop(loop)
        gc.set_threshold(50_000)
        try:
            episodes = _Episodes(code.load_for_good(), parent)
        except (Exception, SystemExit) as error:
            parent.send((READY, Outcome(error=describe(error))))
            return
        gc.freeze()
        threading.Thread(target=_receive, args=(parent, loop, episodes), daemon=True).start()
        parent.send((READY, Outcome()))
        loop.run_forever()
    finally:
        os._exit(1)  # The agent's threads would keep the process alive.


def _receive(parent: Connection, loop: asyncio.AbstractEventLoop, episodes: "_Episodes") -> None:
    with suppress(EOFError, OSError):
        while True:
            loop.call_soon_threadsafe(episodes.handle, *parent.recv())
    os.killpg(0, signal.SIGKILL)


class _Episodes:
    def __init__(self, function: Callable, parent: Connection) -> None:
        # Only runs with an agent need it. Its resources would otherwise load in the first episode's time.
        import openai.resources.chat

        self._openai, self._function, self._parent = openai, function, parent
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._tasks: dict[int, asyncio.Task] = {}
        self._borrowers: set[int] = set()
        self._logged: set[type] = set()
        # Loading certificates for each client would take longer than most episodes.
        self._http: dict[str, Any] = {"verify": ssl.create_default_context(), "trust_env": False}

    def handle(self, number: int, job: Job | None) -> None:
        if job:
            context = Context()
            context.run(_episode.set, number)
            self._tasks[number] = asyncio.create_task(self._play(number, job), context=context)
        elif task := self._tasks.pop(number, None):
            task.cancel()
            self._parent.send((number, Outcome()))

    async def _play(self, number: int, job: Job) -> None:
        try:
            outcome = _outcome_of(await self._call(number, job))
        except BaseException as error:  # SystemExit too
            outcome = _outcome_of_raising(error)
            self._log_once(error)
        if number in self._borrowers:
            self._borrowers.remove(number)
            outcome = _error(_BORROWED, "agent")
        if self._tasks.pop(number, None):
            self._parent.send((number, outcome))

    def _log_once(self, error: BaseException) -> None:
        """This process's output goes to the run's log."""
        if type(error) not in self._logged:
            self._logged.add(type(error))
            print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)

    def _check_caller(self, owner: int) -> None:
        """A call with another episode's client would be trained on with that episode's reward."""
        if (caller := _episode.get()) != owner and caller in self._tasks:
            self._borrowers.add(caller)
            raise RuntimeError(_BORROWED)

    async def _call(self, number: int, job: Job) -> Any:
        async def check_caller(request: object) -> None:
            self._check_caller(number)

        # A call may wait long for an engine, and one that was sent again would be sampled again.
        options: dict[str, Any] = {"timeout": None, "max_retries": 0}
        openai, options = self._openai, options | {"base_url": job.base_url, "api_key": job.api_key}
        if not self._is_async:
            hooks = {"request": [lambda request: self._check_caller(number)]}
            http_client = openai.DefaultHttpxClient(event_hooks=hooks, **self._http)
            with openai.OpenAI(http_client=http_client, **options) as plain:
                called = in_background("agent", lambda: self._function(Columns(job.row), plain))
                returned = await asyncio.wrap_future(called)
            if not inspect.iscoroutine(returned):
                return returned
            returned.close()  # A lambda or a decorator hid an async function, which has not begun.
            self._is_async = True
        http_client = openai.DefaultAsyncHttpxClient(event_hooks={"request": [check_caller]}, **self._http)
        async with openai.AsyncOpenAI(http_client=http_client, **options) as client:
            return await self._function(Columns(job.row), client)


def _outcome_of(returned: Any) -> Outcome:
    verdict = read_verdict(returned)
    if verdict.error:
        return _error(f"The agent {verdict.error}", "agent")
    notes = {name: _storable(text) for name, text in verdict.notes.items()}
    return Outcome(AgentResult(verdict.score if verdict.applies else None, verdict.parts, notes))


def _outcome_of_raising(error: BaseException) -> Outcome:
    outcome = _error(f"The agent raised {describe(error)}", _blame(error))
    return replace(outcome, is_from_parsing=any(isinstance(one, _PARSING) for one in _causes(error)))


def _error(text: str, blame: Literal["policy", "agent"] | None) -> Outcome:
    return Outcome(error=_storable(text[:_MAX_ERROR_CHARS]), blame=blame)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _blame(error: BaseException) -> Literal["policy", "agent"] | None:
    causes = list(_causes(error))
    if any(map(is_outage, causes)):
        return "agent"
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    is_refused = any(getattr(cause, "code", None) in (FULL_CONTEXT, TOO_MANY_CALLS) for cause in causes)
    return "policy" if is_refused or names & _POLICY_ERRORS else None


def _causes(error: BaseException, depth: int = 8) -> Iterator[BaseException]:
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in filter(None, [error.__cause__ or error.__context__, *members]) if depth else ():
        yield from _causes(inner, depth - 1)
