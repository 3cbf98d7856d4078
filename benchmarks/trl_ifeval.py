"""The `ifeval` recipe through TRL's GRPOTrainer. time_to_reward.py runs this in a process of its own."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_url
from grpo_core.rewards.verifiers.catalogue import verify

MICRO_BATCH = 64  # samples


def ifeval(completions: list[list[dict[str, str]]], ground_truth: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, ground_truth, strict=True)
    return [verify("ifeval", turns[-1]["content"], truth, 0, 1) for turns, truth in pairs]


def rows_of(mixer: list[str]) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in Path(mixer[0]).read_text().splitlines()])


def main(result: Path, flags: list[str]) -> None:
    config, on_gpu, curve = load_config("ifeval", flags=flags), torch.cuda.is_available(), []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "eval_reward" in logs:
                curve.append((time.monotonic(), logs["eval_reward"]))

    micro_batch = min(MICRO_BATCH, config.sizes.samples_per_step)
    settings = GRPOConfig(
        run_url(config),
        seed=config.run.seed,
        max_steps=config.sizes.steps,
        learning_rate=config.optimizer.peak_rate(config.objective),
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=round(config.optimizer.warmup_ratio * config.sizes.steps),
        beta=0.0,
        epsilon=config.loss.clip_lower,
        epsilon_high=config.loss.clip_higher,
        num_generations=config.sampling.num_samples_per_prompt_rollout,
        max_completion_length=config.sizes.response_length,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.sizes.samples_per_step // micro_batch,
        gradient_checkpointing=False,
        eval_strategy="steps",
        eval_steps=config.evaluation.local_eval_every,
        num_generations_eval=config.evaluation.eval_pass_at_k,
        per_device_eval_batch_size=MICRO_BATCH * 2,
        use_vllm=on_gpu,
        vllm_mode="colocate",
        vllm_max_model_length=config.sizes.max_request_length,
        bf16=on_gpu,
        report_to="none",
        save_strategy="no",
    )
    GRPOTrainer(
        config.model.model_name_or_path,
        reward_funcs=ifeval,
        args=settings,
        train_dataset=rows_of(config.data.dataset_mixer_list),
        eval_dataset=rows_of(config.data.dataset_mixer_eval_list),
        callbacks=[Clock()],
    ).train()
    result.write_text(json.dumps(curve))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
