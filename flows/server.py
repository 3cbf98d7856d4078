"""A private Prefect server for one command, on loopback. Run as a module, this is that server."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from grpo_core.errors import RunError
from grpo_core.run.janitor import Janitor

logger = logging.getLogger("grpo")

START_SECONDS = 300
MAX_FIRST_STARTS = 3

SERVER_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_UI_API_URL": "/api",
    # The graph of a long run would freeze its page.
    "PREFECT_SERVER_FLOW_RUN_GRAPH_MAX_NODES": "1000",
    # Recording tasks one by one takes three times the CPU, and falls behind a fast run.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """The user's server if one is configured, else our own. Yields a function that waits until it is up."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if PREFECT_API_URL.value():
        yield _check_configured_server
        return
    with ExitStack() as stack:
        server = stack.enter_context(closing(_Server()))
        os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", urllib.request.getproxies().get("no")]))
        stack.enter_context(temporary_settings({PREFECT_API_URL: f"{server.url}/api"}))
        # Left to the exit of the process, these would find the server gone and keep retrying.
        stack.callback(EventsWorker.drain_all, timeout=2)
        stack.callback(APILogWorker.drain_all, timeout=2)
        yield server.wait_until_up


def _check_configured_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(
                f"The Prefect server at {client.api_url} (PREFECT_API_URL) does not answer: {error}"
            )


class _Server:
    """It gets its own database and a socket that is already bound, so runs side by side share nothing.

    If it dies or freezes it is started again on that socket, where requests queue in the meantime.
    """

    def __init__(self) -> None:
        self._janitor = Janitor("grpo-prefect-")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock, self._closed, self._starts = threading.Lock(), False, 0
        threading.Thread(target=self._keep_running, name="prefect server", daemon=True).start()

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._starts <= MAX_FIRST_STARTS and time.monotonic() < deadline:
            try:
                urllib.request.urlopen(f"{self.url}/api/health", timeout=2).close()
            except OSError:
                time.sleep(0.2)
            else:
                logger.info("Watch the run at %s", self.url)
                return
        raise RunError("The private Prefect server did not start.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._janitor.close()
        self._listener.close()

    def _keep_running(self) -> None:
        home, socket_fd = self._janitor.folder, self._listener.fileno()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        while True:
            with self._lock:
                if self._closed:
                    return
                self._starts += 1
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(socket_fd)],
                    env=environment | SERVER_SETTINGS | {"PREFECT_HOME": home},
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[socket_fd],
                    start_new_session=True,  # Ctrl-C is for the driver, which has a last state to report
                )
                self._janitor.adopt(process.pid)
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            process.kill()
            process.wait()
            time.sleep(1)


def _serve(listener_fd: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=listener_fd)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
