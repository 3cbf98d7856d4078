"""What a person sees of a run: our messages and a progress bar. All other output goes to a log file."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from grpo_flows.cli.output_filter import redacting_into

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey, in text from data, models or services."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class TerminalDisplay(logging.Handler):
    """Records with a `progress` attribute move the bar; where there is no terminal, they are lines too."""

    def __init__(self, screen: TextIO) -> None:
        super().__init__()
        self._console = Console(file=screen, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._shown: set[str] = set()
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=1,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if (progress := getattr(record, "progress", None)) and self._console.is_terminal:
            done, total, status = progress
            if not self._bar.task_ids:
                self._bar.add_task(status, total=total, completed=done)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done, description=status, refresh=True)
        elif message not in self._shown:  # a warning may come from each engine, or at each step
            if not progress:
                self._shown.add(message)
            self._console.print(message, style="yellow" if record.levelno >= logging.WARNING else None)

    def close(self) -> None:
        if self._bar.task_ids:
            self._bar.stop()
        super().close()


@contextmanager
def quiet_terminal(log_path: Path) -> Iterator[None]:
    with redirected(log_path) as screens, displayed(screens[2]):
        yield


@contextmanager
def displayed(screen: TextIO) -> Iterator[None]:
    logger, display = logging.getLogger("grpo"), TerminalDisplay(screen)
    logger.addHandler(display)
    try:
        yield
    finally:
        logger.removeHandler(display)
        display.close()


@contextmanager
def redirected(log_path: Path) -> Iterator[dict[int, TextIO]]:
    """By file descriptor, which also catches compiled libraries and child processes. Yields the originals."""
    with (
        open(os.dup(1), "w", errors="replace", buffering=1) as stdout,
        open(os.dup(2), "w", errors="replace", buffering=1) as stderr,
        log_path.open("ab") as log,
        redacting_into(log.fileno()) as to_log,
    ):
        _point({1: to_log, 2: to_log})
        try:
            yield {1: stdout, 2: stderr}
        finally:
            _point({1: stdout.fileno(), 2: stderr.fileno()})


@contextmanager
def redacted_stderr() -> Iterator[None]:
    """For a command that has no log, so that what the user's code prints goes to the terminal."""
    with open(os.dup(2), "wb") as screen, redacting_into(screen.fileno()) as to_screen:
        _point({2: to_screen})
        try:
            yield
        finally:
            _point({2: screen.fileno()})


def _point(targets: dict[int, int]) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # the log's disk may be full
            stream.flush()
    for fd, target in targets.items():
        os.dup2(target, fd)
