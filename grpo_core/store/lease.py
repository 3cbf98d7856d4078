"""`leases/`: the right to write to a run, which one driver holds at a time.

Each driver creates the next numbered file, and rewrites it for as long as it lives. Creating file n + 1
is what ends lease n: the holder of n, and each of its actors, looks for that file before every write.
The last lease also says how the run ended, and `n.stop` beside it asks its holder to stop.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from grpo_core.common.errors import GrpoError, LeaseError, RunStopped
from grpo_core.common.redaction import redact
from grpo_core.store.storage import Storage

logger = logging.getLogger("grpo")

RENEWALS_PER_TERM = 8
CLOCK_SKEW_SECONDS = 600.0
RELEASE_SECONDS = 3.0
MAX_REASON_CHARS = 2000


@dataclass(frozen=True)
class Holder:
    host: str
    pid: int
    machine: str
    """Equal for two processes only if they number processes alike: one boot, and one PID namespace."""
    started: str | None
    """Tells the process from a later one with the same `pid`."""
    token: str
    term: float
    """Seconds that the lease lasts after each renewal."""
    renewed: float
    """Unix time."""
    released: bool = False
    failed: bool = False
    reason: str | None = None
    """Why it was released, unless its work was done."""

    @classmethod
    def this_process(cls, term: float) -> Self:
        pid = os.getpid()
        return cls(socket.gethostname(), pid, _machine(), _start_of(pid), uuid.uuid4().hex, term, time.time())

    @property
    def is_this_process(self) -> bool:
        return (self.machine, self.pid, self.started) == (_machine(), os.getpid(), _start_of(os.getpid()))

    @property
    def is_live(self) -> bool:
        """At a glance, which trusts the holder's clock. To take the run over needs `is_surely_gone`."""
        return not self.is_surely_gone and time.time() < self.renewed + self.term

    @property
    def is_surely_gone(self) -> bool:
        died_here = self.machine == _machine() and _start_of(self.pid) != self.started
        return self.released or died_here or time.time() > self.renewed + self.term + CLOCK_SKEW_SECONDS

    def ended_by(self, error: BaseException) -> Self:
        if isinstance(error, GrpoError):
            reason = str(error)
        elif isinstance(error, Exception):
            reason = redact(f"{type(error).__name__}: {error}")
        elif isinstance(error, KeyboardInterrupt):
            reason = "It was interrupted with Ctrl-C."
        else:
            reason = "It was sent SIGTERM, or was cancelled or suspended in Prefect."
        failed = isinstance(error, Exception) and not isinstance(error, RunStopped)
        return replace(self, failed=failed, reason=reason[:MAX_REASON_CHARS])


@dataclass(frozen=True)
class StopRequest:
    reason: str
    now: bool = False
    """Whether to leave the step that is under way unfinished."""


@dataclass(frozen=True)
class Lease:
    storage: Storage
    """Refuses every write once the lease has passed to another driver."""
    lost: Future[None]
    """Only ever fails: when the lease has passed on, or cannot be renewed."""
    number: int

    def stop_request(self) -> StopRequest | None:
        with suppress(ValueError, TypeError, FileNotFoundError):
            return StopRequest(**json.loads(self.storage.read(_stop_name(self.number))))
        return None


def last_holder(storage: Storage) -> Holder | None:
    return _read(storage, _name(_last_number(storage)))


def request_stop(storage: Storage, request: StopRequest) -> None:
    """It is addressed to the present lease, so a later resume does not see it."""
    storage.write(_stop_name(_last_number(storage)), json.dumps(asdict(request)).encode())


@contextmanager
def hold_lease(url: str, term: float, patience: float) -> Iterator[Lease]:
    """Raises LeaseError if the run has a live driver. `patience` is that of `Storage`."""
    storage, holder = Storage(url, patience), Holder.this_process(term)
    number = _acquire(storage, holder)
    lease, ending = (
        Lease(Storage(url, patience, fence=_name(number + 1)), Future(), number),
        threading.Event(),
    )
    storage.revoke_unfinished_writes()

    def renew() -> None:
        try:
            released = False
            while not released:
                released = ending.wait(term / RENEWALS_PER_TERM)
                now = replace(holder, renewed=time.time(), released=released)
                lease.storage.write(_name(number), _encoded(now))
        except (GrpoError, OSError) as error:
            lease.lost.set_exception(error)

    renewing = threading.Thread(target=renew, name="lease", daemon=True)
    renewing.start()
    try:
        yield lease
    except BaseException as error:
        holder = holder.ended_by(error)  # for the last renewal to write
        raise
    finally:
        ending.set()
        renewing.join(RELEASE_SECONDS)  # with the store down, the lease is left to lapse


def _last_number(storage: Storage) -> int:
    stems = (name.removesuffix(".json") for name in storage.names("leases"))
    return max((int(stem) for stem in stems if stem.isdecimal()), default=0)


def _acquire(storage: Storage, holder: Holder) -> int:
    if last := _last_number(storage):
        _wait_for_lapse(storage, _name(last))
    try:
        storage.create(_name(last + 1), _encoded(holder))
    except FileExistsError:
        raise LeaseError(f"Another driver has just started on {storage.url}.") from None
    with suppress(FileExistsError):  # some stores that speak S3's protocol ignore its conditions
        storage.create(_name(last + 1), _encoded(replace(holder, renewed=holder.renewed + 1)))
        logger.warning("%s lets a file be created twice, so it cannot keep two drivers apart.", storage.url)
    return last + 1


def _wait_for_lapse(storage: Storage, name: str) -> None:
    """Watches for a whole term, since the holder's clock need not agree with ours."""
    first = _read(storage, name)
    if first is None or first.is_surely_gone:
        return
    who = f"process {first.pid} on {first.host}"
    logger.info("The run was last held by %s. Waiting up to %g s to see if that lives.", who, first.term)
    deadline = time.monotonic() + first.term
    while time.monotonic() < deadline:
        time.sleep(min(first.term / RENEWALS_PER_TERM, 1))
        if (now := _read(storage, name)) is None or now.is_surely_gone:
            return
        if now != first:
            raise LeaseError(f"{storage.url} is being run by {who}. Stop that, or choose another --run_name.")


def _read(storage: Storage, name: str) -> Holder | None:
    with suppress(ValueError, TypeError, FileNotFoundError):
        return Holder(**json.loads(storage.read(name)))
    return None


def _encoded(holder: Holder) -> bytes:
    return json.dumps(asdict(holder), indent=2).encode()


def _name(number: int) -> str:
    return f"leases/{number:06d}.json"


def _stop_name(number: int) -> str:
    return f"leases/{number:06d}.stop"


def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return uuid.uuid4().hex  # like no other, so nothing is ever proved


def _start_of(pid: int) -> str | None:
    """In clock ticks since boot, which no change of the time moves. None for a dead process."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
