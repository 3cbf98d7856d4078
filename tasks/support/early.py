"""Checking a run before its flow is called, so that a mistake does not wait for Prefect's server."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from grpo_core.config import RunConfig
from grpo_core.run.preflight import check_start
from grpo_core.run.setup import RunSetup
from grpo_core.store.record import Origin

if TYPE_CHECKING:
    from grpo_core.cluster.head_start import HeadStart

logger = logging.getLogger("grpo")

HEAD_START_CORES = 4  # on fewer, the actors would only take their time from the checks


@dataclass(frozen=True)
class EarlyCheck:
    config: RunConfig
    origin: Origin | None
    setup: RunSetup
    messages: list[logging.LogRecord]
    head_start: "HeadStart | None"


_early = ContextVar[EarlyCheck | None]("what was checked before the flow", default=None)


@contextmanager
def checked_early(config: RunConfig, origin: Origin | None = None) -> Iterator[RunSetup]:
    """Raises InputError. A flow that is called in the block goes on from what was found and started."""
    head_start, messages = None, BufferingHandler(sys.maxsize)

    def start_actors(origin: Origin | None) -> None:
        nonlocal head_start
        if len(os.sched_getaffinity(0)) >= HEAD_START_CORES:
            from grpo_core.cluster.head_start import HeadStart  # The first checks do not wait for Ray.

            head_start = stack.enter_context(closing(HeadStart()))
            head_start.begin(config, config.objective.needs_engines and not (origin and origin.replay))

    with ExitStack() as stack:
        logger.addHandler(messages)
        try:
            setup = check_start(config, origin, before_loading=start_actors)
        finally:
            logger.removeHandler(messages)
        stack.callback(
            _early.reset, _early.set(EarlyCheck(config, origin, setup, messages.buffer, head_start))
        )
        yield setup


def early_head_start(setup: RunSetup) -> "HeadStart | None":
    early = _early.get()
    return early.head_start if early and early.setup.folder.url == setup.folder.url else None


def early_check(config: RunConfig, origin: Origin | None) -> EarlyCheck | None:
    """A deployment's run has had none."""
    early = _early.get()
    return early if early and (early.config, early.origin) == (config, origin) else None
