"""One driver at a time, and storage that fails."""

import ctypes
import errno
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace

import fsspec
import pytest
from support.flaky_storage import Flaky
from support.running import wait_until, write_recipe

from grpo_core.common.errors import LeaseError, StorageError
from grpo_core.config.loading import load_config
from grpo_core.run.claim import claim_run
from grpo_core.run.setup import check_run
from grpo_core.store import retrying
from grpo_core.store.lease import Holder, hold_lease
from grpo_core.store.storage import Storage

LONG = 3600  # a term that no test could wait out


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"


def leave_lease(url, term=LONG, **fields):
    holder = replace(Holder.this_process(term), **fields)
    Storage(url).write("leases/000001.json", json.dumps(asdict(holder)).encode())


@pytest.mark.slow
def test_a_live_driver_keeps_the_run_and_one_that_has_left_frees_it(url):
    with hold_lease(url, 4, 0), pytest.raises(LeaseError, match=f"process {os.getpid()} on"):
        hold_lease(url, 4, 0).__enter__()
    with hold_lease(url, LONG, 0):
        pass
    with hold_lease(url, LONG, 0) as lease:
        lease.storage.write("run.json", b"{}")


@pytest.mark.parametrize(
    "fields",
    [
        {"pid": 2**22 + 1},
        {"started": "at another time, so the pid has been used again"},
        {"machine": "another", "renewed": time.time() - 2 * LONG},
        {"machine": "another", "term": 0.05, "renewed": time.time() + LONG},
    ],
)
def test_a_driver_that_is_provably_dead_or_silent_for_a_term_is_replaced(url, fields):
    leave_lease(url, **fields)
    with hold_lease(url, LONG, 0):
        assert Storage(url).names("leases") == ["000001.json", "000002.json"]


def test_a_pid_on_another_machine_proves_nothing():
    assert not replace(Holder.this_process(LONG), machine="another", pid=2**22 + 1).is_surely_gone


def test_once_the_lease_has_passed_on_no_copy_of_its_storage_can_change_anything(url, tmp_path_factory):
    (source := tmp_path_factory.mktemp("upload") / "file").write_bytes(b"late")
    with hold_lease(url, 0.1, 0) as lease:
        storage = pickle.loads(pickle.dumps(lease.storage))
        storage.write("kept", b"early")
        Storage(url).create("leases/000002.json", b"{}")
        for change in (storage.write, storage.create):
            with pytest.raises(LeaseError):
                change("new", b"late")
        for attempt in (lambda: storage.upload(source, "new"), lambda: storage.remove("kept")):
            with pytest.raises(LeaseError):
                attempt()
        assert isinstance(lease.lost.exception(30), LeaseError)
    assert storage.names("") == ["kept", "leases"]


def test_a_writer_that_freezes_after_its_last_check_still_cannot_write(tmp_path, monkeypatch):
    leave_lease(str(tmp_path), released=True)
    stale, link = Storage(str(tmp_path), fence="leases/000002.json"), os.link

    def freeze_then_link(source, destination):
        monkeypatch.undo()
        with hold_lease(str(tmp_path), LONG, 0):
            link(source, destination)

    monkeypatch.setattr(os, "link", freeze_then_link)
    with pytest.raises(LeaseError):
        stale.create("rollouts/000000.parquet", b"late")
    assert stale.names("rollouts") == []


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [False, True])
def test_a_request_that_lands_late_on_s3_spares_the_successors_file(s3, monkeypatch, is_new):
    url = f"{s3}/{uuid.uuid4().hex}"
    stale, successor = Storage(url, fence="leases/000002.json"), Storage(url)
    if not is_new:
        stale.write("metrics", b"old")
    put = stale._fs.pipe_file

    def freeze_then_put(*args, **options):
        freezing.undo()
        successor.create("leases/000002.json", b"{}")
        successor.write("metrics", b"new")
        put(*args, **options)

    with monkeypatch.context() as freezing, pytest.raises(LeaseError):
        freezing.setattr(stale._fs, "pipe_file", freeze_then_put)
        stale.write("metrics", b"late")
    assert successor.read("metrics") == b"new"


@pytest.mark.slow
def test_a_store_that_refuses_if_match_is_still_written_to(s3, monkeypatch):
    storage = Storage(f"{s3}/{uuid.uuid4().hex}", 0, fence="leases/000002.json")
    storage.write("metrics", b"old")
    put = storage._fs.pipe_file

    def put_plainly(path, data, **conditions):
        if conditions:
            raise OSError(errno.ENOSYS, "A header you provided implies functionality that is not implemented")
        put(path, data)

    monkeypatch.setattr(storage._fs, "pipe_file", put_plainly)
    storage.write("metrics", b"new")
    assert storage.read("metrics") == b"new"


def test_a_writer_that_freezes_while_it_waits_for_a_check_makes_another(url, monkeypatch):
    stale, exists, now = Storage(url, fence="leases/000002.json"), Storage.exists, time.time

    def answer_then_freeze(storage, name):
        answer = exists(storage, name)
        monkeypatch.undo()
        Storage(url).create(name, b"{}")
        monkeypatch.setattr(time, "time", lambda: now() + 5)
        return answer

    monkeypatch.setattr(Storage, "exists", answer_then_freeze)
    with pytest.raises(LeaseError):
        stale.write("metrics", b"late")
    assert stale.names("") == ["leases"]


