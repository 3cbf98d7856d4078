"""Keeping a helper process running."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress


class Keeper:
    """Starts the process again whenever it fails or freezes, until it is released."""

    def __init__(
        self, name: str, start: Callable[[], subprocess.Popen[bytes]], may_finish: bool = False
    ) -> None:
        """With `may_finish`, one that exits with status 0 is not replaced."""
        self.starts = 0
        self._start, self._may_finish = start, may_finish
        self._lock, self._released = threading.Lock(), False
        self._thread = threading.Thread(target=self._keep_running, name=name, daemon=True)
        self._thread.start()

    def release(self, after_seconds: float = 0) -> None:
        """It has that long to finish. None is started afterwards."""
        self._thread.join(after_seconds)
        with self._lock:
            self._released = True

    def _keep_running(self) -> None:
        while True:
            with self._lock:
                if self._released:
                    return
                self.starts += 1
                try:
                    process = self._start()
                except OSError:  # the machine may be out of memory or of processes for a moment
                    process = None
            if process:
                with suppress(ChildProcessError):
                    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
                process.kill()
                if process.wait() == 0 and self._may_finish:
                    return
            time.sleep(1)
