"""Waiting for actors. Every wait has a limit, and its error says what it waited for."""

from collections.abc import Sequence
from concurrent import futures
from typing import Any

from ray import ObjectRef
from ray.exceptions import RayError, RayTaskError

from grpo_core.errors import GrpoError, RunError


def wait_for(what: str, refs: Sequence[ObjectRef], seconds: float) -> list[Any]:
    """Ends at the first failure, since the ranks beside a failed one may never return."""
    # Not `ray.get`, which turns the exception that Prefect raises on SIGTERM into a SystemError.
    pending = [ref.future() for ref in refs]
    done, not_done = futures.wait(pending, seconds, futures.FIRST_EXCEPTION)
    for future in done:
        if error := future.exception():
            raise _explained(error, what) from error
    if not_done:
        raise RunError(f"Gave up waiting for {what} after {seconds:g} s. --task_timeout sets this limit.")
    return [future.result() for future in pending]


def _explained(error: BaseException, what: str) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, GrpoError | OSError):  # the first speaks for itself, and tasks retry the second
        return error
    if isinstance(error, RayError):
        return RunError(f"A process died during {what}. {' '.join(str(error).split())}")
    return RunError(f"Failed during {what}: {type(error).__name__}: {error}")
