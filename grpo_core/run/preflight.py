"""All that is checked at a start. Beyond `check_run`, that is what costs a request or runs a reward."""

import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.planning.advice import FreeDisk, disk_remedies, with_advice
from grpo_core.planning.hardware import GIB
from grpo_core.planning.needs import disk_needs
from grpo_core.rewards.trial import function_failures, judge_failures
from grpo_core.run.setup import RunSetup, check_run
from grpo_core.store.record import Origin
from grpo_core.tracking.hub import check_token

logger = logging.getLogger("grpo")

TRIAL_SECONDS = 10.0


def preflight(setup: RunSetup) -> None:
    """After `check_start`. Raises InputError. A trial that fails need not stop a run, so it only warns."""
    check_disk(setup)
    # A resume's reward functions have already scored real responses.
    for failure in trial_failures(setup, TRIAL_SECONDS, with_functions=not setup.stored_steps):
        logger.warning(failure)


def check_start(
    config: RunConfig, origin: Origin | None, before_loading: Callable[[Origin | None], None] | None = None
) -> RunSetup:
    for warning in config.data.warnings():
        logger.warning(warning)
    if config.tracking.push_to_hub:
        check_token()
    return check_run(config, origin, before_loading)


def check_disk(setup: RunSetup) -> None:
    """Only a run that could save no checkpoint is refused, since it may need less than the most."""
    storage, steps = setup.folder.storage, setup.total_steps - setup.stored_steps
    if setup.is_finished or not storage.is_local:
        return
    folder = Path(storage.url)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    free += sum(storage.sizes("checkpoints").values())  # new ones take their place
    disk = disk_needs(setup.config, shape := setup.inputs.shape, steps)
    if disk.in_output_dir > free:
        shortage = with_advice(
            f"The run may write {disk.in_output_dir / GIB:,.1f} GiB, with {disk.checkpoint / GIB:,.1f} in a "
            f"checkpoint, and the disk of --output_dir has {free / GIB:,.1f} free.",
            disk_remedies(
                setup.config, FreeDisk(free, lambda run: disk_needs(run, shape, steps).in_output_dir)
            ),
        )
        if disk.checkpoint > free:
            raise InputError(shortage)
        logger.warning(shortage)


def trial_failures(setup: RunSetup, max_seconds: float, with_functions: bool = True) -> list[str]:
    if setup.stored_steps and setup.stored_steps >= setup.total_steps:
        return []
    inputs = setup.inputs
    failures = judge_failures(inputs.scoring, max_seconds)
    if inputs.prompts and with_functions:
        group_size = setup.config.sampling.num_samples_per_prompt_rollout
        failures += function_failures(inputs.scoring, inputs.prompts[0], group_size, max_seconds)
    return failures


def check_outputs_last(config: RunConfig, under_worker: bool) -> None:
    """Refuses a place to write to that would be gone when the run ends."""
    places = {"output_dir": config.run.output_dir, "rollouts_save_path": config.tracking.rollouts_save_path}
    for name, url in places.items():
        # The last link of an fsspec chain, as in simplecache::file://runs, is where the files go.
        path = re.sub(r"^(file|local):(//)?", "", (url or "/").rpartition("::")[2])
        if path.startswith("memory://"):
            reason = "is in the memory of one process, and goes with it"
        elif under_worker and "://" not in path and not os.path.isabs(os.path.expanduser(path)):
            reason = "is relative, and a worker deletes its working folder after each run"
        else:
            continue
        raise InputError(f"{name} {url!r} {reason}. Give an absolute path or the URL of a store.")
