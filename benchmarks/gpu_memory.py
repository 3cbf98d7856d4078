"""Leaving only a part of the GPU free, and watching how much of it a run takes."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from grpo_core.cluster.probing import describe_gpu
from grpo_core.planning.hardware import GIB

_HOLDER = """
import sys, torch
free, _ = torch.cuda.mem_get_info()
held = torch.empty(free - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def leaving_free(gib: float | None) -> Iterator[None]:
    """Another process holds the rest of the card."""
    if gib is None:
        yield
        return
    command = [sys.executable, "-c", _HOLDER, str(int(gib * GIB))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            raise SystemExit(f"The GPU does not have {gib} GiB free.")
        yield


class Peak:
    """Of the memory that was free at the start, as the driver reports it fifty times a second."""

    def __init__(self) -> None:
        self.gpu, self.gib, self._done = describe_gpu("0"), 0.0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(0.02):
            self.gib = max(self.gib, (self.gpu.memory_bytes - describe_gpu("0").memory_bytes) / GIB)
