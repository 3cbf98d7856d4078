"""One workload through TRL's GRPOTrainer with colocated vLLM. speed.py runs this in a process of its own."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import WORKLOADS, reward, stop_token_ids

from grpo_core.config.algorithm import OptimizerConfig

STEPS = 3  # TRL carries no work across steps, so one to warm up and two to time are enough


def lora_like_ours() -> Any:
    from peft import LoraConfig

    ours = OptimizerConfig()
    return LoraConfig(r=ours.lora_r, lora_alpha=ours.lora_alpha, target_modules=ours.lora_target_modules)


def main(name: str, scratch: Path, result: Path, options: dict[str, Any]) -> None:
    workload, on_gpu = WORKLOADS[name], torch.cuda.is_available()
    tokens: list[int] = []
    scored: list[float] = []
    ends: list[float] = []

    def counted_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        scored.append(time.monotonic())
        return reward(completion_ids)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.monotonic())

    micro_batch = options.pop("per_device_train_batch_size", workload.trl_micro_batch)
    sampling = {"stop_token_ids": stop_token_ids(workload), **options.pop("generation_kwargs", {})}
    settings = {
        "use_vllm": on_gpu,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": workload.trl_engine_share,
        "vllm_max_model_length": workload.positions,
        "generation_kwargs": sampling if on_gpu else None,
        "num_generations": workload.samples,
        "max_completion_length": workload.max_response_tokens,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.prompts * workload.samples // micro_batch,
        "max_steps": STEPS,
        "learning_rate": 1e-7,
        "beta": 0.0,
        "bf16": on_gpu,
        "report_to": "none",
        "save_strategy": "no",
    }
    rows = [json.loads(line) for line in (scratch / "prompts.jsonl").read_text().splitlines()]
    GRPOTrainer(
        str(scratch / "model"),
        reward_funcs=counted_reward,
        args=GRPOConfig(str(scratch / "trl"), **settings | workload.trl_settings | options),
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
        peft_config=lora_like_ours() if workload.settings.get("use_peft") else None,
    ).train()

    seconds = [later - earlier for earlier, later in pairwise(ends)]
    figures = {
        "tokens_per_second": sum(tokens[1:]) / sum(seconds),
        "first_step_ends": ends[0],
        "step_seconds": seconds,
        "training_seconds": [end - start for start, end in zip(scored[1:], ends[1:], strict=True)],
        "step_tokens": tokens[1:],
    }
    result.write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]))
