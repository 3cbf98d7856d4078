"""Redacting what any process prints, on its way to a log or a terminal. Run as a script, this is the filter.

It is a process and not a thread, so that a crashing driver's last words still reach the log.
"""

import ctypes
import os
import runpy
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

DRAIN_SECONDS = 30.0
MAX_LINE_CHARS = 2**20
_END = "\0end of output\0\n"  # a process that lingers may hold the pipe open
_PR_SET_PDEATHSIG = 1


@contextmanager
def redacting_into(target_fd: int) -> Iterator[int]:
    """Yields the descriptor to print to."""
    # The script has only the standard library, so that it starts at once.
    from grpo_core.common import redaction
    from grpo_flows.server.watchdog import Watchdog

    reading, writing = os.pipe()

    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-S", __file__, redaction.__file__]
        return subprocess.Popen(command, stdin=reading, stdout=target_fd, stderr=target_fd, process_group=0)

    watchdog = Watchdog(start, may_finish=True)
    try:
        yield writing
    finally:
        _write(writing, _END)
        watchdog.close(DRAIN_SECONDS)
        os.close(reading)
        os.close(writing)


def _filter(redact: Callable[[str], str]) -> None:
    # A progress bar ends its lines with a carriage return.
    with open(0, encoding=sys.getfilesystemencoding(), errors="surrogateescape", newline="") as source:
        while line := source.readline(MAX_LINE_CHARS):
            with suppress(OSError):  # the log's disk may be full
                _write(1, redact(line.removesuffix(_END)))
            if line.endswith(_END):
                return


def _write(fd: int, text: str) -> None:
    """All of it, even if another process that shares the descriptor has made it non-blocking."""
    data, room = os.fsencode(text), select.poll()
    room.register(fd, select.POLLOUT)
    while data:
        room.poll()
        with suppress(BlockingIOError):
            data = data[os.write(fd, data) :]


if __name__ == "__main__":
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to a terminal from a group of its own
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # A scheduler signals every process of a job.
        signal.signal(stop, signal.SIG_IGN)
    # The driver's death wakes this process, if it has been frozen.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)
    _filter(runpy.run_path(sys.argv[1])["redact"])
