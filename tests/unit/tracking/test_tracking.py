"""Trackers get every metric and setting, and nothing they do reaches training."""

import json
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import psutil
import pytest

from grpo_core.common.errors import InputError
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.tracking import tracker_thread
from grpo_core.tracking.tracker_thread import Record, TrackerThread
from grpo_core.tracking.trackers import Trackers, check_tracking, open_trackers
from grpo_core.tracking.wandb_client import WeightsAndBiases

PATIENCE = 120


class Scripted:
    """A tracker whose writes wait for `proceed`, and fail while `failures` last."""

    name = "Scripted"

    def __init__(self, failures=0, hangs=False):
        self.failures, self.steps, self.failed, self.released = failures, [], None, False
        self.entered, self.proceed, self.wrote = threading.Event(), threading.Event(), threading.Event()
        if not hangs:
            self.proceed.set()

    def write(self, records):
        self.entered.set()
        self.proceed.wait()
        if self.failures:
            self.failures -= 1
            raise ConnectionError("it is down")
        self.steps += [record.step for record in records]
        self.wrote.set()

    def finish(self, failed):
        self.failed = failed

    def release(self):
        self.released = True


@pytest.mark.slow
def test_a_tracker_that_hangs_is_given_up_and_holds_back_no_other(caplog):
    stuck, healthy = Scripted(hangs=True), Scripted()
    trackers = Trackers([stuck, healthy])
    for step in range(100):
        trackers.log(step, {"scores": 1.0})
    trackers.close(failed=False, seconds=1)
    assert (healthy.steps, healthy.failed) == (list(range(100)), False)
    assert (stuck.steps, stuck.released) == ([], True)
    assert "Scripted did not finish in time" in caplog.text
    stuck.proceed.set()


def test_a_tracker_that_comes_back_gets_what_it_missed(caplog):
    tracker = Scripted(failures=3, hangs=True)
    line = TrackerThread(tracker, retry_seconds=0.001)
    for step in range(5):
        line.put(Record(step, {}, 0.0))
    tracker.proceed.set()
    assert tracker.wrote.wait(PATIENCE)
    line.close(failed=True)
    line.join(time.monotonic() + PATIENCE)
    assert (tracker.steps, tracker.failed) == ([0, 1, 2, 3, 4], True)
    assert caplog.text.count("it is down") == 1


def test_the_backlog_is_bounded(monkeypatch):
    monkeypatch.setattr(tracker_thread, "MAX_BACKLOG", 3)
    tracker = Scripted(hangs=True)
    trackers = Trackers([tracker])
    assert tracker.entered.wait(PATIENCE)
    for step in range(10):
        trackers.log(step, {})
    tracker.proceed.set()
    trackers.close(failed=False, seconds=PATIENCE)
    assert tracker.steps == [7, 8, 9]


def test_no_tracker_is_on_by_default(tmp_path):
    check_tracking(load_config().tracking)
    with open_trackers(load_config(), str(tmp_path)) as trackers:
        trackers.log(0, {"scores": 1.0})
    assert list(tmp_path.iterdir()) == []


def test_missing_extras_are_named_together(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"(?s)grpo-flow\[wandb\].*grpo-flow\[tensorboard\]"):
        check_tracking(load_config(flags=["--with_tracking", "--with_tensorboard"]).tracking)


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_tensorboard_reads_a_resumed_run(tmp_path, protocol):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config, run_url = load_config(flags=["--with_tensorboard"]), f"{protocol}{tmp_path}/run"
    with open_trackers(config, run_url) as trackers:
        trackers.log(0, {"eval/scores": 0.5, "broken": None})
        trackers.log(0, {"scores": 1})
    with open_trackers(config, run_url) as trackers:
        trackers.log(1, {"scores": 2.0})
    fs, folder = fsspec.core.url_to_fs(f"{run_url}/tensorboard")
    fs.get(folder, str(tmp_path / "copy"), recursive=True)
    events = reader.EventAccumulator(str(tmp_path / "copy")).Reload()
    scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert scalars == {"eval/scores": [(0, 0.5)], "scores": [(0, 1.0), (1, 2.0)]}
    text = events.Tensors("settings")[0].tensor_proto.string_val[0].decode()
    assert [line.split(":")[0].strip() for line in text.splitlines()] == list(config.flat())


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, caplog):
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").write_text("a file is in the way")
    with open_trackers(load_config(flags=["--with_tensorboard"]), str(tmp_path)) as trackers:
        trackers.log(0, {"scores": 1.0})
    assert "TensorBoard failed" in caplog.text


