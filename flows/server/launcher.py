"""Starting a Prefect server, and the private one that a command has on loopback."""

import logging
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from grpo_core.common.errors import RunError
from grpo_core.common.janitor import Janitor
from grpo_flows.server.keeper import Keeper

logger = logging.getLogger("grpo")

START_SECONDS = 300
MAX_FIRST_STARTS = 3

PASSWORD = "PREFECT_SERVER_API_AUTH_STRING"

_SETTINGS = {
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


def server_settings(url: str, password: str) -> dict[str, str]:
    return _SETTINGS | {PASSWORD: password, "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url}


def start_server(
    listener: socket.socket, environment: Mapping[str, str], janitor: Janitor, output_fd: int | None = None
) -> subprocess.Popen[bytes]:
    """Requests queue on the socket until it is up, and again whenever it has to be replaced."""
    process = subprocess.Popen(
        [sys.executable, "-m", "grpo_flows.server.app", str(listener.fileno())],
        env=environment,
        cwd=janitor.folder,
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=[listener.fileno()],
        start_new_session=True,  # Ctrl-C is for its parent, which has a last state to report
    )
    janitor.adopt(process.pid)
    return process


def wait_until_up(url: str, has_failed: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not has_failed() and time.monotonic() < deadline:
        try:
            return urllib.request.urlopen(f"{url}/api/health", timeout=2).close()
        except OSError:
            time.sleep(0.2)
    raise RunError("Prefect's server did not start.")


def bypass_proxy(host: str) -> None:
    os.environ["no_proxy"] = ",".join(filter(None, [host, urllib.request.getproxies().get("no")]))


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """The user's server if one is configured, else our own. Yields a function that waits until it is up."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    if PREFECT_API_URL.value():
        yield _check_configured_server
        return
    with ExitStack() as stack:
        server = stack.enter_context(closing(_PrivateServer()))
        bypass_proxy("127.0.0.1")
        stack.enter_context(
            temporary_settings(
                {PREFECT_API_URL: f"{server.url}/api", PREFECT_API_AUTH_STRING: server.password}
            )
        )
        # Left to the exit of the process, these would find the server gone and keep retrying.
        stack.callback(EventsWorker.drain_all, timeout=2)
        stack.callback(APILogWorker.drain_all, timeout=2)
        yield server.wait_until_up


def _check_configured_server() -> None:
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        server = f"The Prefect server at {client.api_url} (PREFECT_API_URL)"
        if error := client.api_healthcheck():
            raise RunError(f"{server} does not answer: {error}")
        try:
            client.read_flows(limit=1)
        except PrefectHTTPStatusError as refusal:
            raise RunError(
                f"{server} answers {refusal.response.status_code}. Set PREFECT_API_AUTH_STRING to its "
                "password, or PREFECT_API_KEY for Prefect Cloud. `grpo serve` keeps its own in "
                "PREFECT_HOME/grpo-password."
            ) from refusal


class _PrivateServer:
    """It gets its own database and port, so runs side by side share nothing but the user's password."""

    def __init__(self) -> None:
        from grpo_flows.server.password import new_password, stored_password

        self._janitor = Janitor("grpo-prefect-")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        try:
            self.password, path = stored_password(f"{self.url}/api")
            self._greeting = f"Watch the run at {self.url} (the password is in {path})."
        except OSError as error:  # a read-only home is no reason not to train
            self.password = new_password()
            self._greeting = f"Prefect's UI is closed, since its password cannot be saved: {error}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment |= server_settings(self.url, self.password)
        environment |= {
            "PREFECT_HOME": self._janitor.folder,
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        }
        self._keeper = Keeper(
            "prefect server", lambda: start_server(self._listener, environment, self._janitor)
        )

    def wait_until_up(self) -> None:
        wait_until_up(self.url, lambda: self._keeper.starts > MAX_FIRST_STARTS)
        logger.info(self._greeting)

    def close(self) -> None:
        self._keeper.release()
        self._janitor.close()
        self._listener.close()
