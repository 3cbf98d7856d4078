"""How reward workers are spawned. Every private name of `multiprocessing` that we use is in this module."""

import atexit
import os
import signal
import threading
from contextlib import suppress
from multiprocessing import resource_tracker, spawn, util
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from grpo_core.common.patching import patched

# 1 is PR_SET_PDEATHSIG.
_WAKE_WHEN_ORPHANED = f"import ctypes;ctypes.CDLL(None).prctl(1,{signal.SIGCONT:d},0,0,0);"

# While a patch is in place, another thread may start a process of its own, which gets the usual treatment.
_patching = threading.Lock()
_usual_preparation, _usual_spawn = spawn.get_preparation_data, util.spawnv_passfds


class WorkerProcess(SpawnProcess):
    """A spawned process would run its parent's script again, and that script may begin a training run."""

    def start(self) -> None:
        with _patching, patched(spawn, "get_preparation_data", self._preparation):
            super().start()

    def _preparation(self, name: str) -> dict[str, Any]:
        data = _usual_preparation(name)
        return {k: v for k, v in data.items() if name != self.name or not k.startswith("init_main")}


class _Context(SpawnContext):
    Process = WorkerProcess


def worker_context() -> Any:
    """Also starts Python's resource tracker, which ends with its parent only if it is awake to notice."""
    with _patching, patched(util, "spawnv_passfds", _spawn_resource_tracker):
        resource_tracker.ensure_running()
    return _Context()


def _spawn_resource_tracker(path: Any, args: Any, fds: Any) -> int:
    *command, code = args
    if "multiprocessing.resource_tracker" not in str(code):
        return _usual_spawn(path, args, fds)
    pid = _usual_spawn(path, [*command, f"{_WAKE_WHEN_ORPHANED}{code}"], fds)
    atexit.register(_wake, pid)  # newer Pythons wait for it as they exit
    return pid


def _wake(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGCONT)
