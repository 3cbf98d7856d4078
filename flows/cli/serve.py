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
from contextlib import ExitStack, closing, suppress
from functools import partial

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.janitor import Janitor
from grpo_flows.cli.options import Options
from grpo_flows.cli.output_filter import redacting_into
from grpo_flows.server.deployments import POOL, WORKER, deploy, settle_runs
from grpo_flows.server.launcher import PASSWORD, bypass_proxy, server_settings, start_server, wait_until_up
from grpo_flows.server.password import stored_password

logger = logging.getLogger("grpo")

STOP_SECONDS = 35  # a run gets Prefect's 30 to save a checkpoint
CHECK_SECONDS = 2
_WORKER_SETTINGS = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30", "PREFECT_WORKER_QUERY_SECONDS": "2"}

Process = subprocess.Popen[bytes]


def command(subject: str | None, flags: Sequence[str]) -> None:
    parser = Options("serve")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=4200)
    parser.add_argument("--limit", type=int, default=1)
    options = parser.parse_args([*filter(None, [subject]), *flags])
    if options.limit < 1:
        raise InputError("--limit must be 1 or more.")
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        listener = stack.enter_context(_listen(options.host, options.port))
        host = listener.getsockname()[0].replace("0.0.0.0", "127.0.0.1")
        url = f"http://{host}:{options.port}"
        password, where = _password(url)
        bypass_proxy(host)
        environment = server_settings(url, password) | _WORKER_SETTINGS | os.environ
        environment |= {
            "PREFECT_API_URL": f"{url}/api",
            "PREFECT_API_AUTH_STRING": password,
            PASSWORD: password,
        }
        for stop in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
                signal.signal(stop, signal.default_int_handler)

        output_fd = stack.enter_context(redacting_into(sys.stderr.fileno()))
        janitor = stack.enter_context(closing(Janitor("grpo-serve-")))
        new_server = partial(start_server, listener, environment, janitor, output_fd)
        server = new_server()
        wait_until_up(url, lambda: server.poll() is not None)
        client = stack.enter_context(SyncPrefectClient(f"{url}/api", auth_string=password))
        deploy(client)
        settle_runs(client)  # of a `grpo serve` that was killed

        def end_runs() -> None:
            if server.poll() is None:
                settle_runs(client)

        stack.callback(end_runs)
        workers = stack.enter_context(closing(Janitor("grpo-worker-")))
        new_worker = partial(_start_worker, options.limit, environment, workers, output_fd)
        worker, runs = new_worker(), set[psutil.Process]()
        logger.info("Start a run at %s/deployments (%s).", url, where)
        try:
            while True:
                time.sleep(CHECK_SECONDS)
                runs = _runs(worker, runs)
                server = _kept_running("server", server, new_server)
                worker = _kept_running("worker", worker, new_worker)
        finally:  # while the server is still up to hear how they end
            _stop(_runs(worker, runs))


def _listen(host: str, port: int) -> socket.socket:
    """Whoever can sign in can run code here, so opening it to other machines takes a choice of password."""
    try:
        user, _, password = os.environ.get(PASSWORD, "").partition(":")
        if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback and not (user and password):
            raise InputError(f"--host {host} is open to other machines: set {PASSWORD} to USER:PASSWORD.")
        if not 0 < port < 2**16:
            raise InputError("--port must be from 1 to 65535.")
        return socket.create_server((host, port))
    except OSError as error:
        raise InputError(f"Cannot listen on --host {host}, --port {port}: {error}") from error


def _password(url: str) -> tuple[str, str]:
    """And where its owner finds it. The database holds all that it guards, so that is made private too."""
    settings = get_current_settings()
    try:
        settings.home.mkdir(0o700, parents=True, exist_ok=True)
        (settings.home / "prefect.db").touch()
        for file in settings.home.glob("prefect.db*"):
            file.chmod(0o600)
        if (chosen := settings.server.api.auth_string) and chosen.get_secret_value():
            return chosen.get_secret_value(), f"the password is {PASSWORD}"
        password, path = stored_password(f"{url}/api")
    except OSError as error:
        raise RunError(f"Cannot keep the server's history and password in PREFECT_HOME: {error}") from error
    return password, f"the password is in {path}"


def _start_worker(limit: int, environment: dict[str, str], janitor: Janitor, output_fd: int) -> Process:
    words = ["--pool", POOL, "--name", WORKER, "--limit", str(limit), "--install-policy", "never"]
    process = subprocess.Popen(
        [sys.executable, "-m", "prefect", "--no-prompt", "worker", "start", *words],
        env=environment,
        cwd=janitor.folder,
        stdout=output_fd,
        stderr=output_fd,
        start_new_session=True,
    )
    janitor.adopt(process.pid)
    return process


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
