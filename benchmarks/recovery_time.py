"""The seconds that a run loses to a killed engine, and then to a killed learner.

    python benchmarks/recovery_time.py quickstart --output_dir lost --checkpoint_state_freq 10

The arguments are those of `grpo train`, for a new run on local disk. Each loss is the time from the kill
until some more steps have been trained, less the usual time of so many steps.
"""

import json
import sys
import time
from pathlib import Path

from grpo_core.config.loading import load_config
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.running import grpo, wait_until

STEPS = 5


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(__doc__)
        return
    words = [*sys.argv[1:], "--total_episodes", str(10**7)]
    recipe = None if words[0].startswith("-") else words[0]
    config = load_config(recipe, words[bool(recipe) :])
    storage, command, trained = RunFolder.of(config).storage, grpo("train", *words, quiet=True), 0

    def seconds_for(steps: int) -> float:
        nonlocal trained
        started, last = time.monotonic(), trained + steps - 1
        ended = command.process.poll
        wait_until(lambda: ended() is not None or "time/total" in MetricsTable(storage).row(last), 1800)
        if ended() is not None:
            sys.exit(f"The run has stopped. See {storage.url_of('train.log')}")
        trained += steps
        return time.monotonic() - started

    try:
        steps = STEPS + config.sampling.async_steps + 1  # past those that were generated before the kill
        seconds_for(steps)
        usual = seconds_for(steps)
        results = {"seconds a step": usual / steps}
        for role, titles in {"engine": ("EngineCore", "EngineActor"), "learner": ("LearnerActor",)}.items():
            next(process for title in titles for process in command.find(title)).kill()
            results[f"seconds lost to the {role}"] = seconds_for(steps) - usual
        print(json.dumps(results, indent=2))
    finally:
        command.kill_all()


if __name__ == "__main__":
    main()
