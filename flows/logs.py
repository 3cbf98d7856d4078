"""Showing a run's messages on its page in Prefect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler


@contextmanager
def logs_to_prefect() -> Iterator[None]:
    """The core cannot import Prefect, so it writes to the plain `grpo` logger."""
    logger, handler = logging.getLogger("grpo"), APILogHandler()
    handler.addFilter(lambda record: FlowRunContext.get() is not None)  # a tracker's thread has no run
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
