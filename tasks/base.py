"""What all tasks share."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

P = ParamSpec("P")
R = TypeVar("R")

STORAGE_RETRY_SECONDS = [1.0, 10.0, 60.0]


def run_task(name: str, label: str, retry_storage: bool = False) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Nothing is cached: a cached result would skip the actor, and the run folder is the only record.

    The time limit is `task_timeout`, applied to each wait for an actor.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        return task(
            name=name,
            task_run_name=f"{name} {label}".strip(),
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(STORAGE_RETRY_SECONDS) if retry_storage else 0,
            retry_delay_seconds=STORAGE_RETRY_SECONDS,
            retry_condition_fn=_storage_failed,
        )(function)

    return decorate


def _storage_failed(task: Any, task_run: Any, state: Any) -> bool:
    """Any other error would only happen again."""
    return isinstance(state.data, OSError)
