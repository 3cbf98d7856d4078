"""Keeping a helper process running."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

logger = logging.getLogger("grpo")


class Watchdog:
    """Starts a process, and starts it again whenever it fails or freezes, until it is closed."""

    def __init__(
        self, start: Callable[[], subprocess.Popen[bytes]], warning: str = "", may_finish: bool = False
    ) -> None:
        """`warning` is logged at each restart. With `may_finish`, an exit with status 0 is the end."""
        self.starts = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._start, self._warning, self._may_finish = start, warning, may_finish
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._keep_running, name="watchdog", daemon=True)
        self._thread.start()

    def close(self, after_seconds: float = 0) -> None:
        """The process has that long to finish. None is started afterwards."""
        self._thread.join(after_seconds)
        with self._lock:
            self._closed = True

    def _keep_running(self) -> None:
        while True:
            with self._lock, suppress(OSError):  # the machine may be out of memory or processes for a moment
                if self._closed:
                    return
                self.starts += 1
                if self.starts > 1 and self._warning:
                    logger.warning(self._warning)
                self.process = self._start()
            if self.process:
                with suppress(ChildProcessError):
                    os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
                self.process.kill()
                if self.process.wait() == 0 and self._may_finish:
                    return
                self.process = None
            time.sleep(1)
