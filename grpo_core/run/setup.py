"""Where a run stands: its settings and inputs, checked against what its folder already holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.defaults import FROM_THE_DATA
from grpo_core.data.sources import at_commits, hub_commits
from grpo_core.errors import InputError, RunError
from grpo_core.run.changes import changed_settings, check_finished, check_inheritance, check_resume
from grpo_core.run.deriving import check_replay_takes, is_replayed
from grpo_core.run.inputs import Inputs, check_inputs, check_replay_inputs
from grpo_core.run.lessons import count_steps
from grpo_core.run.limits import count_episodes
from grpo_core.run.migration import check_no_earlier_name, with_stored_defaults
from grpo_core.run.origin import Origin
from grpo_core.run.stored_code import check_stored_steps, remember_as_own
from grpo_core.store.folder import LOG_FILE, RunFolder
from grpo_core.store.log import Footer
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
    unset: tuple[str, ...] = ()
    """Those of `FROM_THE_DATA` that the user left unset."""
    data_commits: dict[str, str] = field(default_factory=dict)
    """Of each source that is on the Hub, by its name."""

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
    if not config.run.run_name:
        check_no_earlier_name(config, config.name_for)
    config = config.with_leaves({"run_name": config.name})  # before anything that it hashes is pinned
    folder = RunFolder.of(config)
    record = folder.read_record() or {}
    _check_folder(folder, record, config, origin)
    origin = origin or Origin.of(record)
    # Until its origin has been copied in full, a run counts as new.
    stored_steps = len(folder.rollouts.steps()) if not origin or record.get("has_inherited") else 0
    footers = _stored_footers(folder) if stored_steps else []
    earlier = folder if stored_steps else origin.source if origin and origin.kept_steps else None
    stored = earlier.stored_config() if earlier else None
    if stored and stored_steps:
        config = _going_on(config, stored, record)
    if (
        stored
        and stored.keeps_reference
        and not config.keeps_reference
        and config.loss.load_ref_policy is None
    ):
        config = config.with_leaves({"load_ref_policy": True})  # the stored steps may need it

    commits: dict[str, str] = {}
    if origin and origin.replay:
        inputs = check_replay_inputs(config, folder if stored_steps else origin.source)
    else:
        began = record if stored_steps else origin.source.require_record() if origin else {}
        commits, at_first_read = _with_commits(config, began.get("data_commits", {}))
        inputs = check_inputs(at_first_read, bool(stored_steps), stored.prompt_length if stored else 0)
    remember_as_own(config, inputs.custom_code.values())
    check_stored_steps(config, footers, folder)
    if origin and not stored_steps:
        check_stored_steps(config, origin.footers(), origin.source)
    unset = tuple(name for name in FROM_THE_DATA if name in inputs.settled and config.leaves()[name] is None)
    pinned = _pinned(config, inputs, folder, stored if stored_steps else None)
    setup = RunSetup(pinned, inputs, folder, origin, stored_steps, unset=unset, data_commits=commits)
    if stored_steps:
        return _resumed(setup, record)
    if origin and not origin.replay and setup.total_steps <= origin.kept_steps:
        raise InputError(
            f"The run would have {setup.total_steps} steps, which leaves none after the {origin.kept_steps} "
            f"that the branch keeps. Raise --max_train_steps above {origin.kept_steps}."
        )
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


def _with_commits(config: RunConfig, first_read: dict[str, str]) -> tuple[dict[str, str], RunConfig]:
    """A data set on the Hub may have moved on since the run, or the one that it branches from, began."""
    data, mixers = config.data, ("dataset_mixer_list", "dataset_mixer_eval_list")
    commits = hub_commits([*data.sources("train"), *data.sources("eval")], first_read)
    return commits, config.with_leaves({name: at_commits(getattr(data, name), commits) for name in mixers})


def _stored_footers(folder: RunFolder) -> list[Footer]:
    try:
        return folder.rollouts.footers()
    except RunError as error:
        raise InputError(
            f"{folder.url} cannot be resumed: {error}\nRestore that file, or keep the steps before it in a "
            f"branch: `grpo train --from {folder.url} --step N`."
        ) from error


def _going_on(config: RunConfig, stored: RunConfig, record: dict[str, Any]) -> RunConfig:
    """With what the run settled when it began, unless the user now says otherwise."""
    if record.get("began_in_format") == 1:
        config = with_stored_defaults(config, stored)
    # The branch may have moved on since the run began.
    return config.with_leaves({"model_revision": config.model.model_revision or record["model"]["revision"]})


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
        check_finished(folder, {name: change for name, change in changes.items() if name not in tracking})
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


def _pinned(config: RunConfig, inputs: Inputs, folder: RunFolder, stored: RunConfig | None) -> RunConfig:
    """A copy that means the same from any directory, on any day and in any later release."""
    config = config.with_leaves(config.objective_defaults() | inputs.settled)
    length: dict[str, int | None]
    if config.is_grpo:  # One setting holds the length, so a resume can change it by any of the three.
        length = {"total_episodes": count_episodes(config, len(inputs.prompts))}
        length |= {"num_train_epochs": None, "max_train_steps": None}
    elif stored and _lesson_length(stored) == _lesson_length(config):
        length = {"total_episodes": stored.run.total_episodes}
    else:
        length = {"total_episodes": count_steps(config, inputs.examples) * config.samples_per_step}
    return config.with_leaves(
        {
            **length,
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


def _lesson_length(config: RunConfig) -> tuple[int, int | None]:
    return config.supervised.num_train_epochs or 1, config.supervised.max_train_steps
