"""What every actor's process does, whatever its job: answer pings, and fit in on its node."""

import gc
import inspect
import os
import sysconfig
import threading
import time
from typing import Any

import psutil
import ray
from ray.actor import ActorHandle

from grpo_core.cluster.health import Heartbeat
from grpo_core.cluster.placement import ActorOptions

# Ray's default of 1,000 would let queued groups block the calls that update the weights.
UNLIMITED_CALLS = 1_000_000
FIRST_PING_SECONDS = 120.0


def spawn(shell: type, options: ActorOptions, *args: Any) -> ActorHandle:
    """Pings get a thread of their own, so that a busy actor still answers."""
    # For an actor that is not async, Ray would start a thread for each call that it is allowed.
    is_async = inspect.getmembers(shell, inspect.iscoroutinefunction)
    calls = {"max_concurrency": UNLIMITED_CALLS} if is_async else {}
    actor = ray.remote(concurrency_groups={"heartbeat": 1})(shell)
    # Ray's head would keep an event for every call.
    return actor.options(num_cpus=0, enable_task_events=False, **calls, **options).remote(*args)


class HeartbeatActor:
    """Exits when the pings stop, so that a frozen driver does not keep its GPUs."""

    def __init__(self) -> None:
        self._pinged: threading.Event | None = None
        # No ping ever comes if the driver froze while this process was starting.
        self._unclaimed = threading.Timer(FIRST_PING_SECONDS, os._exit, [1])
        self._unclaimed.daemon = True
        self._unclaimed.start()
        gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the time to import torch

    def stand_by(self) -> None:
        """Wait for the first ping however long it takes. Only for an actor that has reserved nothing."""
        self._unclaimed.cancel()

    def ping(self, timeout: float) -> None:
        if self._pinged is None:
            self._unclaimed.cancel()
            self._pinged = threading.Event()
            heartbeat = Heartbeat(timeout)
            threading.Thread(target=_exit_unless, args=(self._pinged, heartbeat), daemon=True).start()
        self._pinged.set()
        while _has_frozen_child():  # then this actor is as good as frozen
            time.sleep(0.1)
        self._check()

    def location(self) -> tuple[str, str]:
        """The node and the GPU."""
        return ray.get_runtime_context().get_node_id(), "".join(map(str, ray.get_gpu_ids()))

    def _check(self) -> None:
        """Raises, or blocks, if the actor cannot work."""


def prepare_for_torch(processes: int) -> None:
    """Before it is imported. `processes` is how many processes on this node may compute at once."""
    cores = len(os.sched_getaffinity(0))
    os.environ["OMP_NUM_THREADS"] = str(min(max(cores // processes, 1), 16))  # Ray allows an actor one thread
    # By default an idle thread spins for milliseconds, which on busy cores more than doubles a step.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # FlashInfer builds kernels with `ninja`, which is beside Python even if the environment is not activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    # NCCL's newer way to share host memory fails between cards with no peer access (NVIDIA/nccl#1838).
    os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")
    # Gloo would use the address of the host's name, which on many systems is a loopback address.
    address = ray.util.get_node_ip_address()
    for interface, links in psutil.net_if_addrs().items():
        if any(link.address == address for link in links):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _exit_unless(pinged: threading.Event, heartbeat: Heartbeat) -> None:
    while not heartbeat.is_gone(pinged.is_set()):
        pinged.clear()
        time.sleep(heartbeat.interval)
    os._exit(1)


def _has_frozen_child() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
