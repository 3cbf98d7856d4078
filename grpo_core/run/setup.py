"""Where a run stands: its settings and inputs, checked against what its folder already holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.run.changes import changed_settings, check_inheritance, check_resume
from grpo_core.run.deriving import check_replay_takes, is_replayed
from grpo_core.run.inputs import Inputs, check_inputs, check_replay_inputs
from grpo_core.run.lessons import count_steps
from grpo_core.run.origin import Origin
from grpo_core.store.folder import LOG_FILE, RunFolder
from grpo_core.store.storage import Storage
from grpo_core.tracking.trackers import check_tracking

logger = logging.getLogger("grpo")


@dataclass(frozen=True)
class RunSetup:
    config: RunConfig
    """With its name, paths and model revision pinned."""
    inputs: Inputs
    folder: RunFolder
    origin: Origin | None = None
    stored_steps: int = 0
    is_finished: bool = False

    @property
    def total_steps(self) -> int:
        return self.origin.total_steps(self.config) if self.origin else self.config.num_training_steps

    @property
    def trains(self) -> bool:
        return self.config.objective != "distill" and bool(self.origin or self.config.data.dataset_mixer_list)

    @property
    def is_replay(self) -> bool:
        return bool(self.origin and self.origin.replay)

    @property
    def generates(self) -> bool:
        return self.config.is_grpo and not self.is_replay

    @property
    def has_engines(self) -> bool:
        return self.config.has_engines and not self.is_replay

    def mark(self, **facts: Any) -> None:
        self.folder.write_record(self.folder.require_record() | facts)


def check_run(config: RunConfig, origin: Origin | None = None) -> RunSetup:
    """Raises InputError if the run cannot start or resume with these settings. Writes nothing."""
    check_tracking(config)
    config = config.with_leaves({"run_name": config.name})  # before anything that it hashes is pinned
    folder = RunFolder.of(config)
    record = folder.read_record() or {}
    _check_folder(folder, record, config, origin)
    origin = origin or Origin.of(record)
    # Until its origin has been copied in full, a run counts as new.
    stored_steps = len(folder.rollouts.steps()) if not origin or record.get("has_inherited") else 0
    if stored_steps and not config.model.model_revision:
        # The branch may have moved on since the run began.
        config = config.with_leaves({"model_revision": record["model"]["revision"]})

    if origin and origin.replay:
        inputs = check_replay_inputs(config, folder if stored_steps else origin.source)
    else:
        inputs = check_inputs(config)
    setup = RunSetup(_pinned(config, inputs, folder), inputs, folder, origin, stored_steps)
    if stored_steps:
        return _resumed(setup, record)
    if origin and origin.kept_steps:
        check_inheritance(setup.config, inputs, origin.source, origin.kept_steps)
    return setup


@contextmanager
def blaming_output_dir(folder: RunFolder) -> Iterator[None]:
    """For a command's first use of the folder, where a failure is most likely a mistake in the flag."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"--output_dir: cannot use {folder.url}: {error}") from error


def check_is_run_or_unused(folder: RunFolder) -> None:
    """A log and a lease are what a start that failed early leaves behind."""
    left = (LOG_FILE, "leases")
    names = [name for name in folder.storage.names("") if name not in left and not name.startswith(".")]
    if names and "run.json" not in names:
        raise InputError(
            f"{folder.url} is not a run, and already holds {names[0]}. Choose another --run_name."
        )


def _check_folder(
    folder: RunFolder, record: dict[str, Any], config: RunConfig, origin: Origin | None
) -> None:
    """That it holds nothing, or the run that is asked for."""
    if not record:
        check_is_run_or_unused(folder)
        return
    stored_origin, has_steps = Origin.of(record), bool(folder.rollouts.steps())
    trained = bool(stored_origin or record["settings"]["data"]["dataset_mixer_list"])
    if "imported" in record:
        problem = "holds imported traces, which `grpo replay` can train on"
    elif trained != bool(origin or stored_origin or config.data.dataset_mixer_list):
        problem = "cannot hold both training and `grpo eval`"
    elif origin and has_steps and not origin.starts_like(stored_origin):
        problem = "already holds a run that began in another way, or from another run"
    elif not has_steps and (found := {"checkpoints", "exports", "model"} & set(folder.storage.names(""))):
        problem = (
            f"has {min(found)}/ but no rollouts, so it cannot be resumed, and starting again would "
            "overwrite it. Restoring rollouts/ would mend it"
        )
    else:
        return
    raise InputError(f"{folder.url} {problem}. Choose another --run_name.")


def _resumed(setup: RunSetup, record: dict[str, Any]) -> RunSetup:
    config, folder, steps = setup.config, setup.folder, setup.stored_steps
    changes = check_resume(config, setup.inputs, folder)
    if setup.total_steps < steps:
        raise InputError(
            f"{folder.url} has {steps} stored steps, but would have only {setup.total_steps} steps. "
            f"`grpo resume {folder.url}` goes on with its stored length."
        )
    has_model = record.get("model_steps") == setup.total_steps and folder.storage.exists("model/config.json")
    if has_model or (config.objective == "distill" and steps == setup.total_steps):
        # The record must go on describing the model that is there. Only a push is still to be done.
        tracking = config.tracking.model_dump()
        if ignored := [change for name, change in changes.items() if name not in tracking]:
            heading = (
                "The run has finished, so these changes do nothing. For a new run, choose another --run_name."
            )
            logger.warning("\n  ".join([heading, *ignored]))
        return replace(setup, config=folder.stored_config().with_leaves(tracking), is_finished=True)

    if setup.origin and setup.is_replay:
        check_replay_takes(names := changed_settings(folder, config))
        setup = replace(setup, origin=setup.origin.with_changed(set(filter(is_replayed, names))))
    if changes:
        logger.warning("\n  ".join([f"Changed from step {steps} on:", *changes.values()]))
    checkpointed = max(folder.checkpoints.versions(), default=0)
    if checkpointed > len(folder.rollouts.steps()):  # counted again, since a live driver may have gone on
        raise InputError(
            f"{folder.url} has a checkpoint of {checkpointed} steps, but only {steps} are stored."
        )
    return setup


def _pinned(config: RunConfig, inputs: Inputs, folder: RunFolder) -> RunConfig:
    """A copy that means the same from any directory and on any day."""
    if not config.is_grpo:
        total = count_steps(config, inputs.examples) * config.samples_per_step
        config = config.with_leaves({"total_episodes": total})
    return config.with_leaves(
        {
            **config.data.with_absolute_paths().model_dump(),
            "reward_functions": config.rewards.with_absolute_paths().reward_functions,
            "tools": config.tools.with_absolute_paths().tools,
            **{name: code.reference_in(folder.url) for name, code in inputs.custom_code.items()},
            "rollouts_save_path": (traces := config.tracking.rollouts_save_path) and Storage(traces).url,
            "output_dir": folder.url.rpartition("/")[0] or "/",
            "model_name_or_path": inputs.source.name,
            "model_revision": inputs.source.revision,
        }
    )
