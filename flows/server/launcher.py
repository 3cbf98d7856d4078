"""Starting a Prefect server: the lasting one of `grpo serve`, or a private one for a single command."""

import logging
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectHTTPStatusError
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from grpo_core.common.errors import RunError
from grpo_core.common.janitor import Janitor
from grpo_core.common.threads import in_background
from grpo_flows.server.event_loop import START_SECONDS
from grpo_flows.server.password import new_password, stored_password
from grpo_flows.server.watchdog import Watchdog

logger = logging.getLogger("grpo")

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


def keep_running(name: str, words: list[str], janitor: Janitor, **options: Any) -> Watchdog:
    """`python -m WORDS` in the janitor's folder. `options` are Popen's."""

    def start() -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-m", *words],
            cwd=janitor.folder,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for its parent, which has a last state to report
            **options,
        )
        janitor.adopt(process.pid)
        return process

    return Watchdog(start, f"Prefect's {name} stopped, and is being started again. Runs go on meanwhile.")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()
    return f"http://{host.replace('0.0.0.0', '127.0.0.1')}:{port}"


def start_server(
    listener: socket.socket,
    password: str,
    environment: Mapping[str, str],
    janitor: Janitor,
    private_database: str | None,
    **options: Any,
) -> Watchdog:
    """Requests queue on the socket until it is up, and again whenever it has to be replaced."""
    url, fd = url_of(listener), listener.fileno()
    no_proxy = ",".join(filter(None, [urlsplit(url).hostname, urllib.request.getproxies().get("no")]))
    os.environ["no_proxy"] = no_proxy
    # Prefect would keep this file in ~/.prefect, whatever its home.
    memo = Path(
        environment.get("PREFECT_HOME") or get_current_settings().home, "memo_store.toml"
    ).expanduser()
    defaults = _SETTINGS | {"PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url, "PREFECT_MEMO_STORE_PATH": str(memo)}
    env = {**defaults, **environment, PASSWORD: password, "no_proxy": no_proxy}
    words = ["grpo_flows.server.app", str(fd), *([private_database] if private_database else [])]
    return keep_running("server", words, janitor, env=env, pass_fds=[fd], **options)


def wait_until_up(url: str, server: Watchdog) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.starts <= MAX_FIRST_STARTS and time.monotonic() < deadline:
        try:
            return urllib.request.urlopen(f"{url}/api/health", timeout=2).close()
        except OSError:
            time.sleep(0.2)
    raise RunError("Prefect's server did not start.")


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """The user's server if one is configured, else a private one. Yields a function that waits for it.

    A private server has its own database and port, so runs side by side share nothing but the password.
    """
    if PREFECT_API_URL.value():
        yield _check_configured_server
        return
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        janitor, url = stack.enter_context(closing(Janitor("grpo-prefect-"))), url_of(listener)
        try:
            password, path = stored_password(f"{url}/api")
            greeting = f"Watch the run at {url} (the password is in {path})."
        except OSError as error:  # a read-only home is no reason not to train
            password = new_password()
            greeting = f"Prefect's UI is closed, since its password cannot be saved: {error}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment |= {"PREFECT_HOME": janitor.folder, "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
        database = os.path.join(janitor.folder, "prefect.db")  # where Prefect looks for it
        server = start_server(listener, password, environment, janitor, database)
        stack.callback(server.close)
        stack.enter_context(
            temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_API_AUTH_STRING: password})
        )
        # On another thread, as under a notebook's event loop these would return without waiting.
        stack.callback(lambda: in_background("last records", _send_last_records).result())

        def wait() -> None:
            wait_until_up(url, server)
            logger.info(greeting)

        yield wait


def _send_last_records() -> None:
    """Left to the exit of the process, they would find the server gone and keep retrying."""
    APILogWorker.drain_all(timeout=2)
    EventsWorker.drain_all(timeout=2)


def _check_configured_server() -> None:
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
