"""Waiting for actors. Every wait has a limit, and its error says what it waited for."""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from ray import ObjectRef
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from grpo_core.common.errors import GrpoError, ProcessLost, RunError

# Ray, torch and vLLM tell these apart only in words.
_NODE_SIGNS = ("node has died", "node was terminated")
_MEMORY_SIGNS = ("out of memory", "low on memory", "free memory", "outofmemory")


class ActorDied(ProcessLost):
    """The very actor that was called, rather than one that it depends on."""


class NodeLost(ActorDied):
    """That actor, with the node that it was on."""


class WaitTimeout(RunError):
    """The time limit passed."""


class DeviceError(RunError):
    """What torch raises when a collective or a device fails. A new process may do better."""


class OutOfMemory(DeviceError):
    """The GPU's, or the host's."""


def wait_for(
    what: str, refs: Sequence[ObjectRef], seconds: float, alarms: Sequence[futures.Future] = ()
) -> list[Any]:
    """Ends at the first failure, since the ranks beside a failed one may never return.

    `alarms` only ever fail, and their error is raised as it is.
    """
    # Not `ray.get`, which turns the exception that Prefect raises on SIGTERM into a SystemError.
    results = [ref.future() for ref in refs]
    pending, deadline = set(results), time.monotonic() + seconds
    while pending:
        done, _ = futures.wait([*alarms, *pending], deadline - time.monotonic(), futures.FIRST_COMPLETED)
        if not done:
            raise WaitTimeout(
                f"Gave up waiting for {what} after {seconds:g} s. --task_timeout sets this limit."
            )
        raise_any(alarms)
        for future in done:
            if error := future.exception():
                raise explained(error, what) from error
        pending -= done
    return [future.result() for future in results]


def raise_any(alarms: Sequence[futures.Future]) -> None:
    for alarm in alarms:
        if alarm.done():
            alarm.result()


def explained(error: BaseException, what: str) -> GrpoError:
    is_direct = not isinstance(error, RayTaskError)
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, GrpoError):
        return error
    if isinstance(error, RayError):
        return _death(str(error), what, is_direct and isinstance(error, RayActorError | OutOfMemoryError))
    message = f"Failed during {what}: {type(error).__name__}: {error}"
    if not isinstance(error, RuntimeError):
        return RunError(message)
    if is_about_memory(message):
        return OutOfMemory(message.partition(" If reserved")[0])  # torch's advice, which we have taken
    return DeviceError(message)


def is_about_memory(reason: str) -> bool:
    return any(sign in reason.lower() for sign in _MEMORY_SIGNS)


def _death(report: str, what: str, is_direct: bool) -> ProcessLost:
    """Ray's report lists every possible cause, and so would mislead. The log has it in full."""
    kind, how = ActorDied, ""
    if "running low on memory" in report:
        how = ", because its node was low on memory"
    elif any(sign in report for sign in _NODE_SIGNS):
        kind, how = NodeLost, ", with its node"
    return (kind if is_direct else ProcessLost)(f"A process died during {what}{how}.")
