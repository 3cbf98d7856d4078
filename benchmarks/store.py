"""The store against open-instruct's trace JSONL, and how query, report and rescore scale to a large run.

    python benchmarks/store.py [--samples 1000000] [--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]

A million samples need about 10 GB of disk. Each command is a fresh `grpo` process. Its memory is the peak of
the resident memory summed over it and its children, and its CPU time also counts them all.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import duckdb
import psutil
from synthetic_run import write_run
from tokenizers import Tokenizer

from grpo_core import RunReader
from grpo_core.analysis.stored_run import open_run
from grpo_core.analysis.traces import write_traces
from grpo_core.models.source import ModelSource

REWARD_BY_STEP = "SELECT step, avg(reward) AS reward FROM rollouts GROUP BY step ORDER BY step"
COMMANDS = {
    "query": [
        "query",
        "SELECT step, avg(list_avg(logprobs)), max(len(response_tokens)) FROM rollouts GROUP BY 1",
    ],
    "query of text": ["query", "SELECT count(*) FROM rollouts WHERE response LIKE '%the answer is 42%'"],
    # Each worker is a process, so a fixed number makes the memory the same on any machine.
    "rescore": ["rescore", "--non_stop_penalty", "--num_reward_workers", "8"],
    "report": ["report"],
}


def from_store(run: Path) -> list[float]:
    return RunReader(run).query(REWARD_BY_STEP)["reward"].to_pylist()


def from_jsonl_with_python(run: Path) -> list[float]:
    rewards = defaultdict(list)
    for shard in sorted(run.glob("traces/*_rollouts_*.jsonl")):
        with shard.open("rb") as file:
            for row in map(json.loads, file):
                rewards[row["step"]].append(row["reward"])
    return [fmean(rewards[step]) for step in sorted(rewards)]


def from_jsonl_with_duckdb(run: Path) -> list[float]:
    source = "read_ndjson(?, columns = {step: INTEGER, reward: DOUBLE})"
    rows = duckdb.execute(REWARD_BY_STEP.replace("rollouts", source), [f"{run}/traces/*_rollouts_*.jsonl"])
    return [reward for _, reward in rows.fetchall()]


def timed(read: Callable[[Path], list[float]], run: Path) -> tuple[list[float], float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return read(run), time.perf_counter() - wall, time.process_time() - cpu


def compare_with_traces(run: Path) -> None:
    write_traces(open_run(run), None)
    store, traces = (sum(f.stat().st_size for f in (run / part).iterdir()) for part in ("rollouts", "traces"))
    print(f"Store {store / 1e6:,.0f} MB, JSONL {traces / 1e6:,.0f} MB: {traces / store:.2f} times smaller")
    ours, wall, cpu = timed(from_store, run)
    print(f"Reward by step from the store: {wall:.2f} s, {cpu:.2f} CPU s")
    for read in (from_jsonl_with_python, from_jsonl_with_duckdb):
        theirs, their_wall, their_cpu = timed(read, run)
        assert all(abs(a - b) < 1e-9 for a, b in zip(ours, theirs, strict=True))
        ratios = f"{their_wall / wall:.0f} and {their_cpu / cpu:.0f} times as long"
        print(f"  {read.__name__}: {their_wall:.1f} s, {their_cpu:.1f} CPU s: {ratios}", flush=True)


def measure(run: Path, name: str, *words: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and MiB."""
    wall, cpu, peak = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    command = [sys.executable, "-m", "grpo_flows.cli", name, str(run), *words]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
                )
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return (
        time.perf_counter() - wall,
        sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu,
        peak / 2**20,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(ModelSource(args.tokenizer).folder(weights=False) / "tokenizer.json"))

    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_run(str(small), args.samples // 10, tokenizer)
        write_run(str(large), args.samples, tokenizer)
        sql = "SELECT count(*) AS samples, sum(len(response_tokens))::BIGINT AS response_tokens FROM rollouts"
        print(RunReader(large).query(sql).to_pylist()[0], flush=True)
        compare_with_traces(large)
        for label, words in COMMANDS.items():
            tenth, whole = measure(small, *words), measure(large, *words)
            figures = [
                f"{a:,.1f} -> {b:,.1f} {unit} (x{b / a:.1f})"
                for a, b, unit in zip(tenth, whole, ("s", "CPU s", "MiB"), strict=True)
            ]
            print(f"{label}, from a tenth to the whole: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
