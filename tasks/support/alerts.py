"""Telling people that a run is in trouble or has finished, through one of Prefect's notification blocks."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from grpo_core.common.errors import InputError, RunStopped
from grpo_core.common.redaction import redact
from grpo_core.common.threads import in_background
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name, run_url
from grpo_core.tracking.warnings import RunWarning

logger = logging.getLogger("grpo")

SEND_SECONDS = 20.0
MAX_CHARACTERS = 1500


class Alerts:
    """With no `alert_block`, stalls and warnings are still logged."""

    def __init__(self, config: RunConfig) -> None:
        self._name, self._url = run_name(config), run_url(config)
        self._stall_seconds = 60 * config.tracking.stall_alert_minutes
        self._block = _load(config.tracking.alert_block) if config.tracking.alert_block else None
        self._warnings: list[futures.Future[None]] = []

    @contextmanager
    def of_the_outcome(self) -> Iterator[None]:
        """A run that was told to stop needs no alert."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RunStopped):
                self._send("has failed", str(error) or type(error).__name__)
            raise
        finally:
            futures.wait(self._warnings, SEND_SECONDS)
        self._send("has finished", f"The results are in {self._url}")

    def warn(self, warning: RunWarning) -> None:
        """Training does not wait for it to be sent."""
        line = f"{warning.title}. {warning.text}"
        logger.warning(line)
        self._warnings.append(in_background("warning", lambda: self._send("has a warning", line)))

    @contextmanager
    def of_stalls(self, steps_trained: Callable[[], int]) -> Iterator[None]:
        ending = threading.Event()

        def watch() -> None:
            steps, since, reported = steps_trained(), time.monotonic(), False
            while not ending.wait(min(self._stall_seconds / 4, 10)):
                if steps != steps_trained():
                    steps, since, reported = steps_trained(), time.monotonic(), False
                elif not reported and time.monotonic() > since + self._stall_seconds:
                    line = f"Step {steps} has not finished in {self._stall_seconds / 60:g} minutes."
                    logger.warning(line)
                    self._send("has stalled", line)
                    reported = True

        if self._stall_seconds:
            in_background("stalls", watch)
        try:
            yield
        finally:
            ending.set()

    def _send(self, what: str, body: str) -> None:
        if not (block := self._block):
            return

        def send() -> None:
            with block.raise_on_failure():
                sent = block.notify(redact(body)[:MAX_CHARACTERS], subject=f"{self._name} {what}")
                if inspect.iscoroutine(sent):  # So the base class declares it, though Prefect's own are not.
                    asyncio.run(sent)

        sending = in_background("alert", send)
        if futures.wait([sending], SEND_SECONDS).not_done or sending.exception():
            # The error itself may hold the webhook's address, which is a secret.
            logger.warning("The alert that the run %s could not be sent. Check the block's address.", what)


def _load(slug: str) -> NotificationBlock:
    try:
        block = Block.load(slug)
    except KeyError as error:
        raise InputError(
            f"--alert_block {slug}: Prefect cannot load it here. Install the package that defines its type."
        ) from error
    except ValueError as error:
        raise InputError(
            f"--alert_block {slug}: the Prefect server has no such block. `prefect block ls` lists them. "
            "Blocks need a server of your own, such as that of `grpo serve`."
        ) from error
    if not isinstance(block, NotificationBlock):
        raise InputError(f"--alert_block {slug} is not a notification block, such as a slack-webhook.")
    return block
