"""One live object of a tool. Whatever its code does, the caller gets a result or a known error, on time."""

import asyncio
import inspect
import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import jsonschema
from pydantic_core import to_json
from referencing import Registry

from grpo_core.common.redaction import redact, without_secrets
from grpo_core.common.retries import RetryPolicy, is_outage
from grpo_core.common.slots import Slots
from grpo_core.common.user_code import describe
from grpo_core.envs.definition import LoadedTool, Tool
from grpo_core.envs.interface import ServiceError, StepResult, ToolCall, ToolError
from grpo_core.envs.thread import ToolThread

logger = logging.getLogger("grpo")

RETRIES = RetryPolicy((1.0, 4.0, 15.0), jitter=1.0)


class EpisodeError(Exception):
    """The episode cannot go on, and the policy is not to blame."""


class RateLimiter:
    """Keeps the calls of one tool, from all episodes, within its service's rate limit."""

    def __init__(self, calls_per_second: float | None) -> None:
        self._gap_seconds = 1 / calls_per_second if calls_per_second else 0.0
        self.turns, self._next = Slots(1), 0.0

    async def wait(self) -> None:
        """Callers go in the order that they came, and one that is cancelled uses up no call."""
        if self._gap_seconds:
            async with self.turns.take():
                await asyncio.sleep(self._next - time.monotonic())
                self._next = time.monotonic() + self._gap_seconds


class Instance:
    def __init__(self, tool: Tool, loaded: LoadedTool, seconds: float, limiter: RateLimiter) -> None:
        self.tool, self._loaded, self._seconds, self._limiter = tool, loaded, seconds, limiter
        self.is_broken = False
        """A call was cut short, so the object's state is unknown."""
        self._object: Any = None
        # Built-in tools never block, and run on the caller's loop.
        self._thread = ToolThread(seconds) if tool.code else None

    async def open(self) -> None:
        build = self._loaded.build if self._thread else partial(asyncio.to_thread, self._loaded.build)
        self._object = await self._must("did not start", build)

    async def reset(self, arguments: Mapping[str, Any]) -> Any:
        if not (signature := self._loaded.reset):
            return None
        return await self._must(
            "failed in reset", lambda: self._object.reset(**signature.read(deepcopy(arguments)))
        )

    def observation(self, shown: Any) -> str:
        """The text of what `reset` returned. Gymnasium's form is a pair, whose second half is not shown."""
        first = shown[0] if isinstance(shown, tuple) and shown else shown
        is_result = isinstance(first, Mapping) and "result" in first
        return self._result(first if is_result or isinstance(first, StepResult) else StepResult(first)).result

    async def respond(self, text: str) -> StepResult:
        """Any text is a valid turn, so an exception here is the environment's fault."""
        return self._result(await self._must("failed in respond", partial(self._object.respond, text)))

    async def call(self, call: ToolCall) -> StepResult:
        """Raises ToolError or TimeoutError, whose message is for the model, or else EpisodeError."""
        try:
            value = await self._with_retries(self._bind(call))
        except (ToolError, TimeoutError) as error:
            # The model is shown the message, and what it is shown is stored as tokens.
            raise (ToolError if isinstance(error, ToolError) else TimeoutError)(redact(str(error))) from error
        except EpisodeError:
            raise
        except Exception as error:
            if not self._thread:  # A built-in tool raises ToolError for all that a model can get wrong.
                raise EpisodeError(f"{self.tool.name} failed: {describe(error)}") from error
            if type(error) not in self._loaded.errors_seen:
                self._loaded.errors_seen.add(type(error))
                logger.warning("%s raised %s. The model is shown the error.", call.name, describe(error))
            raise ToolError(redact(f"{type(error).__name__}: {error}")) from error
        return self._result(value)

    async def close(self) -> None:
        if close := getattr(self._object, "close", None):
            if self.is_broken and self._thread:
                self._thread.submit(close)  # for when the call that hangs returns
            else:
                with suppress(Exception):  # Nothing is lost by now, and the other tools must be closed too.
                    await self._run(close)
        if self._thread:
            self._thread.stop()

    def _bind(self, call: ToolCall) -> Callable[[], Any]:
        try:
            if self._loaded.kind == "step":
                parameters = self.tool.functions[call.name]
                # With a registry of our own, a `$ref` to a URL is not fetched.
                validator = jsonschema.validators.validator_for(parameters)(parameters, registry=Registry())
                if error := jsonschema.exceptions.best_match(validator.iter_errors(call.args)):
                    raise ValueError(": ".join([*map(str, error.path), error.message[:300]]))
                return partial(self._object.step, deepcopy(call))  # The call is stored as it was made.
            function = self._object if self._loaded.kind == "function" else getattr(self._object, call.name)
            return partial(function, **self._loaded.functions[call.name].read(deepcopy(call.args)))
        except ValueError as error:
            raise ToolError(f"Wrong arguments for {call.name}: {error}") from None

    async def _must(self, failure: str, job: Callable[[], Any]) -> Any:
        try:
            return await self._with_retries(job)
        except EpisodeError:
            raise
        except Exception as error:
            self.is_broken = True
            raise EpisodeError(f"{self.tool.name} {failure}: {describe(error)}") from error

    async def _with_retries(self, job: Callable[[], Any]) -> Any:
        async def pause(seconds: float) -> None:
            await asyncio.sleep(seconds)
            await self._limiter.wait()

        try:
            return await RETRIES.call_async(partial(self._run, job), _is_down, sleep=pause)
        except Exception as error:
            if not _is_down(error):
                raise
            attempts = len(RETRIES.pauses_seconds) + 1
            raise EpisodeError(f"{self.tool.name} failed {attempts} times: {error}") from error

    async def _run(self, job: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as limit:
                result = asyncio.wrap_future(self._thread.submit(job)) if self._thread else job()
                return await result if inspect.isawaitable(result) else result
        except (TimeoutError, asyncio.CancelledError) as error:
            if isinstance(error, TimeoutError) and not limit.expired():
                raise  # the tool's own
            self.is_broken = True
            if self._thread:
                self._thread.interrupt()
            if isinstance(error, asyncio.CancelledError):
                raise
            # A service that is silent is down. Other code may be slow because of what the model asked.
            kind = ServiceError if self._loaded.is_shared else TimeoutError
            raise kind(f"No result within {self._seconds:g} seconds.") from None

    def _result(self, value: Any) -> StepResult:
        try:
            is_environment = self._loaded.kind in ("step", "text")
            if isinstance(value, Mapping) and (is_environment or {"result", "reward"} <= value.keys()):
                value = StepResult(**value)
            if isinstance(value, tuple) and is_environment:
                raise ValueError("it is a tuple. Return StepResult(text, reward, done)")
            step = value if isinstance(value, StepResult) else StepResult(value)
            if not math.isfinite(step.reward):
                raise ValueError(f"its reward is {step.reward}")
            text = "" if step.result is None else step.result
            return replace(
                step,
                result=without_secrets(
                    text if isinstance(text, str) else json.dumps(_plain(text), ensure_ascii=False)
                ),
                reward=float(step.reward),
                done=bool(step.done),
                metadata=_plain(dict(step.metadata or {})),
            )
        except Exception as error:  # The value is the user's, and may be anything.
            raise EpisodeError(f"{self.tool.name} gave a result that cannot be used: {error}") from error


def _is_down(error: BaseException) -> bool:
    return isinstance(error, ServiceError) or is_outage(error)


def _plain(value: Any) -> Any:
    """As JSON can hold it. NumPy's numbers and arrays have `tolist`."""

    def fallback(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.loads(to_json(value, inf_nan_mode="null", fallback=fallback))
