"""Seconds and sampled tokens from the command to a held-out IFEval score, for `grpo train ifeval` and TRL.

    python benchmarks/time_to_reward.py input_data.jsonl --runs ours "ours --skip_tied_prompts" trl

The file is Google's IFEval. TRL takes the recipe's settings, as trl_ifeval.py says. The clock includes
start-up and every evaluation, and each side's first run also fills its compilers' caches. Other flags are
those of `grpo train`. Each evaluation prints a line of JSON, and the last lines compare the runs.
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_core.config.loading import load_config
from grpo_core.store.folder import RunFolder

Point = dict[str, Any]
"""An evaluation: its `score`, and the `steps`, sampled training `tokens` and `seconds` that led to it."""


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


def our_points(folder: RunFolder, known: int) -> Iterator[Point]:
    """Those after the first `known`."""
    for version in folder.evaluations.steps()[known:]:
        tokens = sum(
            folder.rollouts.footer(step).metrics["batch/generated_tokens"] for step in range(version)
        )
        score = folder.evaluations.footer(version).metrics["eval/scores"]
        yield {"steps": version, "score": score, "tokens": int(tokens)}


def trl_points(folder: RunFolder, known: int) -> Iterator[Point]:
    if (path := Path(folder.url, "curve.jsonl")).exists():
        yield from map(json.loads, path.read_text().split("\n")[known:-1])  # the last may be half written


def evaluations(side: str, flags: list[str]) -> Generator[Point, None, None]:
    """Starts a run, and yields each as it comes. Closing this stops the run."""
    folder, known = RunFolder.of(load_config("ifeval", flags=flags)), 0
    program, points = {
        "ours": (["-m", "grpo_flows.cli", "train", "ifeval"], our_points),
        "trl": ([str(Path(__file__).with_name("trl_ifeval.py"))], trl_points),
    }[side]
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *program, *flags], stdout=sys.stderr) as process:
        try:
            while process.returncode is None:
                time.sleep(0.2)
                process.poll()
                for point in points(folder, known):
                    known += 1
                    yield point | {"seconds": round(time.monotonic() - started, 1)}
        finally:
            process.terminate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def summarise(curves: list[list[Point]], target: float) -> dict[str, Any]:
    """A mean is None unless every seed reached the target."""
    firsts = [next((point for point in curve if point["score"] >= target), {}) for curve in curves]
    summary: dict[str, Any] = {"seeds": [curve[0]["seed"] for curve in curves]}
    for name in ("seconds", "steps", "tokens"):
        summary[name] = [first.get(name) for first in firsts]
        summary[f"mean_{name}"] = round(fmean(summary[name]), 1) if all(firsts) else None
    return summary | {f"last_{name}": [curve[-1][name] for curve in curves] for name in ("steps", "score")}


def compare(results: Path, target: float) -> None:
    """Of a run and seed that were tried twice, the later counts."""
    runs: dict[str, dict[int, list[Point]]] = {}
    for point in map(json.loads, results.read_text().splitlines()):
        curves = runs.setdefault(point["run"], {})
        earlier = [one for one in curves.get(point["seed"], []) if one["steps"] < point["steps"]]
        curves[point["seed"]] = [*earlier, point]
    for run, curves in runs.items():
        print(json.dumps({"run": run, "target": target} | summarise(list(curves.values()), target)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target", type=float, default=0.5, help="the share of constraints met")
    parser.add_argument("--held-out", type=int, default=100, help="prompts, from the end of the file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--runs",
        nargs="*",
        default=["ours", "trl"],
        help="each is ours or trl and its own flags, as one word",
    )
    parser.add_argument("--stop-at-target", action="store_true", help="which leaves no final score")
    parser.add_argument(
        "--results", type=Path, help="adds the evaluations to this file, and compares all in it"
    )
    parser.add_argument("--scratch", type=Path, help="keeps the runs' folders here")
    options, given = parser.parse_known_args()
    for side, *own in map(shlex.split, options.runs):  # so that no mistake waits for the runs before it
        if side not in ("ours", "trl"):
            parser.error("each of --runs must begin with ours or trl")
        load_config("ifeval", flags=[*given, *own])
    failures = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.scratch or Path(temporary)).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        (results := options.results or Path(temporary, "results.jsonl")).touch()
        for seed, run in itertools.product(options.seeds, options.runs):
            side, *own = shlex.split(run)
            folder = Path(tempfile.mkdtemp(prefix=f"{side}-{seed}-", dir=scratch))  # so that none is resumed
            flags = [*write_rows(options.data, folder, options.held_out), "--output_dir", str(folder)]
            flags += ["--run_name", "run", "--seed", str(seed), "--eval_on_step_0", "false"]
            flags += ["--checkpoint_state_freq", "-1", *given, *own]
            try:
                with closing(evaluations(side, flags)) as points, results.open("a") as file:
                    for point in points:
                        for output in (sys.stdout, file):
                            print(json.dumps({"run": run, "seed": seed} | point), file=output, flush=True)
                        if options.stop_at_target and point["score"] >= options.target:
                            break
            except subprocess.CalledProcessError:
                failures.append(f"{run} with seed {seed}")
        compare(results, options.target)
    if failures:
        raise SystemExit(f"These runs failed, as they say above: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
