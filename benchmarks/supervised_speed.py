"""Tokens per second through `grpo sft` and `grpo dpo`, and through TRL's trainers on the same card.

    python benchmarks/supervised_speed.py sft dpo

Both get the same rows and the same number in a step, and both count a pair's prompt once for each side.
Both keep float32 master weights. DPO's reference pass is in the time: ours once before training, TRL's in
every step.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from grpo_core.store.folder import RunFolder
from grpo_core.store.log import StepLog
from grpo_core.store.metrics import MetricsTable

HERE = Path(__file__).parent
WARM_UP, STEPS, EXAMPLES = 3, 13, 64
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ eos_token ~ ' ' if m.role == 'assistant' }}{% endfor %}"


def write_rows(path: Path, objective: str, longest: int) -> None:
    """Prompts and answers each have from an eighth to a half of `longest` tokens."""
    words, rng = [f"w{i}" for i in range(1000, 90_000)], random.Random(0)
    columns = ("prompt", "completion") if objective == "sft" else ("prompt", "chosen", "rejected")

    def text() -> str:
        return " " + " ".join(rng.choices(words, k=rng.randint(longest // 8, longest // 2 - 1)))

    rows = ({name: text() for name in columns} for _ in range(STEPS * EXAMPLES))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_ours(objective: str, scratch: Path, longest: int, settings: dict[str, Any]) -> float:
    (scratch / "template.jinja").write_text(TEMPLATE)
    recipe = {
        "model_name_or_path": str(scratch / "model"),
        "dataset_mixer_list": [f"{objective}.jsonl", "1.0"],
        "chat_template_name": "template.jinja",
        "max_seq_length": longest,
        "examples_per_step": EXAMPLES,
        "learning_rate": 1e-7,
        "checkpoint_state_freq": -1,
        "output_dir": tempfile.mkdtemp(dir=scratch),
        "run_name": "run",
    }
    (scratch / "recipe.yaml").write_text(json.dumps(recipe | settings))
    command = [sys.executable, "-m", "grpo_flows.cli", objective, scratch / "recipe.yaml"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    folder = RunFolder(f"{recipe['output_dir']}/run")
    rows = list(map(MetricsTable(folder.storage).row, range(WARM_UP, STEPS)))
    tokens, seconds = (sum(row[name] for row in rows) for name in ("batch/tokens", "time/total"))
    if objective == "dpo":  # at the pace of the last part, since the first also compiles
        parts = StepLog(folder.storage, f"reference/{folder.storage.names('reference')[0]}")
        table, footer = parts.read(parts.steps()[-1])
        seconds += footer.metrics["time/total"] / len(table) * len(rows) * EXAMPLES
    return tokens / seconds


def run_trl(objective: str, scratch: Path, longest: int, options: dict[str, Any]) -> float:
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    on_gpu, marks = torch.cuda.is_available(), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            marks.append(time.monotonic())

    rows = [json.loads(line) for line in (scratch / f"{objective}.jsonl").read_text().splitlines()]
    micro_batch = options.pop("per_device_train_batch_size", 8 if objective == "sft" else 4)
    settings = {"bf16": on_gpu, "use_cpu": not on_gpu, "max_length": longest, "num_train_epochs": 1}
    settings |= {"gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": micro_batch, "learning_rate": 1e-7}
    settings |= {
        "gradient_accumulation_steps": EXAMPLES // micro_batch,
        "model_init_kwargs": {"dtype": "float32"},
    }
    name = objective.upper()
    arguments = getattr(trl, f"{name}Config")(str(scratch / "trl"), **settings | options)
    trainer = getattr(trl, f"{name}Trainer")
    trainer(
        str(scratch / "model"), args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[Clock()]
    ).train()

    answers = [(row["prompt"], text) for row in rows for column, text in row.items() if column != "prompt"]
    tokens_a_step = sum(len((prompt + answer).split()) + 1 for prompt, answer in answers) / STEPS
    return tokens_a_step * (STEPS - WARM_UP) / (marks[-1] - marks[WARM_UP - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("objectives", nargs="+", choices=("sft", "dpo"))
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the script on a CPU")
    parser.add_argument("--settings", type=json.loads, default={}, help="further settings of ours, as JSON")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="further fields of TRL's config")
    args = parser.parse_args()
    longest = 8 if args.tiny else 1024

    with tempfile.TemporaryDirectory() as name:
        scratch, shape = Path(name), "tiny" if args.tiny else "reasoning"
        subprocess.run([sys.executable, HERE / "workloads.py", scratch / "model", shape], check=True)
        for objective in args.objectives:
            write_rows(scratch / f"{objective}.jsonl", objective, longest)
            ours = run_ours(objective, scratch, longest, args.settings)
            print(f"{objective}: {ours:,.0f} tokens/s", file=sys.stderr)
            # In a process of its own, so that this one never holds GPU memory.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                theirs = pool.submit(run_trl, objective, scratch, longest, args.trl_settings).result()
            print(
                json.dumps({"objective": objective, "ours": ours, "trl": theirs, "times_trl": ours / theirs})
            )


if __name__ == "__main__":
    main()
