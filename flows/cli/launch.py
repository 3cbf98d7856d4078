"""Running a flow from the command line: a Prefect server, a quiet terminal, and a log file."""

import json
import logging
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.objectives import EVAL
from grpo_core.run.branching import changes_to, plan_replay
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import Origin
from grpo_flows.cli.terminal import displayed
from grpo_flows.logs import logged
from grpo_flows.server.launcher import prefect_server
from grpo_tasks.support.early import checked_early

logger = logging.getLogger("grpo")

# By objective, and by name, so that the checks do not wait for their imports.
FLOWS = {
    "grpo": "grpo_flows.train:train",
    "sft": "grpo_flows.supervised:sft",
    "dpo": "grpo_flows.supervised:dpo",
    "distill": "grpo_flows.distill:distill",
    "eval": "grpo_flows.evaluate:evaluate_model",
}


def launch(config: RunConfig) -> None:
    with _launched(config) as folder:
        result = pkgutil.resolve_name(FLOWS[config.objective.name])(config=config)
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
    folder = RunFolder.of(config)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. The same command resumes the run."))
    with logged(folder) as screens, displayed(screens[2]), prefect_server() as wait_for_server:
        logger.info("Checking the model and the data.")
        with checked_early(config, origin):
            import_module("grpo_flows.train")  # which every flow uses, and is slow to import
            wait_for_server()
            yield folder