@pytest.fixture
def silent_wandb_server(tmp_path, monkeypatch):
    """Takes connections and never answers. W&B's own files all go under `tmp_path`."""
    pytest.importorskip("wandb")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        for folder in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(folder, str(tmp_path))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server


def offline_records(path):
    """A .wandb file is a LevelDB log: a header of 7 bytes, then chunks with headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def items(entries):
    return {entry.key or entry.nested_key[0]: json.loads(entry.value_json) for entry in entries}


@pytest.mark.slow
def test_wandb_gets_settings_and_metrics_and_a_resume_continues_the_run(
    silent_wandb_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    config = load_config(flags=["--with_tracking", "--wandb_project_name", "maths", "--wandb_entity", "lab"])
    with pytest.raises(ZeroDivisionError), open_trackers(config, str(tmp_path / "run")) as trackers:
        trackers.log(0, {"eval/scores": 0.5})
        trackers.log(0, {"scores": 1.0})
        raise ZeroDivisionError
    with open_trackers(config, str(tmp_path / "run")) as trackers:
        trackers.log(1, {"scores": 2.0})

    records = [
        r for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for r in offline_records(path)
    ]
    first, second = [record.run for record in records if record.HasField("run")]
    assert first.run_id == second.run_id == (tmp_path / "run/wandb_run_id").read_text()
    assert (first.project, first.entity, first.display_name) == ("maths", "lab", run_name(config))
    assert items(first.config.update).items() >= config.flat().items()
    rows = [items(record.history.item) for record in records if record.HasField("history")]
    assert [{name: value for name, value in row.items() if name[0] != "_"} for row in rows] == [
        {"eval/scores": 0.5, "training_step": 0},
        {"scores": 1.0, "training_step": 0},
        {"scores": 2.0, "training_step": 1},
    ]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]


@pytest.mark.slow
def test_a_wandb_server_that_hangs_leaves_no_process_behind(
    silent_wandb_server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    before = set(psutil.Process().children(recursive=True))
    with open_trackers(load_config(flags=["--with_tracking"]), str(tmp_path), close_seconds=0.1) as trackers:
        connection, _ = silent_wandb_server.accept()
        trackers.log(0, {"scores": 1.0})
        started = set(psutil.Process().children(recursive=True)) - before
    with connection:
        _, alive = psutil.wait_procs(started, timeout=20)
    assert started
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert "Weights & Biases did not finish in time" in caplog.text


@pytest.mark.slow
def test_wandb_without_a_key_warns_and_asks_nothing(silent_wandb_server, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "online")
    with open_trackers(load_config(flags=["--with_tracking"]), str(tmp_path)) as trackers:
        trackers.log(0, {"scores": 1.0})
    assert "wandb login" in caplog.text


class WandbWithADeletedRun(BaseHTTPRequestHandler):
    """Enough of W&B's GraphQL API to start a run, with any id but `gone`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        status, reply = 200, {"data": {"viewer": {"id": "1", "entity": "lab", "username": "me"}}}
        if "upsertBucket" in body.get("query", ""):
            name = body["variables"].get("name")
            run = {"id": "1", "name": name, "project": {"id": "1", "name": "p", "entity": {"name": "lab"}}}
            reply = {"data": {"upsertBucket": {"bucket": run}}}
            if name == "gone":
                message = "run gone was previously created and deleted; try a new run id"
                status, reply = 409, {"errors": [{"message": message, "path": ["upsertBucket"]}]}
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)


@pytest.mark.slow
def test_a_deleted_wandb_run_is_followed_by_a_new_one(silent_wandb_server, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "grpo")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "10")  # until which the library repeats the refused call
    (tmp_path / "wandb_run_id").write_text("gone")
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbWithADeletedRun) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tracker = WeightsAndBiases(load_config(flags=["--with_tracking"]), str(tmp_path))
        try:
            tracker.write([])
        finally:
            tracker.release()
            server.shutdown()
    new_id = (tmp_path / "wandb_run_id").read_text()
    assert new_id != "gone" and f"/runs/{new_id}" in caplog.text
