"""`grpo serve`: a Prefect server, a worker, and the deployments of prefect.yaml."""

import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.resources import as_file, files

import httpx
import psutil

from grpo_core.errors import InputError, RunError
from grpo_core.run.janitor import Janitor
from grpo_flows.options import Options
from grpo_flows.server import SERVER_SETTINGS, START_SECONDS

logger = logging.getLogger("grpo")

POOL = "grpo"
CREDENTIALS = "PREFECT_SERVER_API_AUTH_STRING"
STOP_SECONDS = 35  # a run gets Prefect's 30 to save a checkpoint
CHECK_SECONDS = 2
_PREFECT = [sys.executable, "-m", "grpo_flows.quiet_prefect", "--no-prompt"]

Process = subprocess.Popen[bytes]


def command(subject: str | None, flags: Sequence[str]) -> None:
    parser = Options("serve")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=4200)
    parser.add_argument("--limit", type=int, default=1)
    options = parser.parse_args([*filter(None, [subject]), *flags])
    if options.limit < 1:
        raise InputError("--limit must be 1 or more.")
    url, environment = _address(options.host, options.port), _environment()
    environment["PREFECT_API_URL"] = f"{url}/api"
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with closing(Janitor("grpo-serve-")) as janitor, suppress(KeyboardInterrupt):

        def start(*words: object) -> Process:
            line = [*_PREFECT, *map(str, words)]
            process = subprocess.Popen(line, env=environment, cwd=janitor.folder, start_new_session=True)
            janitor.adopt(process.pid)
            return process

        start_server = partial(start, "server", "start", "--host", options.host, "--port", options.port)
        start_worker = partial(
            start, "worker", "start", "--pool", POOL, "--limit", options.limit, "--install-policy", "never"
        )
        _wait_until_up(server := start_server(), url)
        _deploy(environment, janitor.folder)
        worker, runs = start_worker(), set[psutil.Process]()
        logger.info("Start a run at %s/deployments", url)
        try:
            while True:
                time.sleep(CHECK_SECONDS)
                runs = _runs(worker, runs)
                server = _kept_running("server", server, start_server)
                worker = _kept_running("worker", worker, start_worker)
        finally:  # while the server is still up to hear how they end
            _stop(_runs(worker, runs))


def _address(host: str, port: int) -> str:
    """Where this machine reaches the server. Whoever else reaches it can run code here."""
    try:
        bound = ipaddress.ip_address(socket.gethostbyname(host))
        user, _, password = os.environ.get(CREDENTIALS, "").partition(":")
        if not bound.is_loopback and not (user and password):
            raise InputError(f"--host {host} is open to other machines: set {CREDENTIALS} to USER:PASSWORD.")
        if not 0 < port < 2**16:
            raise InputError("--port must be from 1 to 65535.")
        socket.create_server((host, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on --host {host}, --port {port}: {error}") from error
    return f"http://{'127.0.0.1' if bound.is_unspecified else bound}:{port}"


def _environment() -> dict[str, str]:
    environment = SERVER_SETTINGS | {"DO_NOT_TRACK": "1", "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}
    environment |= {"PREFECT_WORKER_QUERY_SECONDS": "2"} | os.environ
    if credentials := environment.get(CREDENTIALS):
        environment["PREFECT_API_AUTH_STRING"] = credentials
    environment["no_proxy"] = ",".join(filter(None, ["127.0.0.1", environment.get("no_proxy")]))
    return environment


def _wait_until_up(server: Process, url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"{url}/api/health", trust_env=False).raise_for_status()
            return
        time.sleep(0.2)
    raise RunError("Prefect's server did not start.")


def _deploy(environment: dict[str, str], scratch: str) -> None:
    with as_file(files("grpo_recipes") / "deployments/prefect.yaml") as deployments:
        pool = ["work-pool", "create", POOL, "--type", "process", "--overwrite"]
        for words in (pool, ["deploy", "--all", "--prefect-file", str(deployments)]):
            done = subprocess.run(
                [*_PREFECT, *words], env=environment, cwd=scratch, capture_output=True, text=True, timeout=600
            )
            if done.returncode:
                raise RunError(f"`prefect {words[0]}` failed:\n{done.stdout}{done.stderr}")


def _kept_running(name: str, process: Process, start: Callable[[], Process]) -> Process:
    if process.poll() is None:
        return process
    logger.warning("Prefect's %s has stopped, and is being started again. Runs go on meanwhile.", name)
    return start()


def _runs(worker: Process, known: set[psutil.Process]) -> set[psutil.Process]:
    """Those of a worker that has died are nobody's children, so they are remembered."""
    with suppress(psutil.Error):
        known = known | set(psutil.Process(worker.pid).children())
    return {run for run in known if run.is_running()}


def _stop(runs: set[psutil.Process]) -> None:
    if runs:
        logger.info("Stopping the runs, which may take %d s to save a checkpoint.", STOP_SECONDS)
    for run in runs:
        with suppress(psutil.Error):
            run.terminate()
    psutil.wait_procs(runs, STOP_SECONDS)
