"""What runs inside the pool's processes. Errors go back as text, as not every exception can be pickled."""

import asyncio
import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from grpo_core.rewards.functions import RewardFunction, describe
from grpo_core.rewards.sample import TextSample, Verdict
from grpo_core.rewards.verifiers.catalogue import VERIFIERS, verify

_GROUP_HINT = ". To score a whole group, name the argument `samples` and return one result for each"

_loaded: dict[str, Callable] = {}


def warm_up(verifiers: Collection[str], functions: Sequence[RewardFunction]) -> None:
    """An error here would only kill the worker. Left alone, it recurs in a call, which reports it."""
    for name in verifiers:
        if load_libraries := VERIFIERS[name].warm_up:
            with contextlib.suppress(Exception):
                load_libraries()
    for function in functions:
        with contextlib.suppress(Exception):
            _load(function)


def run_verifier(name: str, response: str, truth: str, num_tokens: int, length_scale: int) -> list[Verdict]:
    try:
        return [Verdict(verify(name, response, truth, num_tokens, length_scale))]
    except Exception as error:
        return [Verdict(error=describe(error))]


def run_function(function: RewardFunction, samples: list[TextSample], seconds: float) -> list[Verdict]:
    """One verdict per sample. The calls of an async function overlap, each with a limit of `seconds`."""
    try:
        results = [_load(function)(argument) for argument in ([samples] if function.per_group else samples)]
        if any(map(inspect.isawaitable, results)):
            results = _event_loop().run_until_complete(_await_all(results, seconds))
        if not function.per_group:
            return [_verdict(result) for result in results]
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
            # A TimeoutError of the function's own, as from a service that is down, is a failure.
            return Verdict(timed_out=True) if limit.expired() else _failure(error)

    return await asyncio.gather(*map(finish, calls))


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the worker's life, so that a function can keep its HTTP client between calls."""
    return asyncio.new_event_loop()


def _load(function: RewardFunction) -> Callable:
    if function.reference not in _loaded:
        _loaded[function.reference] = function.load()
        sys.meta_path.append(function.sources)  # For imports inside the function's body.
    return _loaded[function.reference]


def _failure(error: BaseException) -> Verdict:
    # What Python says when one sample is looped over, indexed or measured as if it were a list.
    wanted_a_list = isinstance(error, TypeError) and f"'{TextSample.__name__}'" in str(error)
    return Verdict(error=describe(error) + (_GROUP_HINT if wanted_a_list else ""))


def _group_verdicts(results: Any, count: int) -> list[Verdict]:
    if isinstance(results, Verdict):
        return [results] * count
    if isinstance(results, Mapping | str) or not isinstance(results, Iterable):
        raise TypeError(f"a function of `samples` must return a list, not {results!r:.60}")
    verdicts = [_verdict(result) for result in results]
    if len(verdicts) != count:
        raise ValueError(f"returned {len(verdicts)} rewards for {count} samples")
    return verdicts


def _verdict(result: Any) -> Verdict:
    if isinstance(result, Verdict):
        return result
    named = result if isinstance(result, Mapping) else {"reward": result}
    if not all(hasattr(value, "__float__") and math.isfinite(value) for value in named.values()):
        return Verdict(error=f"returned {result!r:.80}, not a finite number or a dict of them")
    parts = {str(name): float(value) for name, value in named.items()}
    return Verdict(parts.pop("reward") if "reward" in parts else sum(parts.values(), 0.0), parts)
