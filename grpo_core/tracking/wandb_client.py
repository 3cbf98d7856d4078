"""Weights & Biases, through a child process.

The library hooks the interpreter's exit and there waits without limit for its uploads. A child can be killed.
"""

import json
import logging
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from grpo_core.common.errors import RunError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.tracking.tracker_thread import Record, Tracker

log = logging.getLogger("grpo")

RUN_ID_FILE = "wandb_run_id"
_DELETED = "previously created and deleted"  # W&B never takes such an id again


class WeightsAndBiases(Tracker):
    name = "Weights & Biases"

    def __init__(self, config: RunConfig, run_url: str) -> None:
        self._config = config
        self._run_url = run_url.rstrip("/")
        self._child: subprocess.Popen[str] | None = None
        self._released = False

    def write(self, records: Sequence[Record]) -> None:
        if self._child is None:
            try:
                self._connect(self._run_id())
            except RunError as error:
                if _DELETED not in str(error):
                    raise
                log.warning("The W&B run of this folder was deleted, so a new one starts.")
                self._connect(self._run_id(renew=True))
        if records:
            self._call("log", [{**record.metrics, "training_step": record.step} for record in records])

    def finish(self, failed: bool) -> None:
        self._call("finish", int(failed))

    def release(self) -> None:
        self._released = True
        self._stop_child()

    def _connect(self, run_id: str) -> None:
        tracking = self._config.tracking
        arguments = {
            "id": run_id,
            "name": run_name(self._config),
            "project": tracking.wandb_project_name or os.environ.get("WANDB_PROJECT") or "grpo-flow",
            "entity": tracking.wandb_entity,
            "config": in_strings(self._config.flat()),
        }
        if self._released:
            raise RunError("closed before it connected")
        self._child = subprocess.Popen(
            # -P: a `wandb` folder in the working directory, which the library makes, is not the library.
            [sys.executable, "-P", "-m", "grpo_core.tracking.wandb_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            start_new_session=True,  # Ctrl-C is for the driver, which then ends the W&B run in order.
        )
        log.info("Weights & Biases: %s", self._call("init", arguments))

    def _run_id(self, renew: bool = False) -> str:
        """Kept in the run folder: a resumed run continues its W&B run, and a new one of its name does not."""
        import fsspec

        file = fsspec.open(f"{self._run_url}/{RUN_ID_FILE}", "w", expand=False)
        if not renew and file.fs.exists(file.path) and (stored := file.fs.read_text(file.path).strip()):
            return stored
        run_id = uuid.uuid4().hex[:16]
        with file as opened:
            opened.write(run_id)
        return run_id

    def _call(self, action: str, argument: Any) -> str:
        child = self._child
        assert child and child.stdin and child.stdout
        try:
            print(json.dumps([action, argument]), file=child.stdin, flush=True)
            succeeded, message = json.loads(child.stdout.readline())
        except (OSError, ValueError):
            succeeded, message = False, "its process ended"
        if not succeeded:
            self._stop_child()
            raise RunError(message)
        return message

    def _stop_child(self) -> None:
        """The library's own service exits when its parent, our child, is gone."""
        child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(OSError), child:  # Closes the pipes and reaps the process.
                pass
