"""Running a flow in the caller's process, as the command does: with a server, a log and a quiet screen."""

import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

import numpy as np

from grpo_core.common.errors import RunStopped
from grpo_core.common.patching import patched
from grpo_core.config import RunConfig
from grpo_core.store.folder import RunFolder
from grpo_flows.api.notebook import NotebookDisplay, in_notebook
from grpo_flows.cli.launch import FLOWS
from grpo_flows.cli.terminal import TerminalDisplay
from grpo_flows.logs import logged
from grpo_flows.server.launcher import prefect_server
from grpo_tasks.support.early import checked_early
from grpo_tasks.support.stopping import after_each_step

logger = logging.getLogger("grpo")

Callback = Callable[[int, Mapping[str, float]], bool | None]


def run_flow(config: RunConfig, callbacks: Sequence[Callback], reword: Callable[[str], str]) -> None:
    """`reword` is applied to each message. A callback's exception is raised once the run has stopped."""
    folder = RunFolder.of(config)
    with _quiet(folder) as (stdout, stderr):
        display = NotebookDisplay(config, stdout, stderr) if in_notebook() else TerminalDisplay(stderr)
        steps = _Callbacks(callbacks, stdout, stderr)
        with _shown_by(display, reword), prefect_server() as wait_for_server, after_each_step(steps.call):
            logger.info("Checking the model and the data of %s", folder.url)
            with checked_early(config) as setup:
                if setup.is_finished and not config.tracking.push_to_hub:
                    logger.info("The run has already finished its %d steps.", setup.stored_steps)
                    return
                flow = pkgutil.resolve_name(FLOWS[config.objective.name])
                wait_for_server()
                try:
                    flow(config=config)
                except RunStopped as reason:
                    logger.info("Stopped. %s The same call resumes the run.", reason)
    if steps.error:
        raise steps.error


class _Callbacks:
    def __init__(self, callbacks: Sequence[Callback], stdout: TextIO, stderr: TextIO) -> None:
        self._callbacks, self._stdout, self._stderr = callbacks, stdout, stderr
        self.error: Exception | None = None

    def call(self, step: int, metrics: Mapping[str, float]) -> str | None:
        """The reason to stop, if there is one."""
        try:
            with redirect_stdout(self._stdout), redirect_stderr(self._stderr):
                results = [callback(step, dict(metrics)) for callback in self._callbacks]
            self._stdout.flush()
        except Exception as error:
            self.error = error
            return f"A callback raised {type(error).__name__}."
        # Not whatever is truthy: a lambda that writes or plots returns something without meaning to.
        return "A callback asked for it." if any(one is True or one is np.True_ for one in results) else None


@contextmanager
def _quiet(folder: RunFolder) -> Iterator[tuple[TextIO, TextIO]]:
    """Sends all output to the run's log, and yields the streams that the user still sees.

    A notebook's streams bypass descriptors 1 and 2, and so do the log handlers that were made with them.
    """
    stdout, stderr = sys.stdout, sys.stderr
    with (
        redirect_stdout(sys.__stdout__),
        redirect_stderr(sys.__stderr__),
        patched(logging.getLogger(), "handlers", [logging.StreamHandler()]),
        logged(folder) as screens,
    ):
        yield screens[1] if stdout is sys.stdout else stdout, screens[2] if stderr is sys.stderr else stderr


@contextmanager
def _shown_by(display: logging.Handler, reword: Callable[[str], str]) -> Iterator[None]:
    handler = _Reworded(display, reword)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with patched(logger, "propagate", False):
            yield
    finally:
        logger.removeHandler(handler)
        display.flush()
        display.close()


class _Reworded(logging.Handler):
    def __init__(self, display: logging.Handler, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._display, self._reword = display, reword

    def emit(self, record: logging.LogRecord) -> None:
        message = self._reword(record.getMessage())
        self._display.handle(logging.makeLogRecord(vars(record) | {"msg": message, "args": ()}))
