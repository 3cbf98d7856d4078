"""Waiting for actors. Every wait has a limit, and its error says what it waited for."""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from ray import ObjectRef
from ray.exceptions import RayError, RayTaskError

from grpo_core.errors import GrpoError, RunError


def wait_for(
    what: str, refs: Sequence[ObjectRef], seconds: float, alarms: Sequence[futures.Future] = ()
) -> list[Any]:
    """Ends at the first failure, since the ranks beside a failed one may never return.

    `alarms` only ever fail. They stand for actors that the awaited ones depend on.
    """
    # Not `ray.get`, which turns the exception that Prefect raises on SIGTERM into a SystemError.
    results = [ref.future() for ref in refs]
    pending, deadline = set(results), time.monotonic() + seconds
    while pending:
        done, _ = futures.wait([*alarms, *pending], deadline - time.monotonic(), futures.FIRST_COMPLETED)
        if not done:
            raise RunError(f"Gave up waiting for {what} after {seconds:g} s. --task_timeout sets this limit.")
        for future in (*alarms, *pending):
            if future in done and (error := future.exception()):
                raise _explained(error, what) from error
        pending -= done
    return [future.result() for future in results]


def _explained(error: BaseException, what: str) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, GrpoError | OSError):  # the first speaks for itself, and tasks retry the second
        return error
    if isinstance(error, RayError):
        return RunError(f"A process died during {what}. {' '.join(str(error).split())}")
    return RunError(f"Failed during {what}: {type(error).__name__}: {error}")
