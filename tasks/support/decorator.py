"""What all tasks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import TerminationSignal

from grpo_core.common.errors import GrpoError, ProcessLost, RunError
from grpo_core.common.redaction import redact

P = ParamSpec("P")
R = TypeVar("R")

# Enough for a node of engines that die one by one. The same process lost twice stops the run sooner.
RETRIES = 32


class _Task(Task[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Interrupted before it has made a task run, Prefect fails to record that, with an error."""
        try:
            return super().__call__(*args, **kwargs)
        except ValueError as error:
            earlier = error.__context__
            while isinstance(earlier, ValueError):
                earlier = earlier.__context__
            if isinstance(earlier, KeyboardInterrupt | TerminationSignal):
                raise earlier from None
            raise


def run_task(name: str, label: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Nothing is cached: a cached result would skip the actor, and the run folder is the only record.

    The time limit is `task_timeout`, applied to each wait for an actor.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        return _Task(
            redacted_errors()(function),
            name=name,
            task_run_name=f"{name} {label}".strip(),
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=RETRIES,
            retry_condition_fn=_lost_a_process,
        )

    return decorate


@contextmanager
def redacted_errors() -> Iterator[None]:
    """Prefect copies an error's message into the failed state. Our own errors redact themselves."""
    try:
        yield
    except Exception as error:
        if isinstance(error, GrpoError) or redact(str(error)) == str(error):
            raise
        raise RunError(f"{type(error).__name__}: {error}") from error


def _lost_a_process(task: Any, task_run: Any, state: Any) -> bool:
    """The next try waits for its replacement. Any other error would only happen again."""
    return isinstance(state.data, ProcessLost)
