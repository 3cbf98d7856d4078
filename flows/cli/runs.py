"""`grpo ls`, `status`, `stop` and `clean`. They need only the run folder, so they work from any machine."""

import getpass
import json
import logging
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict
from textwrap import shorten

from rich.filesize import decimal

from grpo_core.analysis.status import RunStatus, run_status
from grpo_core.common.errors import InputError, RunError
from grpo_core.store.folder import RunFolder
from grpo_core.store.lease import Holder, StopRequest, last_holder, request_stop
from grpo_core.tracking.time_left import duration
from grpo_flows.cli.tables import print_rows
from grpo_flows.cli.terminal import printable

logger = logging.getLogger("grpo")

POLL_SECONDS = 1.0
_SCORE_NAMES = {"held_out": "held out", "pass_at_1": "pass@1"}


def show_runs(statuses: Sequence[RunStatus], as_json: bool) -> None:
    if as_json:
        print(json.dumps(list(map(asdict, statuses)), indent=2))
    elif not statuses:
        logger.info("There are no runs in that folder.")
    else:
        rows = [
            (
                one.name,
                one.state,
                f"{one.step}/{one.total_steps}" if one.total_steps else "",
                _scores(one),
                "" if one.seconds_left is None else duration(one.seconds_left),
                decimal(one.size_bytes),
                shorten(_note(one), 70, placeholder="…"),
            )
            for one in statuses
        ]
        print_rows(("name", "state", "step", "scores", "left", "size", "note"), rows)


def show_status(url: str, as_json: bool) -> None:
    status = run_status(url)
    if as_json:
        print(json.dumps(asdict(status), indent=2))
        return
    lines = [
        ("Run", status.url),
        ("State", status.state),
        ("Why", status.reason),
        ("Step", status.total_steps and f"{status.step:,} of {status.total_steps:,}"),
        ("Time left", status.seconds_left and duration(status.seconds_left)),
        ("Scores", _scores(status)),
        ("Best", status.best_step and f"after {status.best_step} steps, on the held-out rows"),
        ("Checkpoints", ", ".join(map(str, status.checkpoints))),
        ("Size", decimal(status.size_bytes)),
        *(("Warning", f"{warning.title}. {warning.text}") for warning in status.warnings),
        *(("Warning", gap) for gap in status.gaps),
    ]
    for label, text in lines:
        if text:
            print(f"{label:<13}{printable(text)}".replace("\n", "\n" + " " * 13))


def stop_run(url: str, now: bool, wait: bool) -> None:
    folder = RunFolder(url)
    limit = folder.require_record().config.cluster.task_timeout
    if not (holder := _possible_driver(folder)):
        logger.info("%s is not running. Its state is: %s.", folder.url, run_status(url).state)
        return
    reason = f"{getpass.getuser()} ran `grpo stop` on {socket.gethostname()}."
    request_stop(folder.storage, StopRequest(reason, now))
    logger.info("Asked the run to stop %s.", "now" if now else "once its step is done")
    if not wait:
        return
    deadline = time.monotonic() + limit
    while (last := last_holder(folder.storage)) and last.is_live and last.token == holder.token:
        if time.monotonic() > deadline:
            raise RunError(
                f"The run has not stopped in {limit:g} s. `grpo stop --now` does not wait for a step."
            )
        time.sleep(POLL_SECONDS)
    show_status(url, as_json=False)


def clean_run(url: str, everything: bool) -> None:
    folder, before = RunFolder(url), run_status(url)
    checkpoints = folder.checkpoints
    _require_idle(folder)
    kept_versions = [] if everything else [checkpoints.latest(), checkpoints.best() or 0]
    _require_idle(folder)  # again, since finding the newest that is sound reads all of it
    checkpoints.keep_only(kept_versions)
    after = run_status(url)
    kept = ", ".join(map(str, after.checkpoints)) or "none"
    print(f"Freed {decimal(max(before.size_bytes - after.size_bytes, 0))}. Checkpoints kept: {kept}.")


def _possible_driver(folder: RunFolder) -> Holder | None:
    """Even one whose lease looks old, since its clock may be behind ours."""
    holder = last_holder(folder.storage)
    return holder if holder and not holder.is_surely_gone else None


def _require_idle(folder: RunFolder) -> None:
    if holder := _possible_driver(folder):
        raise InputError(
            f"{folder.url} is held by process {holder.pid} on {holder.host}, which prunes it. "
            "`grpo stop` stops it."
        )


def _scores(status: RunStatus) -> str:
    return ", ".join(f"{_SCORE_NAMES.get(name, name)} {value:.3g}" for name, value in status.scores.items())


def _note(status: RunStatus) -> str:
    """The warnings come first, since a reason may be long."""
    titles = ["Files are missing or damaged"] * bool(status.gaps) + [one.title for one in status.warnings]
    return " ".join([*(f"{title}." for title in titles), status.reason or ""])
