"""`grpo ls`, `status`, `stop` and `clean`, on stored runs whose leases are real."""

import json
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, replace

import pytest
from support.paths import ROOT
from support.running import wait_until
from support.stored import HOSTILE, Writer, group

from grpo_core.analysis.status import list_runs, run_status
from grpo_core.common.errors import RunError, RunStopped
from grpo_core.common.threads import in_background
from grpo_core.store.lease import Holder, hold_lease
from grpo_core.store.metrics import MetricsTable
from grpo_flows.cli import runs
from grpo_flows.cli.export import choose_checkpoint
from grpo_flows.cli.main import main

LONG = 3600


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def parent(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"


def begun(url, held_out=(), checkpoints=(), metric="eval/scores"):
    """Three steps of ten, of a minute each."""
    run = Writer(url, total_episodes=20, num_unique_prompts_rollout=1, num_samples_per_prompt_rollout=2)
    for step in range(3):
        run.step(group("ask", ("7", 1.0), ("8", 0.0)), metrics={"unfiltered_scores": step, "time/total": 60})
    for version, score in enumerate(held_out):
        MetricsTable(run.folder.storage).record(version, {metric: score})
    for version in checkpoints:
        run.folder.storage.write(f"checkpoints/{version:06d}/shard", bytes(10_000))
        run.folder.checkpoints.seal(version, {})
    return run.folder


def test_a_run_is_running_then_stopped_then_failed_then_finished(parent, capsys):
    folder = begun(f"{parent}/run", held_out=(0.1, 0.5, 0.3), checkpoints=[2])

    with suppress(RunStopped), hold_lease(folder.url, LONG, 0):
        assert main(["status", folder.url, "--json"]) == 0
        raise RunStopped("Enough.")
    live = json.loads(capsys.readouterr().out)
    assert (live["name"], live["state"], live["step"], live["total_steps"]) == ("run", "running", 3, 10)
    assert (live["scores"], live["seconds_left"]) == ({"reward": 2, "held_out": 0.3}, 7 * 60)
    assert (live["best_step"], live["checkpoints"]) == (1, [2]) and live["size_bytes"] > 10_000
    assert [one["title"] for one in live["warnings"]] == ["The held-out reward has fallen from its best"]

    def ending():
        status = run_status(folder.url)
        assert status.seconds_left is None
        return status.state, status.reason

    assert ending() == ("stopped", "Enough.")
    for error, expected in [
        (KeyboardInterrupt(), ("stopped", "It was interrupted with Ctrl-C.")),
        (RunError("The disk is full."), ("failed", "The disk is full.")),
        (KeyError("https://a.invalid/?token=0123456789"), ("failed", "KeyError")),
    ]:
        with suppress(type(error)), hold_lease(folder.url, LONG, 0):
            raise error
        state, reason = ending()
        assert state == expected[0] and reason.startswith(expected[1]) and "0123456789" not in reason
    folder.storage.write("model/config.json", b"{}")
    folder.update_record(model_steps=10)
    assert ending() == ("finished", None)


HOLD = """
import sys, time
from grpo_core.store.lease import hold_lease
with hold_lease(sys.argv[1], 3600, 0):
    print(flush=True), time.sleep(600)
"""


@pytest.mark.slow
def test_a_driver_that_is_killed_shows_as_failed_at_once_and_the_command_needs_no_heavy_import(tmp_path):
    folder = begun(tmp_path / "run")
    with subprocess.Popen([sys.executable, "-c", HOLD, folder.url], stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        state = run_status(folder.url).state
        driver.kill()
    command = [sys.executable, "-X", "importtime", "-m", "grpo_flows.cli", "ls", str(tmp_path), "--json"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True)

    (status,) = json.loads(listed.stdout)
    assert (state, status["state"]) == ("running", "failed") and f"Process {driver.pid}" in status["reason"]
    imported = {line.rpartition("|")[2].strip() for line in listed.stderr.splitlines()}
    assert "pyarrow" in imported and not imported & {
        "torch",
        "prefect",
        "ray",
        "transformers",
        "duckdb",
        "pandas",
    }


@pytest.mark.parametrize(("age", "state"), [(60, "running"), (180, "failed")])
def test_a_driver_on_another_machine_is_judged_by_its_last_renewal(parent, age, state):
    folder = begun(f"{parent}/run")
    holder = replace(Holder.this_process(120), machine="another", renewed=time.time() - age)
    folder.storage.write("leases/000001.json", json.dumps(asdict(holder)).encode())
    assert run_status(folder.url).state == state
    assert main(["clean", folder.url]) == 2, "its clock may only be behind"


def test_the_list_has_every_run_and_nothing_else_and_its_text_stays_text(parent, capsys):
    with suppress(RunError), hold_lease(begun(f"{parent}/a").url, LONG, 0):
        raise RunError(f"\x1b[2J[bold]{HOSTILE}")
    storage = begun(f"{parent}/b").storage
    storage.write("run.json", b"{")
    for name in ("notes.txt", "other/file"):
        type(storage)(parent).write(name, b"text")

    assert [(one.name, one.state) for one in list_runs(parent)] == [("a", "failed"), ("b", "failed")]
    assert [one.name for one in list_runs(f"{parent}/a")] == ["a"]
    assert main(["ls", parent]) == main(["status", f"{parent}/a"]) == 0
    shown = capsys.readouterr().out
    assert "3/10" in shown and "cannot be read" in shown and shown.count("\\x1b[2J[bold]") == 2
    assert main(["ls", f"{parent}/absent"]) == main(["status", f"{parent}/other"]) == 2


def test_runs_of_earlier_formats_are_listed():
    folders = [*ROOT.glob("tests/format_*/**/run.json")]
    statuses = [run_status(str(path.parent)) for path in folders]
    assert len(statuses) > 1 and {one.state for one in statuses} <= {"finished", "stopped"}
    assert any(one.state == "finished" and one.step and one.scores for one in statuses)


def test_stop_reaches_the_present_driver_waits_for_it_and_leaves_a_resume_alone(parent, capsys, monkeypatch):
    monkeypatch.setattr(runs, "POLL_SECONDS", 0.01)
    folder = begun(f"{parent}/run")
    with suppress(RunStopped), hold_lease(folder.url, LONG, 0) as lease:
        stopping = in_background("stop", lambda: main(["stop", folder.url, "--now"]))
        wait_until(lease.stop_request, 30)
        assert lease.stop_request().now and not stopping.done()
        raise RunStopped(lease.stop_request().reason)
    assert stopping.result(30) == 0 and "ran `grpo stop`" in capsys.readouterr().out

    assert main(["stop", folder.url]) == 0 and "is not running" in capsys.readouterr().err
    with hold_lease(folder.url, LONG, 0) as lease:
        assert lease.stop_request() is None
        assert main(["stop", folder.url, "--no_wait"]) == 0 and not lease.stop_request().now


@pytest.mark.parametrize(("metric", "best"), [("eval/scores", 1), ("eval/loss", 2)])
@pytest.mark.parametrize("keeps_best", [True, False])
def test_pruning_spares_the_best_checkpoint(tmp_path, metric, best, keeps_best):
    folder = begun(tmp_path / "run", (9, 5, 1, 5, float("nan")), range(1, 6), metric)
    folder.checkpoints.prune(5, keep=1, keep_best=keeps_best)
    assert folder.checkpoints.versions() == [best] * keeps_best + [5]


def test_the_best_checkpoint_stays_until_a_better_one_is_whole(tmp_path, caplog):
    folder = begun(tmp_path / "run", (0, 1, 2), checkpoints=[1, 3])
    folder.checkpoints.prune(3, keep=1, keep_best=True)
    assert choose_checkpoint(folder, "best") == 1 and "better after 2 steps" in caplog.text


def test_clean_frees_checkpoints_and_nothing_else(parent, capsys):
    folder = begun(f"{parent}/run", held_out=(0, 0, 5, 1), checkpoints=[1, 2, 3, 4, 5])
    folder.storage.write("checkpoints/000005/manifest.json", b"damaged")
    folder.storage.write("checkpoints/000006/shard", b"half written")
    folder.storage.write("exports/000001/config.json", b"{}")
    others = [name for name in folder.storage.files("") if not name.startswith("checkpoints/")]

    assert main(["clean", folder.url]) == 0
    assert (
        folder.storage.names("checkpoints") == ["000002", "000004"] and "Freed 30." in capsys.readouterr().out
    )
    assert main(["clean", folder.url, "--all"]) == 0
    assert folder.storage.files("") == others
    assert (
        main(["export", folder.url, "--step", "best"]) == main(["export", folder.url, "--step", "1.5"]) == 2
    )
