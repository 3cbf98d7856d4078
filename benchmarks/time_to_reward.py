"""Seconds and sampled tokens from the command to a held-out IFEval score, for `grpo train ifeval` and TRL.

    python benchmarks/time_to_reward.py input_data.jsonl --runs ours "ours --skip_tied_prompts" trl

The file is Google's IFEval. TRL takes the recipe's settings, as trl_ifeval.py says. The clock includes
start-up and every evaluation, and each side's first run in a scratch folder also fills its caches. Other
flags are those of `grpo train`. Each evaluation prints a line of JSON, and the last lines compare the runs.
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
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from sides import own_caches

from grpo_core.common.errors import GrpoError, InputError
from grpo_core.config.loading import load_config
from grpo_core.data.readers import read_rows
from grpo_core.models.source import ModelSource
from grpo_core.store.folder import RunFolder

Row = dict[str, Any]
Point = dict[str, Any]
"""An evaluation: its `score`, and the `steps`, sampled training `tokens` and `seconds` that led to it."""
Attempt = dict[str, Any]
"""The `curve` of one `run` and `seed`, under the `setup` that all runs share."""

CONDITIONS = ("seed", "cold", "gpu")  # two runs have a ratio only if these are the same
DEFAULT_FLAGS = ["--eval_on_step_0", "false", "--local_eval_every", "5", "--checkpoint_state_freq", "-1"]
# Those that trl_ifeval.py passes on.
TRL_SETTINGS = {"model_name_or_path", "total_episodes", "local_eval_every", "eval_pass_at_k", "temperature"}
TRL_SETTINGS |= {"num_unique_prompts_rollout", "num_samples_per_prompt_rollout", "response_length"}
TRL_SETTINGS |= {"learning_rate", "lr_scheduler_type", "warmup_ratio", "weight_decay", "max_grad_norm"}
TRL_SETTINGS |= {"clip_lower", "clip_higher", "vllm_gpu_memory_utilization"}


def ifeval_rows(source: Path) -> list[Row]:
    """In the form that both trainers read."""
    rows = []
    for row in read_rows(str(source)):
        try:
            prompt, names, arguments = itemgetter("prompt", "instruction_id_list", "kwargs")(row.values)
        except KeyError as error:
            raise InputError(f"{row.where} is not a row of IFEval: it lacks {error}.") from error
        truth = json.dumps([{"instruction_id": names, "kwargs": arguments}])
        rows.append({"prompt": [{"role": "user", "content": prompt}], "ground_truth": truth})
    return rows


def write_rows(rows: list[Row], scratch: Path, held_out: int) -> list[str]:
    """Returns the flags that name them."""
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


def evaluations(side: str, flags: list[str], env: dict[str, str]) -> Generator[Point, None, None]:
    """Starts a run, and yields each as it comes. Closing this stops the run."""
    folder, known = RunFolder.of(load_config("ifeval", flags=flags)), 0
    program, points = {
        "ours": (["-m", "grpo_flows.cli", "train", "ifeval"], our_points),
        "trl": ([str(Path(__file__).with_name("trl_ifeval.py"))], trl_points),
    }[side]
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *program, *flags], env=env, stdout=sys.stderr) as process:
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


def summarise(attempts: list[Attempt], target: float) -> dict[str, Any]:
    """A mean is None unless every seed has the figure."""
    firsts = [next((point for point in one["curve"] if point["score"] >= target), {}) for one in attempts]
    figures = {name: [first.get(name) for first in firsts] for name in ("seconds", "steps", "tokens")}
    curves = [[point["score"] for point in one["curve"] if one["is_whole"]] for one in attempts]
    figures["final_score"] = [scores[-1] if scores else None for scores in curves]
    # One evaluation is noisy, so this says more of how much a step teaches.
    figures["score_throughout"] = [fmean(scores) if scores else None for scores in curves]
    means = {f"mean_{name}": None if None in own else round(fmean(own), 3) for name, own in figures.items()}
    return {name: [attempt[name] for attempt in attempts] for name in CONDITIONS} | figures | means


def compare(attempts: list[Attempt], setup: dict[str, Any], target: float) -> list[dict[str, Any]]:
    """Those that had this `setup`. Of a run and seed that were tried twice, the later counts."""
    runs: dict[str, dict[int, Attempt]] = {}
    for attempt in attempts:
        if attempt["setup"] == setup:
            runs.setdefault(attempt["run"], {})[attempt["seed"]] = attempt
    summaries = {run: summarise([seeds[n] for n in sorted(seeds)], target) for run, seeds in runs.items()}
    trl = summaries.get("trl", {})
    for summary in summaries.values():
        is_alike = all(summary[name] == trl.get(name) for name in CONDITIONS)
        if is_alike and summary["mean_seconds"] and trl["mean_seconds"]:
            summary["share_of_trl_time"] = round(summary["mean_seconds"] / trl["mean_seconds"], 3)
    return [{"run": run, "target": target} | summary for run, summary in summaries.items()]


def ignored_by_trl(flags: list[str]) -> list[str]:
    plain, given = (load_config("ifeval", flags=[*DEFAULT_FLAGS, *own]).flat() for own in ([], flags))
    return [name for name, value in given.items() if value != plain[name] and name not in TRL_SETTINGS]


def prepare(run: str, given: list[str]) -> None:
    """So that no mistake waits for the runs before it, and no clock counts the model's download."""
    side, *own = shlex.split(run) or [""]
    if side not in ("ours", "trl"):
        raise InputError("Each of --runs must begin with ours or trl.")
    config = load_config("ifeval", flags=[*DEFAULT_FLAGS, *given, *own])
    if config.evaluation.local_eval_every < 1:
        raise InputError("--local_eval_every must be at least 1, since the evaluations are what is timed.")
    if side == "trl" and (ignored := ignored_by_trl([*given, *own])):
        raise InputError(f"TRL would not follow --{ignored[0]}. Give it to ours alone, in --runs.")
    ModelSource(config.model.model_name_or_path, config.model.model_revision).own_folder(weights=True)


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
    parser.add_argument("--results", type=Path, help="adds the runs to this file, and compares all in it")
    parser.add_argument("--scratch", type=Path, help="keeps the runs' folders and the caches here")
    options, given = parser.parse_known_args()
    try:
        rows = ifeval_rows(options.data)
        if not 0 < options.held_out < len(rows):
            raise InputError(f"--held-out must be above 0, and below the file's {len(rows)} rows.")
        for run in options.runs:
            prepare(run, given)
    except (GrpoError, OSError) as error:
        parser.error(str(error))
    data = sha256(json.dumps(rows).encode()).hexdigest()[:12]
    setup = {"flags": given, "data": data, "held_out": options.held_out}
    failures = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.scratch or Path(temporary)).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        (results := options.results or Path(temporary, "results.jsonl")).touch()
        for seed, run in itertools.product(options.seeds, options.runs):
            side, *own = shlex.split(run)
            folder = Path(tempfile.mkdtemp(prefix=f"{side}-{seed}-", dir=scratch))  # so that none is resumed
            flags = [*write_rows(rows, folder, options.held_out), "--output_dir", str(folder)]
            flags += ["--run_name", "run", "--seed", str(seed), *DEFAULT_FLAGS, *given, *own]
            env, labels = own_caches(scratch, side)
            attempt = {"run": run, "seed": seed, "setup": setup, "curve": [], "is_whole": False, **labels}
            try:
                with closing(evaluations(side, flags, env)) as points:
                    for point in points:
                        print(json.dumps({"run": run, "seed": seed} | point), flush=True)
                        attempt["curve"].append(point)
                        if options.stop_at_target and point["score"] >= options.target:
                            break
                    else:
                        attempt["is_whole"] = True
            except subprocess.CalledProcessError:
                failures.append(f"{run} with seed {seed}")
            with results.open("a") as file:
                print(json.dumps(attempt), file=file)
        attempts = list(map(json.loads, results.read_text().splitlines()))
        for summary in compare(attempts, setup, options.target):
            print(json.dumps(summary))
    if failures:
        raise SystemExit(f"These runs failed, as they say above: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
