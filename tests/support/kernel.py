"""A real Jupyter kernel, and what a notebook would show of each cell."""

import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
from jupyter_client import KernelManager


@dataclass
class Output:
    streams: dict = field(default_factory=lambda: defaultdict(str))
    displays: list = field(default_factory=list)
    """Each by MIME type. An update is one more."""
    traceback: list | None = None

    @property
    def text(self):
        return self.streams["stdout"] + self.streams["stderr"]

    def html(self, tag):
        return [one["text/html"] for one in self.displays if one.get("text/html", "").startswith(f"<{tag}")]


class Kernel:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def run(self, cell, interrupt_when=None, may_fail=False):
        """`interrupt_when(output)` is asked at each message, until it says to press the stop button."""
        output = Output()

        def receive(message):
            nonlocal interrupt_when
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                output.streams[content["name"]] += content["text"]
            elif kind in ("display_data", "update_display_data", "execute_result"):
                output.displays.append(content["data"])
            elif kind == "error":
                output.traceback = content["traceback"]
            if interrupt_when and interrupt_when(output):
                interrupt_when = self.manager.interrupt_kernel()

        self._client.execute_interactive(cell, output_hook=receive, stop_on_error=False, timeout=900)
        print(output.text, *output.traceback or ())  # for pytest to show if the test fails
        assert may_fail or not output.traceback
        return output

    def children(self):
        """The command line of each process that the kernel has running."""
        found = psutil.Process(self.manager.provisioner.pid).children(recursive=True)
        return [" ".join(child.cmdline()) for child in found if child.status() != psutil.STATUS_ZOMBIE]


@contextmanager
def kernel(folder):
    manager = KernelManager(kernel_name="python3", transport="ipc", ip=str(folder / "kernel"))
    # Under pytest, a kernel would not capture what is written to its descriptors, as it does for users.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    manager.start_kernel(cwd=str(folder), env=env | {"IPYTHONDIR": str(folder / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
