"""The settings and origin of a branch or a replay, from a stored run and what the user changes."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.loading import REQUIRED_TO_TRAIN, given_settings, load_config, load_to_continue
from grpo_core.config.naming import learning_identity, short_hash
from grpo_core.config.objectives import GRPO
from grpo_core.config.settings import all_settings
from grpo_core.run.format_1 import check_no_earlier_name
from grpo_core.run.stored_code import check_stored_settings
from grpo_core.store.folder import RunFolder
from grpo_core.store.given import with_given_in
from grpo_core.store.record import Origin, Replay

logger = logging.getLogger("grpo")

# A replay stores these with each step. The other sections that it takes only say where and how it runs.
REPLAYED_SECTIONS = ("model", "loss", "optimizer")
_RUNNING_SECTIONS = ("run", "checkpoints", "learners", "cluster", "tracking")
_FOR_RESCORE = ("rewards", "filters")
_NOT_IN_TRACES = ("learning_rate", "lr_scheduler_type", "loss_fn", "beta", "temperature")


def changes_to(
    url: str, recipe: str | None = None, flags: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    return given_settings(recipe, flags, overrides=overrides, base=RunFolder(url).stored_config())


def plan_training(
    recipe: str | None,
    overrides: Mapping[str, Any] | None,
    config: RunConfig | None,
    from_run: str | None,
    step: int | None,
) -> tuple[RunConfig, Origin | None]:
    if from_run is not None:
        return plan_branch(from_run, step, changes_to(from_run, recipe, overrides=overrides))
    if step is not None:
        raise InputError("step needs from_run: it says where to branch from that run.")
    # A replay of imported traces has no data set, and may yet be resumed.
    record = config and RunFolder.of(config).read_record()
    required = () if record and record.origin else REQUIRED_TO_TRAIN
    config = load_config(recipe, overrides=overrides, base=config, required=required)
    if config.objective is not GRPO:
        raise InputError(
            f"These settings are for the flow {config.objective.name}, and this one is for GRPO."
        )
    return config, None


def plan_branch(url: str, step: int | None, changes: Mapping[str, Any]) -> tuple[RunConfig, Origin]:
    """`changes` are settings by their full names. With no `step`, all stored steps are kept."""
    source = RunFolder(url)
    base, stored = _base(source, source.config_to_resume(), changes), _stored_steps(source)
    kept = _within("--step", step, stored, 0, stored)
    load = partial(load_to_continue, base) if kept else partial(load_config, base=base)
    config = load(overrides=changes, required=REQUIRED_TO_TRAIN)
    name_for = partial(_name, config, f"from{kept}", source)
    named = config.with_settings({"run_name": name_for(learning_identity(config))})
    if not config.run.run_name:
        check_no_earlier_name(named, name_for)
    check_stored_settings(named, base, source)
    return named, Origin(source.url, source.identity(), kept)


def plan_replay(
    url: str,
    changes: Mapping[str, Any],
    first_step: int | None = None,
    last_step: int | None = None,
    checkpoint: int | None = None,
    rescored: str | None = None,
) -> tuple[RunConfig, Origin]:
    """Trains on `first_step` to `last_step`, from the source's weights after `checkpoint` steps."""
    source = RunFolder(url)
    base, stored = _base(source, source.stored_config(), changes), _stored_steps(source)
    check_replay_takes(changes)
    config = load_config(overrides=changes, base=base, required=("model_name_or_path",))

    end = stored - 1
    if rescored is not None:
        if rescored not in (names := source.storage.names("rescored")):
            known = ", ".join(names) or "none"
            raise InputError(f"--rescored {rescored}: no rescore has that name. Those stored: {known}.")
        done = set(source.rescored(rescored).steps())
        end = max(done, default=-1)
    first = _within("--first_step", first_step, 0, 0, stored - 1)
    last = _within("--last_step", last_step, max(end, first), first, stored - 1)
    if rescored is not None and (missing := set(range(first, last + 1)) - done):
        raise InputError(f"The rescore {rescored} lacks step {min(missing)}. Run `grpo rescore` again.")
    if rescored is not None:  # so that a later rescore or branch starts from the rewards that were trained on
        scored = source.rescored(rescored).footer(last).config
        scored = with_given_in(source.url, scored).with_settings(source.permissions())
        rewards = {name: getattr(scored, name) for name in _FOR_RESCORE}
        config, base = config.model_copy(update=rewards), base.model_copy(update=rewards)
    kept = _within("--checkpoint", checkpoint, 0 if "model_name_or_path" in changes else first, 0, stored)
    if (steps := kept + last + 1 - first) > config.sizes.steps:
        raise InputError(
            f"The replay would have {steps} steps, but the learning rate's schedule has only "
            f"{config.sizes.steps}. Raise --total_episodes to {steps * config.sizes.samples_per_step}."
        )

    changed = {name for name in changes if is_replayed(name)}
    is_off_policy = changed or rescored or kept != first
    is_corrected = config.loss.use_rho_correction or config.loss.use_vllm_logprobs
    if is_off_policy and not is_corrected and "use_rho_correction" not in changes:
        logger.info("The samples are off-policy for this replay, so use_rho_correction is turned on.")
        config, changed = config.with_settings({"use_rho_correction": True}), changed | {"use_rho_correction"}
    settings = config.flat()
    choices = [first, last_step, kept, rescored, {name: settings[name] for name in changed}]
    config = config.with_settings({"run_name": _name(config, "replay", source, in_strings(choices))})
    check_stored_settings(config, base, source)
    replay = Replay(first, last, rescored, tuple(sorted(changed)), source.require_record().holds_traces)
    if replay.of_traces:
        shown = ", ".join(f"{name} {settings[name]}" for name in _NOT_IN_TRACES)
        logger.info("Traces hold no settings. This replay uses %s.", shown)
    return config, Origin(source.url, source.identity(), kept, replay)


