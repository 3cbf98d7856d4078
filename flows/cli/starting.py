"""From a command's words to a run's settings, and on to a launch or a dry run.

The imports wait until the settings have been read, so that a mistake in them shows before Prefect is loaded.
"""

import logging
import os
from collections.abc import Sequence
from typing import Literal

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import REQUIRED_TO_TRAIN, load_config, load_to_continue
from grpo_core.config.naming import run_url
from grpo_core.config.objectives import EVAL

logger = logging.getLogger("grpo")


def start(config: RunConfig, is_dry: bool = False) -> None:
    if is_dry:
        from grpo_flows.cli.dry_run import dry_run

        dry_run(config)
    else:
        from grpo_flows.cli.launch import launch

        launch(config)


def start_training(recipe: str | None, flags: Sequence[str], is_dry: bool) -> None:
    config = load_config(recipe, flags, required=REQUIRED_TO_TRAIN)
    if config.objective is EVAL:
        _start_evaluation(config, is_dry)
    else:
        start(config, is_dry)


def start_branch(
    source: str, step: int | None, recipe: str | None, flags: Sequence[str], is_dry: bool
) -> None:
    from grpo_core.run.branching import changes_to, plan_branch

    changes = changes_to(source, recipe, flags)
    config, origin = plan_branch(source, step, changes)
    if is_dry:
        from grpo_flows.cli.dry_run import dry_run

        dry_run(config, origin)
    else:
        from grpo_flows.cli.launch import launch_branch

        launch_branch(config, origin, changes)


def resume_run(url: str, flags: Sequence[str], is_dry: bool) -> None:
    from grpo_core.run.stored_code import check_stored_settings
    from grpo_core.store.folder import RunFolder

    folder = RunFolder(url)
    record = folder.require_record()
    if record.imported:
        raise InputError(f"{url} holds imported traces. To train on them, run `grpo replay`.")
    stored = folder.config_to_resume()
    if stored.objective is EVAL:
        raise InputError(f"{url} holds an evaluation. To repeat it, run `grpo eval` again.")
    config = load_to_continue(stored, flags)
    if run_url(config) != run_url(stored):
        raise InputError("--run_name and --output_dir cannot be changed by `grpo resume`: RUN gives both.")
    check_stored_settings(config, stored, folder)
    for name in record.had_credentials:
        if name != "output_dir" and config.flat()[name] == stored.flat()[name]:
            logger.warning(
                f"The run keeps no password or signature. If --{name} needs one, give its link again."
            )
    start(config, is_dry)


def evaluate_model_or_run(
    model: str, step: int | Literal["best"] | None, recipe: str | None, flags: Sequence[str]
) -> None:
    from grpo_core.store.folder import RunFolder

    is_run = not os.path.isfile(model) and RunFolder(model).storage.exists("run.json")
    if step is None and not is_run:
        return _start_evaluation(load_config(recipe, flags, overrides={"model_name_or_path": model}))
    from grpo_flows.cli.evaluate import evaluation_of_run

    with evaluation_of_run(RunFolder(model), step, recipe, flags) as config:
        _start_evaluation(config)


def _start_evaluation(config: RunConfig, is_dry: bool = False) -> None:
    from grpo_core.run.evaluation import for_evaluation

    start(for_evaluation(config), is_dry)
