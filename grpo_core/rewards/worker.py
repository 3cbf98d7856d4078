"""What runs inside the pool's processes. Errors go back as text, as not every exception can be pickled."""

import asyncio
import contextlib
import functools
import inspect
import math
import signal
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from grpo_core.common.redaction import redact
from grpo_core.common.user_code import describe
from grpo_core.rewards.functions import RewardFunction
from grpo_core.rewards.sample import TextSample, Verdict
from grpo_core.rewards.trl_signature import TrlCall
from grpo_core.rewards.verifiers.catalogue import VERIFIERS, verify

_GROUP_HINT = ". To score a whole group, name the argument `samples` and return one result for each"

_TOTALS = ("reward", "score")
_MAX_NOTE_CHARS = 2000

_functions: dict[str, RewardFunction] = {}
"""A call gives only a name, since a pickled function may hold many megabytes."""
_loaded: dict[str, Callable] = {}


def warm_up(verifiers: Collection[str], functions: Sequence[RewardFunction]) -> None:
    """An error here would only kill the worker. Left alone, it recurs in a call, which reports it."""
    for name in verifiers:
        if load_libraries := VERIFIERS[name].warm_up:
            with contextlib.suppress(Exception):
                load_libraries()
    for function in functions:
        _functions[function.name] = function
        with contextlib.suppress(Exception):
            _load(function)


def run_verifiers(seconds: float, jobs: list[tuple]) -> list[Verdict]:
    """Each job is the arguments of `verify`. After `seconds` of CPU time, SIGPROF ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return list(map(_verified, jobs))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _verified(job: tuple) -> Verdict:
    try:
        return Verdict(verify(*job))
    except RecursionError:  # An answer nested too deeply to check.
        return Verdict(0.0)
    except Exception as error:
        return Verdict(error=describe(error))


def overrun(seconds: float) -> Verdict:
    return Verdict(timed_out=True, error=f"ran past --reward_function_timeout ({seconds:g} s)")


def run_function(name: str, samples: list[TextSample], seconds: float) -> list[Verdict]:
    """One verdict per sample. The calls of an async function overlap, each with a limit of `seconds`."""
    function = _functions[name]
    try:
        if function.trl_keywords is not None:
            results = [TrlCall(samples).make(_load(function))]
        else:
            results = [_load(function)(one) for one in ([samples] if function.per_group else samples)]
        if any(map(inspect.isawaitable, results)):
            results = _event_loop().run_until_complete(_await_all(results, seconds))
        if not function.per_group:
            return [read_verdict(result) for result in results]
        return _group_verdicts(results[0], len(samples))
    except (Exception, SystemExit) as error:
        return [_failure(error)] * len(samples)


async def _await_all(calls: list[Awaitable], seconds: float) -> list[Any]:
    """Each call's result, or the verdict on one that failed."""

    async def finish(call: Awaitable) -> Any:
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                return await call
        except Exception as error:
            return overrun(seconds) if limit.expired() else _failure(error)

    return await asyncio.gather(*map(finish, calls))


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the worker's life, so that a function can keep its HTTP client between calls."""
    return asyncio.new_event_loop()


def _load(function: RewardFunction) -> Callable:
    if function.name not in _loaded:
        _loaded[function.name] = function.code.load_for_good()
    return _loaded[function.name]


def _failure(error: BaseException) -> Verdict:
    # What Python says when one sample is looped over, indexed or measured as if it were a list.
    wanted_a_list = isinstance(error, TypeError) and f"'{TextSample.__name__}'" in str(error)
    return Verdict(error=describe(error) + (_GROUP_HINT if wanted_a_list else ""))


def _group_verdicts(results: Any, count: int) -> list[Verdict]:
    if results is None or isinstance(results, Verdict):
        return [read_verdict(results)] * count
    if isinstance(results, Mapping | str) or not isinstance(results, Iterable):
        raise TypeError(f"a function of a whole group must return a list, not {redact(repr(results)):.60}")
    verdicts = [read_verdict(result) for result in results]
    if len(verdicts) != count:
        raise ValueError(f"returned {len(verdicts)} rewards for {count} samples")
    return verdicts


def read_verdict(result: Any) -> Verdict:
    if isinstance(result, Verdict):
        return result
    named = {str(k): v for k, v in result.items()} if isinstance(result, Mapping) else {"reward": result}
    total = next((name for name in _TOTALS if name in named), None)
    given = {name: value for name, value in named.items() if value is not None}
    parts = {name: number for name, value in given.items() if (number := _as_number(value)) is not None}
    # Beside a total, a NaN is only a record. Among parts that are added up, it spoils the sum.
    counted = [total] * (total in given) if total else [*parts] or [*given]
    if not all(math.isfinite(parts.get(str(name), math.nan)) for name in counted):
        shown = redact(repr(result))
        return Verdict(error=f"returned {shown:.80}, not a finite number, None, or a dict with numbers")
    score = sum((parts[str(name)] for name in counted), 0.0)
    parts = {name: value for name, value in parts.items() if name != total and math.isfinite(value)}
    texts = {name: value for name, value in given.items() if name != total and name not in parts}
    notes = {name: redact(str(value))[:_MAX_NOTE_CHARS] for name, value in texts.items()}
    return Verdict(score, parts, applies=bool(counted) or not named, notes=notes)


def _as_number(value: Any) -> float | None:
    """NumPy's text and arrays have `__float__` too."""
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    return None
