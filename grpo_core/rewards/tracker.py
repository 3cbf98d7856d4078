"""Python's resource tracker, which every spawned worker needs, started so that it cannot be left behind.

It ends with its parent, but only if it is awake. A driver's is in no session that a janitor owns.
"""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing import resource_tracker, util
from typing import Any
from unittest import mock

# 1 is PR_SET_PDEATHSIG.
_WAKE_WHEN_ORPHANED = f"import ctypes;ctypes.CDLL(None).prctl(1,{signal.SIGCONT:d},0,0,0);"

_starting = threading.Lock()
_usual_spawn = util.spawnv_passfds


def start_resource_tracker() -> None:
    """Does nothing if one is running."""
    with _starting, mock.patch.object(util, "spawnv_passfds", _spawn):
        resource_tracker.ensure_running()


def _spawn(path: Any, args: Any, fds: Any) -> int:
    """Another thread may be starting a process of its own meanwhile."""
    *command, code = args
    if sys.platform != "linux" or "multiprocessing.resource_tracker" not in str(code):
        return _usual_spawn(path, args, fds)
    pid = _usual_spawn(path, [*command, f"{_WAKE_WHEN_ORPHANED}{code}"], fds)
    atexit.register(_wake, pid)  # newer Pythons wait for it as they exit
    return pid


def _wake(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGCONT)
