"""Whether running ahead costs accuracy: the quick start with `async_steps` 4 and 0, over three seeds.

    python benchmarks/async_learning.py --at_once 6 --vllm_enforce_eager --compile_model false

Other flags are those of `grpo train`. The learning rate falls to 0 over the run, so that it levels off.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import fmean

from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

SEEDS, SAMPLES_PER_STEP, EVALUATIONS = (1, 2, 3), 32, 4


def accuracies(output: str, seed: int, lag: int, steps: int, flags: list[str]) -> list[float]:
    """On held-out prompts, after each quarter of the run that it reaches."""
    name, every = f"seed{seed}-async{lag}", steps // EVALUATIONS
    settings = {"output_dir": output, "run_name": name, "seed": seed, "async_steps": lag}
    settings |= {"total_episodes": steps * SAMPLES_PER_STEP, "lr_scheduler_type": "linear"}
    settings |= {"local_eval_every": every, "eval_on_step_0": False, "eval_pass_at_k": 8}
    own = [f"--{flag}={value}" for flag, value in (settings | {"checkpoint_state_freq": -1}).items()]
    command = [sys.executable, "-m", "grpo_flows.cli", "train", "quickstart", *own, *flags]
    done = subprocess.run(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True)
    table = MetricsTable(RunFolder(f"{output}/{name}").storage)
    rows = map(table.row, (*range(every, steps, every), steps))
    found = [row["eval/pass_at_1"] for row in rows if "eval/pass_at_1" in row]
    if done.returncode or not found:
        raise SystemExit(done.stderr)
    print(json.dumps({"seed": seed, "async_steps": lag, "accuracy": found}), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--async_steps", type=int, nargs="+", default=[0, 4], help="the values to compare")
    parser.add_argument("--at_once", type=int, default=1, help="runs side by side; each takes 6 GiB of a GPU")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as output, ThreadPoolExecutor(options.at_once) as pool:
        lags = sorted(set(options.async_steps))
        runs = {
            run: pool.submit(accuracies, output, *run, options.steps, flags) for run in product(SEEDS, lags)
        }
        means = {lag: fmean(runs[seed, lag].result()[-1] for seed in SEEDS) for lag in lags}
    print(json.dumps({"mean_final_accuracy_by_async_steps": means}))


if __name__ == "__main__":
    main()
