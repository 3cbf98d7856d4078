"""Trained response tokens per second through `grpo train`, and through TRL on the same card.

    python benchmarks/speed.py long-prompt --runs default synchronous trl

Each run prints a line of JSON. docs/performance.md explains the method.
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

import numpy as np
import psutil
import pyarrow.compute as pc
from gpu_memory import Peak, leaving_free
from kernel_trace import Trace
from sides import ask_gpu, has_gpu, own_caches
from workloads import WORKLOADS, write_prompts

from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import GIB, Hardware
from grpo_core.planning.plan import plan
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.storage import Storage

HERE = Path(__file__).parent
PROMPT_STEPS = 64
MAX_STEPS = 48  # the run is stopped with prompts to spare, so the engines never run out of work
MAX_TRACED_STEPS = 4
# The engine works ahead in bursts. So timing goes on until it has sampled about what was trained on.
IMBALANCE, LONGEST_WINDOW = 0.03, 3  # the second in times the steps that were asked for
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-grouped-decode": {"vllm_grouped_decode": False},
    "synchronous": {"async_steps": 0},
    "drain": {"inflight_updates": False},
    "no-shared-prompts": {"share_prompts": False},
    "no-compile": {"compile_model": False},  # on a GPU
    "no-prefix-cache": {"vllm_enable_prefix_caching": False},
    "no-engine-compile": {"vllm_compile": False},
    "fp8-cache": {"vllm_kv_cache_dtype": "fp8"},
    "no-cuda-graphs": {"vllm_enforce_eager": True},
    "no-routing-replay": {"routing_replay": False},
    "transformers": {"learner_backend": "transformers"},
}
TRL_RUNS = ("trl", "trl-tuned", "trl-async")
TIMES = ("total", "trainer_waiting_for_data", "generate", "score", "filter", "training", "weight_sync")
TIMES += ("generation_paused", "group_generation_max")
GAUGES = ("learner_mfu", "learner_peak_memory_gib", "gpu_memory_used_gib", "val/sequence_lengths")
GAUGES += ("optim/grad_norm", "experts/replayed_share", "experts/overruled_share", "experts/max_load")


def run_ours(
    name: str, scratch: Path, env: dict[str, str], settings: dict[str, Any], window: range, traced: int
) -> dict[str, Any]:
    workload, output = WORKLOADS[name], Path(tempfile.mkdtemp(dir=scratch))
    recipe = {
        "model_name_or_path": str(scratch / "model"),
        "dataset_mixer_list": [str(scratch / "prompts.jsonl"), "1.0"],
        "reward_functions": [str(HERE.absolute() / "workloads.py")],
        "num_unique_prompts_rollout": workload.prompts,
        "num_samples_per_prompt_rollout": workload.samples,
        "max_prompt_token_length": workload.prompt_tokens,
        "response_length": workload.max_response_tokens,
        "total_episodes": workload.run_steps * workload.prompts * workload.samples,
        "learning_rate": 1e-7,
        "beta": 0,
        "load_ref_policy": False,
        "checkpoint_state_freq": -1,  # or stopping the run would write one
        "output_dir": str(output),
        "run_name": "run",
    }
    (output / "recipe.yaml").write_text(json.dumps(recipe | workload.settings | settings))
    storage, busy = RunFolder(str(output / "run")).storage, []
    trace = Trace(output / "trace")
    command = [sys.executable, "-m", "grpo_flows.cli", "train", output / "recipe.yaml"]
    peak = Peak() if has_gpu() else None
    hardware = Hardware(1, peak.gpu, psutil.virtual_memory().available) if peak else Hardware(0)
    latest = min(window.start + LONGEST_WINDOW * len(window), _most_steps(name))
    started, first_step = time.monotonic(), None
    with subprocess.Popen(command, env=trace.environment(env) if traced else env) as process:
        try:
            while True:
                is_whole = _has_done(window.stop, process, storage)
                if first_step is None and MetricsTable(storage).row(0):
                    first_step = time.monotonic() - started
                if is_whole and (window.stop == latest or is_balanced(_rows(storage, window))):
                    break
                if is_whole:
                    window = range(window.start, window.stop + 1)
                if peak and MetricsTable(storage).row(window.start - 1):
                    busy.append(float(ask_gpu("utilization.gpu")))  # the share of time in which a kernel ran
                time.sleep(0.3)
            if traced:
                with trace.recording():
                    for count in range(traced + 1):  # the profiler starts during the first
                        while not _has_done(window.stop + count + 1, process, storage):
                            time.sleep(0.05)
                        trace.mark_end_of_step()
        finally:
            process.terminate()
            if peak:
                peak.stop()
    rows, config = _rows(storage, window), RunFolder(storage).stored_config()
    planned = plan(config, shape_at_hand(config.model), hardware)
    figures = summarise(rows) | {
        "first_step_ends": first_step,
        "token_age": _mean_token_age(RunFolder(storage), window),
        "plan": str(planned),
        "planned_gib": planned.gpu_bytes / GIB,
        "peak_gib": peak and peak.gib,
        "planned_step_seconds": planned.step_seconds,
        "learner_planned_gib": planned.learner_bytes / GIB,
        "gpu_busy_percent": fmean(busy) if busy else None,
    }
    if not config.sampling.async_steps:  # or the parts overlap
        figures["unaccounted_share"] = fmean(map(_unaccounted_seconds, rows)) / figures["seconds"]["total"]
    return figures | ({"traced_step": trace.summary()} if traced else {})


def _has_done(steps: int, process: subprocess.Popen[bytes], storage: Storage) -> bool:
    if MetricsTable(storage).row(steps - 1):
        return True
    if process.poll() is not None:
        raise SystemExit("The run failed, as it says above. --scratch keeps its folder.")
    return False


def _mean_token_age(folder: RunFolder, steps: range) -> float:
    """In steps, from the weights that sampled a token to those that train on it."""
    versions = (folder.rollouts.read(step, ["policy_versions"])[0].column(0) for step in steps)
    ages = [step - pc.list_flatten(own).to_numpy() for step, own in zip(steps, versions, strict=True)]
    return float(np.concatenate(ages).mean())


def is_balanced(rows: list[dict[str, float]]) -> bool:
    trained, sampled = (sum(row[name] for row in rows) for name in ("learner_loss_tokens", "engine_tokens"))
    return abs(sampled - trained) <= IMBALANCE * trained


def _rows(storage: Storage, steps: range) -> list[dict[str, float]]:
    return list(map(MetricsTable(storage).row, steps))


def _most_steps(name: str) -> int:
    return min(MAX_STEPS, WORKLOADS[name].run_steps // 2)


def summarise(rows: list[dict[str, float]]) -> dict[str, Any]:
    def total(name: str) -> float:
        return sum(row[name] for row in rows)

    trained, sampled = (
        total(name) / total("time/total") for name in ("learner_loss_tokens", "engine_tokens")
    )
    return {
        # Tokens sampled before the window could flatter the trained count, so the lesser of the two stands.
        "tokens_per_second": min(trained, sampled),
        "trained_per_second": trained,
        "sampled_per_second": sampled,
        "seconds": {name: total(f"time/{name}") / len(rows) for name in TIMES},
        "longest_pause": max(row["time/generation_paused"] for row in rows),
        "step_seconds": [round(row["time/total"], 2) for row in rows],
        "sampled_tokens": [int(row["engine_tokens"]) for row in rows],
        "logprob_gap": fmean(row["debug/vllm_vs_local_logprob_diff_mean"] for row in rows),
        **{name: total(name) / len(rows) for name in GAUGES if name in rows[0]},
    }


def _unaccounted_seconds(row: dict[str, float]) -> float:
    """A step less generation, the learner and the sync: Prefect, Ray, scoring and the store."""
    learner = row["learner_loss_tokens"] / row["learner_tokens_per_second_step"]
    return row["time/total"] - row["time/group_generation_max"] - learner - row["time/weight_sync"]


def run_trl(
    run: str, name: str, scratch: Path, env: dict[str, str], options: dict[str, Any], window: range
) -> dict[str, Any]:
    result = scratch / "trl.json"
    tuning = WORKLOADS[name].trl_tuning if run == "trl-tuned" else {}
    words = [name, scratch, result, json.dumps(tuning | options)]
    if run == "trl-async":
        words = [HERE / "trl_async.py", *words, str(window.start), str(window.stop)]
    else:
        words = [HERE / "trl_baseline.py", *words]
    started = time.monotonic()  # this clock is the same in every process
    subprocess.run([sys.executable, *words], check=True, env=env, stdout=sys.stderr)
    figures = json.loads(result.read_text())
    if "first_step_ends" in figures:
        figures["first_step_ends"] -= started
    return figures


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--runs", nargs="+", choices=[*VARIANTS, *TRL_RUNS], default=["default", "trl"])
    parser.add_argument("--warm-up", type=int, default=3, help="steps before the timed ones")
    parser.add_argument(
        "--steps", type=int, help="the fewest timed steps. trl and trl-tuned time two, after one."
    )
    parser.add_argument("--trace", type=int, default=0, help="steps of ours to profile after the timed ones")
    parser.add_argument("--settings", type=json_object, default={}, help="further settings of ours, as JSON")
    parser.add_argument(
        "--trl-settings", type=json_object, default={}, help="further fields of TRL's config, as JSON"
    )
    parser.add_argument("--scratch", type=Path, help="keep the model, the runs and the caches in this folder")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    window = range(args.warm_up, args.warm_up + (workload.timed_steps if args.steps is None else args.steps))
    if window.stop > (most := _most_steps(args.workload)) or not 0 < window.start < window.stop:
        parser.error(f"--warm-up and --steps must each be 1 or more, and {most} or fewer together")
    if not 0 <= args.trace <= MAX_TRACED_STEPS:
        parser.error(f"--trace must be from 0 to {MAX_TRACED_STEPS}")
    for run in args.runs:
        if clashes := VARIANTS.get(run, {}).keys() & args.settings:
            parser.error(f"--settings cannot change {min(clashes)}, which defines the run {run}")
    if args.trace and not has_gpu():
        parser.error("--trace needs a GPU")
    if "trl-async" in args.runs and not has_gpu():
        parser.error("trl-async needs a GPU")

    with tempfile.TemporaryDirectory() as temporary:
        scratch = (args.scratch or Path(temporary)).absolute() / args.workload
        if not (scratch / "model/tokenizer.json").exists():
            # In a process of its own, so that this one holds no GPU memory.
            subprocess.run(
                [sys.executable, HERE / "workloads.py", scratch / "model", args.workload], check=True
            )
        if not (scratch / "prompts.jsonl").exists():
            write_prompts(scratch / "prompts.jsonl", workload, PROMPT_STEPS)
        speeds = {}
        for run in args.runs:
            env, labels = own_caches(scratch.parent, "trl" if run in TRL_RUNS else "ours")
            with leaving_free(workload.free_gib):
                if run in TRL_RUNS:
                    figures = run_trl(run, args.workload, scratch, env, args.trl_settings, window)
                else:
                    settings = VARIANTS[run] | args.settings
                    figures = run_ours(args.workload, scratch, env, settings, window, args.trace)
            speeds[run] = figures["tokens_per_second"]
            changes = args.trl_settings if run in TRL_RUNS else args.settings
            label = {"workload": args.workload, "run": run} | ({"settings": changes} if changes else {})
            print(json.dumps(label | labels | figures), flush=True)
    if baseline := speeds.get("trl"):
        print(json.dumps({"times_trl": {run: speed / baseline for run, speed in speeds.items()}}))


if __name__ == "__main__":
    main()
