"""A small process that clears up after a driver, however that dies. Run as a script, this is it.

It imports nothing but the standard library, so that it starts at once and holds a few megabytes.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress

PR_SET_PDEATHSIG = 1


class Janitor:
    """Owns a scratch folder and some sessions. A session holds all that its leader starts, orphans too."""

    def __init__(self, prefix: str, parent: str | None = None) -> None:
        self.folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
        self._sessions: list[int] = []
        self._lock, self._closed = threading.Lock(), False
        self._process = self._start()
        threading.Thread(target=self._keep_alive, name="janitor", daemon=True).start()

    def adopt(self, leader: int) -> None:
        """For a process that was started in a new session."""
        with self._lock:
            self._sessions.append(leader)
            _tell(self._process, [leader])

    def close(self) -> None:
        _sweep(self._sessions, self.folder)
        with self._lock:
            self._closed = True
            self._process.kill()
        self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        # In its own group, so that signals to ours miss it.
        command = [sys.executable, "-I", "-S", __file__, self.folder]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, process_group=0)
        _tell(process, self._sessions)
        return process

    def _keep_alive(self) -> None:
        while True:
            self._process.wait()
            with self._lock:
                if self._process.stdin:
                    self._process.stdin.close()
                if self._closed:
                    return
                self._process = self._start()
            time.sleep(0.1)


def _tell(process: subprocess.Popen[bytes], sessions: Collection[int]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):  # its successor is told of them all
        process.stdin.write("".join(f"{session}\n" for session in sessions).encode())


def _sweep(sessions: Collection[int], folder: str) -> None:
    deadline = time.monotonic() + 3
    while (alive := _members(sessions)) and time.monotonic() < deadline:
        for pid in alive:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def _members(sessions: Collection[int]) -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            state, _, _, session, *_ = file.read().rpartition(b")")[2].split() or [b"Z"] * 4
            if state != b"Z" and int(session) in sessions:
                found.append(int(name))
    return found


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # The driver's death wakes this process, if it has been frozen.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)
    # The pipe closes when the driver dies.
    _sweep({int(line) for line in sys.stdin}, sys.argv[1])
