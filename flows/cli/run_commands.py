"""The commands that start a flow. Each reads its settings before Prefect is imported, to fail quickly."""

import logging

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import REQUIRED_TO_TRAIN, load_config, load_for
from grpo_core.config.naming import run_url
from grpo_core.config.objectives import EVAL
from grpo_flows.cli.options import DRY_RUN, Options, take_subject

logger = logging.getLogger("grpo")


def train(recipe: str | None, flags: list[str]) -> None:
    options = _with_dry_run("train")
    options.add_argument("--from", dest="source")
    options.add_argument("--step", type=int)
    own, flags = options.parse_known_args(flags)
    if own.source is not None:
        _branch(own.source, own.step, recipe, flags, own.dry_run)
    elif own.step is not None:
        raise InputError("--step needs --from RUN: it says where to branch from that run.")
    else:
        _start(load_config(recipe, flags, required=REQUIRED_TO_TRAIN), own.dry_run)


def supervised(objective: str, recipe: str | None, flags: list[str]) -> None:
    own, flags = _with_dry_run(objective).parse_known_args(flags)
    _start(load_for(objective, recipe, flags), own.dry_run)


def resume(run: str, flags: list[str]) -> None:
    from grpo_core.run.stored_code import check_stored_settings
    from grpo_core.store.folder import RunFolder

    own, flags = _with_dry_run("resume").parse_known_args(flags)
    folder = RunFolder(run)
    if folder.require_record().imported:
        raise InputError(f"{run} holds imported traces. To train on them, run `grpo replay`.")
    stored = folder.config_to_resume()
    if stored.objective is EVAL:
        raise InputError(f"{run} holds an evaluation. To repeat it, run `grpo eval` again.")
    config = load_config(None, flags, base=stored)
    if run_url(config) != run_url(stored):
        raise InputError("--run_name and --output_dir cannot be changed by `grpo resume`: RUN gives both.")
    check_stored_settings(config, stored, folder)
    for name in folder.require_record().had_credentials:
        if name != "output_dir" and config.flat()[name] == stored.flat()[name]:
            logger.warning(
                f"The run keeps no password or signature. If --{name} needs one, give its link again."
            )
    _start(config, own.dry_run)


def replay(run: str, flags: list[str]) -> None:
    options = Options("replay")
    for name in ("first_step", "last_step", "checkpoint"):
        options.add_argument(f"--{name}", type=int)
    options.add_argument("--rescored")
    choices, flags = options.parse_known_args(flags)
    from grpo_flows.cli.launch import launch_replay

    launch_replay(run, flags, **vars(choices))


def evaluate(model: str, flags: list[str]) -> None:
    recipe = take_subject(flags)
    config = load_config(recipe, flags, overrides={"model_name_or_path": model})
    from grpo_flows.cli.launch import launch_evaluation

    launch_evaluation(config)


def _with_dry_run(command: str) -> Options:
    options = Options(command)
    options.add_argument(*DRY_RUN, action="store_true")
    return options


def _start(config: RunConfig, is_dry: bool) -> None:
    if is_dry:
        from grpo_flows.cli.dry_run import dry_run

        dry_run(config)
    else:
        from grpo_flows.cli.launch import launch_training

        launch_training(config)


def _branch(source: str, step: int | None, recipe: str | None, flags: list[str], is_dry: bool) -> None:
    from grpo_core.run.branching import changes_to, plan_branch

    changes = changes_to(source, recipe, flags)
    config, origin = plan_branch(source, step, changes)
    if is_dry:
        from grpo_flows.cli.dry_run import dry_run

        dry_run(config, origin)
    else:
        from grpo_flows.cli.launch import launch_branch

        launch_branch(config, origin, changes)