def is_replayed(name: str) -> bool:
    return name == "total_episodes" or all_settings()[name].section in REPLAYED_SECTIONS


def check_replay_takes(names: Mapping[str, Any]) -> None:
    problems = []
    for name in names:
        if (section := all_settings()[name].section) in _FOR_RESCORE:
            problems.append(f"--{name}: apply it with `grpo rescore`, and replay that with --rescored NAME")
        elif section not in (*REPLAYED_SECTIONS, *_RUNNING_SECTIONS) or name == "seed":
            problems.append(f"--{name}: a replay generates nothing, so this would change nothing")
    if problems:
        raise InputError("\n".join(problems))


def _base(source: RunFolder, stored: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    """The new run must not land in the source's folder, or in its place on the Hub."""
    source.require_sampled("branch from or replay")
    if changes.get("objective", GRPO.name) != GRPO.name:
        raise InputError("--objective cannot be changed by a branch or a replay.")
    fresh: dict[str, Any] = dict.fromkeys(("run_name", "hf_repo_id", "hf_repo_revision"))
    if "model_name_or_path" in changes:
        fresh["model_revision"] = None
    return stored.with_settings(fresh | {"push_to_hub": False})


def _stored_steps(source: RunFolder) -> int:
    steps = source.rollouts.steps()
    if not steps:
        raise InputError(f"{source.url} has no stored steps.")
    if missing := set(range(len(steps))) - set(steps):
        logger.warning("%s is missing, so later steps cannot be used.", source.rollouts.url(min(missing)))
    return min(missing, default=len(steps))


def _within(flag: str, value: int | None, default: int, least: int, most: int) -> int:
    if value is not None and not least <= value <= most:
        raise InputError(f"{flag} {value} is outside what the run has stored: give {least} to {most}.")
    return default if value is None else value


def _name(config: RunConfig, kind: str, source: RunFolder, choices: object) -> str:
    """The same command gets the same name, and so resumes."""
    identity = [source.url.rpartition("/")[2], source.require_record().start_time, config.run.seed, choices]
    return config.run.run_name or f"{config.exp_name}__{kind}__{short_hash(identity)}"
