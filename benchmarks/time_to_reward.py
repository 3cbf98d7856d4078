"""Seconds from the command to a held-out IFEval score, for `grpo train ifeval` and for TRL.

    python benchmarks/time_to_reward.py input_data.jsonl --target 0.5

The file is Google's IFEval. TRL takes the recipe's model, prompts, rate, batch, loss and verifier. The clock
includes start-up and every evaluation. Other flags are those of `grpo train`. Each run prints a line of JSON.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_core.config.loading import load_config
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

Curve = list[tuple[float, float]]  # seconds, and the held-out score


def write_rows(source: Path, scratch: Path, held_out: int) -> list[str]:
    """Returns the flags that name them."""
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "ground_truth": json.dumps(
                [{"instruction_id": row["instruction_id_list"], "kwargs": row["kwargs"]}]
            ),
        }
        for row in map(json.loads, source.read_text().splitlines())
    ]
    flags = []
    for setting, part in (
        ("dataset_mixer_list", rows[:-held_out]),
        ("dataset_mixer_eval_list", rows[-held_out:]),
    ):
        (path := scratch / f"{setting}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        flags += [f"--{setting}", str(path), "1.0", f"--{setting}_splits", "train"]
    return flags


def run_ours(flags: list[str]) -> Curve:
    config, started, curve = load_config("ifeval", flags=flags), time.monotonic(), Curve()
    every, last = config.evaluation.local_eval_every, config.sizes.steps
    due = [*range(every, last, every), last]
    command = [sys.executable, "-m", "grpo_flows.cli", "train", "ifeval", *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while len(curve) < len(due):
            has_ended = process.poll() is not None
            if "eval/scores" in (row := MetricsTable(RunFolder.of(config).storage).row(due[len(curve)])):
                curve.append((time.monotonic() - started, row["eval/scores"]))
            elif has_ended:
                raise SystemExit("The run failed, as it says above.")
            time.sleep(0.2)
    return curve


def run_trl(flags: list[str], scratch: Path) -> Curve:
    started, result = time.monotonic(), scratch / "trl.json"  # this clock is the same in every process
    command = [sys.executable, Path(__file__).with_name("trl_ifeval.py"), result, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [(moment - started, score) for moment, score in json.loads(result.read_text())]


def summarise(curves: list[Curve], target: float) -> dict[str, Any]:
    """The mean time is None unless every seed reached the target."""
    times = [next((seconds for seconds, score in curve if score >= target), None) for curve in curves]
    mean = None if None in times else fmean(filter(None, times))
    return {"seconds": times, "mean_seconds": mean, "mean_final_score": fmean(c[-1][1] for c in curves)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target", type=float, default=0.5, help="the share of constraints met")
    parser.add_argument("--held-out", type=int, default=100, help="prompts, from the end of the file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", nargs="+", choices=["ours", "trl"], default=["ours", "trl"])
    options, given = parser.parse_known_args()
    curves: dict[str, list[Curve]] = {run: [] for run in options.runs}
    with tempfile.TemporaryDirectory() as folder:
        shared = [*write_rows(options.data, Path(folder), options.held_out), "--output_dir", folder]
        shared += ["--eval_on_step_0", "false", "--checkpoint_state_freq", "-1", *given]
        for seed in options.seeds:
            for run, done in curves.items():
                flags = [*shared, "--seed", str(seed), "--run_name", f"{run}-{seed}"]
                done.append(run_ours(flags) if run == "ours" else run_trl(flags, Path(folder)))
                print(json.dumps({"run": run, "seed": seed, "curve": done[-1]}), flush=True)
    print(json.dumps({run: summarise(done, options.target) for run, done in curves.items()}))


if __name__ == "__main__":
    main()
