"""`grpo serve`: a Prefect server, a worker, and the deployments of prefect.yaml."""

import ipaddress
import logging
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing, suppress

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.janitor import Janitor
from grpo_flows.cli.output_filter import redacting_into
from grpo_flows.server.deployments import POOL, WORKER, deploy, end_orphaned_runs
from grpo_flows.server.launcher import PASSWORD, keep_running, start_server, url_of, wait_until_up
from grpo_flows.server.password import stored_password
from grpo_flows.server.watchdog import Watchdog
from grpo_tasks.prepare import SERVE_FOLDER

logger = logging.getLogger("grpo")

STOP_SECONDS = 35  # a run gets Prefect's 30 to save a checkpoint
CHECK_SECONDS = 2
_START_WORKER = ("prefect", "--no-prompt", "worker", "start", "--install-policy", "never")
_WORKER_SETTINGS = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30", "PREFECT_WORKER_QUERY_SECONDS": "2"}


def serve(host: str, port: int, limit: int) -> None:
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        listener = stack.enter_context(_listen(host, port))
        url = url_of(listener)
        password, where = _password(url)
        for stop in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
                signal.signal(stop, signal.default_int_handler)
        output = dict.fromkeys(("stdout", "stderr"), stack.enter_context(redacting_into(sys.stderr.fileno())))
        connection = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": password}

        janitor = stack.enter_context(closing(Janitor("grpo-serve-")))
        server = start_server(
            listener, password, os.environ | connection, janitor, private_database=None, **output
        )
        stack.callback(server.close)
        wait_until_up(url, server)
        client = stack.enter_context(SyncPrefectClient(f"{url}/api", auth_string=password))
        deploy(client)
        end_orphaned_runs(client)  # of a `grpo serve` that was killed

        @stack.callback
        def end_runs() -> None:
            if server.process:
                end_orphaned_runs(client)

        janitor = stack.enter_context(closing(Janitor("grpo-worker-")))
        words = [*_START_WORKER, "--pool", POOL, "--name", WORKER, "--limit", str(limit)]
        environment = _WORKER_SETTINGS | os.environ | connection | {SERVE_FOLDER: os.getcwd()}
        worker = keep_running("worker", words, janitor, env=environment, **output)
        stack.callback(worker.close)
        logger.info("Start a run at %s/deployments (%s).", url, where)
        runs = set[psutil.Process]()
        try:
            while True:
                time.sleep(CHECK_SECONDS)
                runs = _runs(worker, runs)
        finally:  # while the server is still up to hear how they end
            _stop(_runs(worker, runs))


def _listen(host: str, port: int) -> socket.socket:
    """Whoever can sign in can run code here, so opening it to other machines takes a choice of password."""
    try:
        user, _, password = os.environ.get(PASSWORD, "").partition(":")
        if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback and not (user and password):
            raise InputError(f"--host {host} is open to other machines: set {PASSWORD} to USER:PASSWORD.")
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


def _runs(worker: Watchdog, known: set[psutil.Process]) -> set[psutil.Process]:
    """Those of a worker that has died are nobody's children, so they are remembered."""
    if process := worker.process:
        with suppress(psutil.Error):
            known = known | set(psutil.Process(process.pid).children())
    return {run for run in known if run.is_running()}


def _stop(runs: set[psutil.Process]) -> None:
    if runs:
        logger.info("Stopping the runs, which may take %d s to save a checkpoint.", STOP_SECONDS)
    for run in runs:
        with suppress(psutil.Error):
            run.terminate()
    psutil.wait_procs(runs, STOP_SECONDS)
