"""A private Prefect server for one command, on loopback. Run as a module, this is that server."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from grpo_core.errors import RunError

logger = logging.getLogger("grpo")

START_SECONDS = 300

_SERVER_ENVIRONMENT = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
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
        process, url = stack.enter_context(_server_process())
        os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", urllib.request.getproxies().get("no")]))
        stack.enter_context(temporary_settings({PREFECT_API_URL: f"{url}/api"}))
        # Left to the exit of the process, these would find the server gone and keep retrying.
        stack.callback(EventsWorker.drain_all, timeout=5)
        stack.callback(APILogWorker.drain_all, timeout=5)
        yield lambda: _wait_until_up(process, url)


def _check_configured_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(
                f"The Prefect server at {client.api_url} (PREFECT_API_URL) does not answer: {error}"
            )


@contextmanager
def _server_process() -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """It gets its own database and a socket that is already bound, so runs side by side share nothing."""
    with (
        tempfile.TemporaryDirectory(prefix="grpo-prefect-", ignore_cleanup_errors=True) as home,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            env=environment | _SERVER_ENVIRONMENT | {"PREFECT_HOME": home},
            cwd=home,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the driver, which still has a last state to report
        )
        try:
            yield process, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.wait()


def _wait_until_up(process: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{url}/api/health", timeout=2).close()
        except OSError:
            time.sleep(0.2)
        else:
            logger.info("Watch the run at %s", url)
            return
    raise RunError("The private Prefect server did not start.")


def _serve(listener_fd: int) -> None:
    def exit_with_driver() -> None:
        os.read(0, 1)  # returns when the driver's end of the pipe closes, however the driver died
        shutil.rmtree(os.environ["PREFECT_HOME"], ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_with_driver, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=listener_fd)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
