"""Joining a Ray cluster, or starting a private one that talks to nothing but loopback.

Every private name of Ray's that we use is in this module.
"""

import atexit
import os
import secrets
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.janitor import Janitor
from grpo_core.common.patching import patched
from grpo_core.common.threads import in_background

SHUTDOWN_SECONDS = 5

# The private cluster's processes, and through them every actor, inherit these.
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code in the cluster
    "RAY_worker_niceness": "0",  # by default any other program would starve the engines of CPU
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the default, on which `head_start.py` relies
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}


@contextmanager
def connect(address: str | None, gpus: Sequence[str] = ()) -> Iterator[bool]:
    """Yields whether the cluster is our own, and so will never gain resources. If so, it has only `gpus`."""
    if would_start_ray(address):
        with _private(gpus):
            yield True
    elif ray.is_initialized():
        yield False
    else:
        with _joined(address or os.environ["RAY_ADDRESS"]):
            yield False


def would_start_ray(address: str | None) -> bool:
    return not ray.is_initialized() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address.startswith(("ray://", "http://", "https://")):
        raise InputError(
            f"The Ray address {address} is for a remote client. Run grpo on a node of the cluster, with "
            "--ray_address auto or the head's HOST:PORT."
        )
    try:
        _init(address=address)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"Could not join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        _disconnect()


@contextmanager
def _private(gpus: Sequence[str]) -> Iterator[None]:
    environment = _PRIVATE_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if "CUDA_VISIBLE_DEVICES" not in os.environ:  # so the numbers are NVML's, which CUDA's may not be
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    def start_apart(*args: Any, **options: Any) -> subprocess.Popen:
        """A signal to the driver's process group must leave the actors alive for a last checkpoint."""
        process = subprocess.Popen(*args, **options, start_new_session=True)
        janitor.adopt(process.pid)
        return process

    with (
        _authenticated_environment(environment),
        patched(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, Ray starts a process that asks cloud metadata
        # addresses where it is running. It has no switch for that.
        patched(Node, "start_api_server", lambda *args, **options: None),
        patched(services, "ConsolePopen", start_apart),
        # Not under TMPDIR, which may be too long a path for a Unix socket.
        closing(Janitor("grpo-", "/tmp")) as janitor,
    ):
        folder = os.path.join(janitor.folder, "ray")  # Ray opens its folder to all, so it goes inside ours
        try:
            # Ray starts an idle worker for each CPU, and our actors ask for none.
            _init(address="local", include_dashboard=False, num_cpus=1, _temp_dir=folder)
            yield
        finally:
            _disconnect()


def _disconnect() -> None:
    # Or a late call from another thread would start a default cluster, open to the network.
    auto_init_hook.enable_auto_connect = False
    if futures.wait([in_background("ray shutdown", ray.shutdown)], SHUTDOWN_SECONDS).not_done:
        atexit.unregister(ray.shutdown)  # with Ray's head gone it never returns


@contextmanager
def _authenticated_environment(variables: dict[str, str]) -> Iterator[None]:
    """Ray reads its authentication settings once, at import, unless told to read them again."""

    def reload() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    before = dict(os.environ)
    try:
        os.environ.update(variables)
        reload()
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        if not ray.is_initialized():  # a client that could not be shut down aborts without its token
            reload()


def _init(**options: Any) -> None:
    """`ray.init` installs a handler that aborts the process, in place of Prefect's, which unwinds it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