def test_a_writer_that_freezes_on_its_way_to_a_removal_spares_its_successors_files(url, monkeypatch):
    stale, exists = Storage(url, fence="leases/000002.json"), Storage.exists
    stale.write("eval/old", b"old")

    def answer_then_freeze(storage, name):
        answer = exists(storage, name)
        if name == "eval":
            Storage(url).create("leases/000002.json", b"{}")
            Storage(url).write("eval/new", b"new")
        return answer

    monkeypatch.setattr(Storage, "exists", answer_then_freeze)
    with pytest.raises(LeaseError):
        stale.remove("eval")
    assert stale.names("eval") == ["new", "old"]


def test_a_passing_error_is_retried_and_never_taken_for_a_missing_file(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    storage, pauses = Storage("flaky:///run", patience=1.5), []
    storage.write("file", b"here")
    monkeypatch.setattr(retrying.time, "sleep", pauses.append)

    Flaky.failures = 3
    assert storage.exists("file")
    assert pauses == [0.25, 0.5, 1]
    Flaky.failures = 4
    with pytest.raises(StorageError, match=r"Could not read flaky:///run/file, after trying.*timed out"):
        storage.exists("file")


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 60])
def test_storage_timeout_decides_whether_a_run_outlasts_an_outage(
    tmp_path, model_folder, monkeypatch, seconds
):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    settings = {"output_dir": f"flaky:///{uuid.uuid4().hex}", "storage_timeout": seconds}
    config = load_config(write_recipe(tmp_path, model_folder("llama"))).with_settings(settings)

    with claim_run(check_run(config)) as (setup, _):
        folder = pickle.loads(pickle.dumps(setup.folder))  # as an actor gets it
        monkeypatch.setattr(Flaky, "failures", 1)
        with nullcontext() if seconds else pytest.raises(StorageError, match="after trying for 0 s"):
            assert folder.storage.exists("run.json")


def test_a_full_disk_is_named_at_once_and_harms_nothing(tmp_path):
    storage = Storage(str(tmp_path), patience=LONG)
    storage.write("metrics", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        for change, name in ((storage.write, "metrics"), (storage.create, "step")):
            with pytest.raises(StorageError, match=f"{name}.*disk is full") as failure:
                change(name, bytes(2**24 + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.__cause__.errno == errno.EFBIG
    assert (os.listdir(tmp_path), storage.read("metrics")) == (["metrics"], b"old")


DRIVER = """
import subprocess, sys
from grpo_core.common.janitor import Janitor
janitor = Janitor("scratch-", sys.argv[1])
leader = subprocess.Popen("sleep 600 & echo $!", shell=True, start_new_session=True)
janitor.adopt(leader.pid)
janitor._process.kill()
input()
"""


@contextmanager
def adopting_orphans():
    """As a container's first process does. The kernel wakes no stopped orphan that stays in its session."""
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    prctl(set_child_subreaper, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(set_child_subreaper, 0, 0, 0, 0)


@pytest.mark.slow
def test_the_janitor_ends_a_killed_drivers_orphans_even_if_it_was_itself_killed_and_frozen(tmp_path):
    import psutil

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with adopting_orphans(), subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], **pipes) as driver:
        orphan = psutil.Process(int(driver.stdout.readline()))
        time.sleep(2)
        (janitor,) = [p for p in psutil.Process(driver.pid).children() if p.status() != psutil.STATUS_ZOMBIE]
        wait_until(lambda: janitor.status() == psutil.STATUS_SLEEPING)
        janitor.send_signal(signal.SIGSTOP)
        wait_until(lambda: janitor.status() == psutil.STATUS_STOPPED)
        driver.kill()
        wait_until(lambda: not os.listdir(tmp_path), 30)
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


DRIVER_AFTER_A_REWARD = """
import asyncio, os, sys
from contextlib import closing
from grpo_core.rewards.pool import WorkerPool
with closing(WorkerPool(1, os.getpid)) as pool:
    print(asyncio.run(pool.call(60, os.getpid)), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_frozen_resource_tracker_does_not_outlive_the_driver(is_killed):
    import psutil

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        adopting_orphans(),
        subprocess.Popen([sys.executable, "-c", DRIVER_AFTER_A_REWARD], **pipes) as driver,
    ):
        driver.stdout.readline()
        time.sleep(1)  # for the thread that started the tracker to end, which wakes it too
        children = psutil.Process(driver.pid).children()
        (tracker,) = [p for p in children if "resource_tracker" in " ".join(p.cmdline())]
        tracker.suspend()
        wait_until(lambda: tracker.status() == psutil.STATUS_STOPPED)
        if is_killed:
            driver.kill()
        driver.stdin.close()
        _, left = psutil.wait_procs([tracker], 10)
        for process in left:
            process.kill()
    assert not left
