"""Running a flow from the command line: a Prefect server, a quiet terminal, and a log file."""

import gc
import json
import logging
import pkgutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect.exceptions import Abort

from grpo_core.common.errors import GrpoError, InputError, LeaseError, RunError, StorageError
from grpo_core.config import RunConfig
from grpo_core.config.objectives import EVAL
from grpo_core.run.branching import changes_to, plan_replay
from grpo_core.run.setup import check_is_run_or_unused, check_run, output_dir_errors
from grpo_core.store.folder import LOG_FILE, RunFolder
from grpo_core.store.record import Origin
from grpo_flows.cli.terminal import quiet_terminal
from grpo_flows.server.launcher import prefect_server

logger = logging.getLogger("grpo")

# By objective. A flow is slow to import, so that is done while the server starts.
_FLOWS = {
    "grpo": "grpo_flows.train:train",
    "sft": "grpo_flows.supervised:sft",
    "dpo": "grpo_flows.supervised:dpo",
    "distill": "grpo_flows.distill:distill",
    "eval": "grpo_flows.evaluate:evaluate_model",
}


def launch(config: RunConfig) -> None:
    with _launched(config) as folder:
        result = pkgutil.resolve_name(_FLOWS[config.objective.name])(config=config)
    if config.objective is EVAL:
        print(json.dumps(result, indent=2, sort_keys=True))
        logger.info("The samples are in %s", folder.storage.url_of("eval"))
    elif config.objective.is_teacher:
        print(f"The teacher's logprobs are in {folder.url}\nGive that to `grpo sft` in --dataset_mixer_list.")
    else:
        _show_results(folder)


def launch_branch(config: RunConfig, origin: Origin, changes: dict[str, Any]) -> None:
    with _launched(config, origin) as folder:
        from grpo_flows.train import train

        train(overrides=changes, from_run=origin.run, step=origin.kept_steps)
    _show_results(folder)


def launch_replay(source: str, flags: Sequence[str], *choices: Any) -> None:
    changes = changes_to(source, flags=flags)
    config, origin = plan_replay(source, changes, *choices)
    with _launched(config, origin) as folder:
        from grpo_flows.replay import replay

        replay(origin.run, changes, *choices)
    _show_results(folder)


def _show_results(folder: RunFolder) -> None:
    print(f"The run is in {folder.url}")
    print("  model/       the trained model\n  report.html  what happened, and why")
    print("  rollouts/    every sample\n  metrics/     a row per step")


@contextmanager
def _launched(config: RunConfig, origin: Origin | None = None) -> Iterator[RunFolder]:
    gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the time to import torch
    folder = RunFolder.of(config)
    with _logged(folder), prefect_server() as wait_for_server:
        logger.info("Checking the model and the data.")
        check_run(config, origin)  # while the server starts, so that a mistake does not wait for it
        wait_for_server()
        yield folder


@contextmanager
def _logged(folder: RunFolder) -> Iterator[None]:
    """Whatever goes wrong in the block comes out as a `GrpoError`, with its traceback in the log."""
    with _log_file(folder) as path:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. The same command resumes the run."))
        try:
            with quiet_terminal(path):
                try:
                    yield
                except Exception:
                    with suppress(OSError):  # the disk may be full
                        traceback.print_exc()
                    raise
        except InputError:
            raise
        except Abort:
            raise RunError("Cancelled. The same command resumes the run.") from None
        except Exception as error:
            message = str(error) if isinstance(error, GrpoError) else f"{type(error).__name__}: {error}"
            raise RunError(f"{message}\nThe log is {folder.storage.url_of(LOG_FILE)}") from error


@contextmanager
def _log_file(folder: RunFolder) -> Iterator[Path]:
    """In the run's folder. A remote folder gets it at the end, since objects cannot be appended to."""
    storage = folder.storage
    with tempfile.TemporaryDirectory(prefix="grpo-log-") as scratch:
        path = Path(folder.url if storage.is_local else scratch, LOG_FILE)
        with output_dir_errors(folder):
            check_is_run_or_unused(folder)
            is_new = not storage.exists(LOG_FILE)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if not storage.is_local and not is_new:
                path.write_bytes(storage.read(LOG_FILE))
        refused = outsider = False
        try:
            yield path
        except InputError:
            refused = is_new and not storage.exists("run.json")
            raise
        except RunError as error:
            outsider = isinstance(error.__cause__, LeaseError)
            raise
        finally:
            with suppress(OSError, StorageError):
                if refused:  # a run that never began leaves nothing behind
                    path.unlink()
                    path.parent.rmdir()
                elif not storage.is_local and not outsider:
                    storage.upload(path, LOG_FILE)
