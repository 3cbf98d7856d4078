"""Where a run stands: its settings and inputs, checked against what its folder already holds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from grpo_core.common.errors import InputError, RunError
from grpo_core.config import RunConfig
from grpo_core.config.defaults import FROM_THE_DATA
from grpo_core.config.naming import default_name, run_name
from grpo_core.config.objectives import EVAL
from grpo_core.data.notes import waiving_new_rules
from grpo_core.data.sources import at_commits, hub_commits
from grpo_core.learner.pretrained import settings_of_adapter
from grpo_core.objectives.base import Objective
from grpo_core.objectives.catalogue import objective_class
from grpo_core.objectives.inputs import Inputs, check_available
from grpo_core.run.branching import check_replay_takes, is_replayed
from grpo_core.run.first_look import look_at_data
from grpo_core.run.format_1 import check_no_earlier_name, with_stored_defaults
from grpo_core.run.resuming import (
    changed_settings,
    check_finished,
    check_fp8_cache,
    check_inheritance,
    check_resume,
)
from grpo_core.run.stored_code import check_stored_steps, remember_as_own
from grpo_core.store.code import reference_to_copy
from grpo_core.store.folder import LOG_FILE, RunFolder
from grpo_core.store.given import given_references, with_given_in
from grpo_core.store.log import Footer
from grpo_core.store.metrics import read_rows
from grpo_core.store.origin import inherited_footers
from grpo_core.store.record import Origin, RunRecord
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
    given: tuple[str, ...] = ()
    """Where the functions and rows that came from Python are, until the run has copied them."""

    @cached_property
    def objective(self) -> Objective:
        return objective_class(self.config, self.origin)(self.config, self.inputs, self.folder, self.origin)

    @property
    def total_steps(self) -> int:
        return self.objective.total_steps


def check_run(
    config: RunConfig,
    origin: Origin | None = None,
    before_loading: Callable[[Origin | None], None] | None = None,
) -> RunSetup:
    """Raises InputError if the run cannot start or resume with these settings. Writes nothing.

    `before_loading` gets the origin of a run that has never finished. It is called between the quick checks
    and those that load the model's libraries.
    """
    check_tracking(config.tracking)
    if not config.run.run_name:
        check_no_earlier_name(config, partial(default_name, config))
    config = config.with_settings({"run_name": run_name(config)})  # before anything that it hashes is pinned
    folder = RunFolder.of(config)
    _check_folder(folder, config, origin)
    record = folder.read_record() or RunRecord()
    origin = origin or record.origin
    # Until its origin has been copied in full, a run counts as new.
    stored_steps = len(folder.rollouts.steps()) if not origin or record.has_inherited else 0
    if objective_class(config, origin).reads_data and not stored_steps:
        check_available(config)
        look_at_data(config)
    if before_loading and record.model_steps is None:
        before_loading(origin)
    if stored_steps:
        return _resumed(config, folder, origin, stored_steps)
    if origin:
        return _branched(config, folder, origin)
    return _loaded(config, folder, None, None, 0)


def _branched(config: RunConfig, folder: RunFolder, origin: Origin) -> RunSetup:
    source = RunFolder(origin.run)
    if origin.kept_steps:
        config = _with_reference(config, source.stored_config())
    setup = _loaded(config, folder, origin, source if origin.kept_steps or origin.replay else None, 0)
    check_stored_steps(config, inherited_footers(origin), source)
    if not origin.replay and setup.total_steps <= origin.kept_steps:
        raise InputError(
            f"The run would have {setup.total_steps} steps, which leaves none after the {origin.kept_steps} "
            f"that the branch keeps. Raise --max_train_steps above {origin.kept_steps}."
        )
    if origin.kept_steps:
        check_inheritance(setup.config, setup.inputs, source, origin.kept_steps)
        if not origin.replay:
            check_fp8_cache(config, source, is_branch=True)
    return setup


def _loaded(
    config: RunConfig, folder: RunFolder, origin: Origin | None, earlier: RunFolder | None, stored_steps: int
) -> RunSetup:
    """`earlier` holds the steps that the run goes on from."""
    objective, at_first_read = objective_class(config, origin), config
    commits: dict[str, str] = {}
    if objective.reads_data:
        began = folder if stored_steps else origin and RunFolder(origin.run)
        commits, at_first_read = _with_commits(config, began.require_record().data_commits if began else {})
    of_adapter = settings_of_adapter(config)
    inputs = objective.load_inputs(
        at_first_read.with_settings(of_adapter), earlier, has_begun=bool(stored_steps)
    )
    remember_as_own(config, inputs.custom_code.values())
    unset = tuple(name for name in FROM_THE_DATA if name in inputs.settled and config.flat()[name] is None)
    config = config.with_settings(config.objective_defaults() | of_adapter | inputs.settled)
    length = objective.length(config, inputs, folder.stored_config() if stored_steps else None)
    pinned = _pinned(config.with_settings(length), inputs, folder)
    given = given_references(config)
    return RunSetup(
        pinned, inputs, folder, origin, stored_steps, unset=unset, data_commits=commits, given=given
    )


@contextmanager
def output_dir_errors(folder: RunFolder) -> Iterator[None]:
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


def _check_folder(folder: RunFolder, config: RunConfig, origin: Origin | None) -> None:
    """That it holds nothing, or the run that is asked for."""
    if not (record := folder.read_record()):
        check_is_run_or_unused(folder)
        return
    has_steps = bool(folder.rollouts.steps())
    if record.imported:
        problem = "holds imported traces, which `grpo replay` can train on"
    elif (record.config.objective is EVAL) != (config.objective is EVAL):
        problem = "cannot hold both training and `grpo eval`"
    elif origin and has_steps and not origin.starts_like(record.origin):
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
    return commits, config.with_settings({name: at_commits(getattr(data, name), commits) for name in mixers})


def _stored_footers(folder: RunFolder) -> list[Footer]:
    # A lost last step leaves no hole among the others. These are read first, since a live driver goes on.
    timed = [row["step"] + 1 for row in read_rows(folder.storage, ["time/total"]) if "time/total" in row]
    trained = max([folder.require_record().model_steps or 0, *folder.checkpoints.versions(), *timed])
    try:
        if len(footers := folder.rollouts.footers()) < trained:
            raise RunError(f"{folder.rollouts.url(len(footers))} is missing, but {trained} steps were done.")
        return footers
    except RunError as error:
        raise InputError(
            f"{folder.url} cannot be resumed: {error}\nRestore that file, or keep the steps before it in a "
            f"branch: `grpo train --from {folder.url} --step N`."
        ) from error


def _with_reference(config: RunConfig, stored: RunConfig) -> RunConfig:
    """The stored steps may need one, though the later steps do not."""
    is_needed = stored.keeps_reference and not config.keeps_reference and config.loss.load_ref_policy is None
    return config.with_settings({"load_ref_policy": True}) if is_needed else config


def _resumed(config: RunConfig, folder: RunFolder, origin: Origin | None, steps: int) -> RunSetup:
    """With what the run settled when it began, unless the user now says otherwise."""
    footers, record, stored = _stored_footers(folder), folder.require_record(), folder.stored_config()
    if record.began_in_format == 1:
        config = with_stored_defaults(config, stored)
    if record.model and not config.model.model_revision:  # its branch on the Hub may have moved on
        config = config.with_settings({"model_revision": record.model.revision})
    if stored.data.dataset_column_is and not config.data.dataset_column_is:
        config = config.with_settings({"dataset_column_is": stored.data.dataset_column_is})
    with waiving_new_rules() if record.began_in_format == 1 else nullcontext():
        setup = _loaded(_with_reference(config, stored), folder, origin, folder, steps)
    check_stored_steps(config, footers, folder)
    config = setup.config
    changes = check_resume(config, setup.inputs, folder)
    if setup.total_steps < steps:
        raise InputError(
            f"{folder.url} has {steps} stored steps, but would have only {setup.total_steps} steps. "
            f"`grpo resume {folder.url}` goes on with its stored length."
        )
    is_solved = record.solved and setup.total_steps <= stored.sizes.steps  # A longer run may try again.
    has_model = (is_solved or record.model_steps == setup.total_steps) and folder.storage.exists(
        "model/config.json"
    )
    if has_model or (not config.objective.trains and steps == setup.total_steps):
        # The record must go on describing the model that is there. Only a push is still to be done.
        tracking = config.tracking.model_dump()
        check_finished(folder, {name: change for name, change in changes.items() if name not in tracking})
        return replace(setup, config=stored.with_settings(tracking), is_finished=True)

    if origin and origin.replay:
        check_replay_takes(names := changed_settings(folder, config))
        setup = replace(setup, origin=origin.with_changed(set(filter(is_replayed, names))))
    if changes:
        logger.warning("\n  ".join([f"Changed from step {steps} on:", *changes.values()]))
    return setup


def _pinned(config: RunConfig, inputs: Inputs, folder: RunFolder) -> RunConfig:
    """A copy that means the same from any directory, on any day and in any later release."""
    config = with_given_in(folder.url, config)
    return config.with_settings(
        {
            **config.data.with_absolute_paths().model_dump(),
            "reward_functions": config.rewards.with_absolute_paths().reward_functions,
            **config.tools.with_absolute_paths().model_dump(include={"tools", "rollout"}),
            **{name: reference_to_copy(code, folder.url) for name, code in inputs.custom_code.items()},
            "rollouts_save_path": (traces := config.tracking.rollouts_save_path) and Storage(traces).url,
            "output_dir": folder.url.rpartition("/")[0] or "/",
            "model_name_or_path": inputs.source.name,
            "model_revision": inputs.source.revision,
        }
    )
