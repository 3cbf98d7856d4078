"""The `ifeval` recipe through TRL's GRPOTrainer. time_to_reward.py runs this in a process of its own.

The model, prompts, verifier, batch, optimiser, schedule, loss and evaluation are the recipe's. What differs:
- TRL always trains on fresh samples, and leaves out the prompts that do not fill an epoch's last step.
- It divides by a group's sample deviation, and counts tied groups' tokens in the loss's denominator. Both
  only scale a step's gradient.
- It trains on a step whose groups all tie, where ours samples again.
- It computes under autocast from float32 weights, where ours computes with a bfloat16 copy of them.
- Its seed orders the prompts, and does not reach vLLM.
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerState
from trl import GRPOConfig, GRPOTrainer

from grpo_core.algorithm.schedule import learning_rate
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_url
from grpo_core.rewards.verifiers.catalogue import verify

MICRO_BATCH = 64  # samples. Padded to the longest prompt and response, they take about 50 GB.
ENGINE_SHARE = 0.1  # of an 80 GB card, which is cache for a whole step


def rows_of(mixer: list[str]) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in Path(mixer[0]).read_text().splitlines()])


def main(flags: list[str]) -> None:
    config, on_gpu = load_config("ifeval", flags=flags), torch.cuda.is_available()
    sizes, optimizer, peak = config.sizes, config.optimizer, config.optimizer.peak_rate()
    held_out, lengths, scores = rows_of(config.data.dataset_mixer_eval_list), list[int](), list[float]()

    def ifeval(
        completions: list[Any], completion_ids: list[Any], ground_truth: list[str], **_: Any
    ) -> list[float]:
        rewards = [
            verify("ifeval", turns[-1]["content"], truth, 0, 1)
            for turns, truth in zip(completions, ground_truth, strict=True)
        ]
        if trainer.model.training:
            lengths.extend(map(len, completion_ids))
        else:
            scores.extend(rewards)
        return rewards

    class Curve(TrainerCallback):
        def on_evaluate(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
            point = {"steps": state.global_step, "score": fmean(scores), "tokens": sum(lengths)}
            with Path(run_url(config), "curve.jsonl").open("a") as file:
                file.write(json.dumps(point) + "\n")
            scores.clear()

    class Trainer(GRPOTrainer):
        def create_scheduler(self, *_: Any, **__: Any) -> Any:
            """TRL's own warm-up would spend the first step at a rate of 0."""
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                self.optimizer, lambda step: learning_rate(step, sizes.steps, optimizer) / peak
            )
            return self.lr_scheduler

        def prediction_step(self, _: Any, inputs: Any, *__: Any, **___: Any) -> tuple[None, None, None]:
            """Samples and scores. TRL would also take the loss, which ours does not pay for."""
            self._prepare_inputs(inputs)
            return None, None, None

    micro_batch = max(size for size in range(1, MICRO_BATCH + 1) if sizes.samples_per_step % size == 0)
    settings = GRPOConfig(
        run_url(config),
        seed=config.run.seed,
        max_steps=sizes.steps,
        learning_rate=peak,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.max_grad_norm,
        loss_type="dapo",
        scale_rewards="group" if config.filters.advantage_normalization_type == "standard" else "none",
        beta=0,
        epsilon=config.loss.clip_lower,
        epsilon_high=config.loss.clip_higher,
        # The rho correction. TRL's default multiplies a sample's ratios, which adds noise to a long one.
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=config.loss.rho_clamp_upper_bound,
        num_generations=sizes.samples_per_group,
        temperature=config.sampling.temperature,
        max_completion_length=sizes.response_length,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=sizes.samples_per_step // micro_batch,
        gradient_checkpointing=False,
        eval_strategy="steps",
        eval_steps=config.evaluation.local_eval_every,
        num_generations_eval=config.evaluation.eval_pass_at_k,
        per_device_eval_batch_size=len(held_out) * config.evaluation.eval_pass_at_k,  # in one call of vLLM
        use_vllm=on_gpu,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=config.engines.vllm_gpu_memory_utilization or ENGINE_SHARE,
        vllm_max_model_length=sizes.max_request_length,
        bf16=on_gpu,
        disable_tqdm=True,
        report_to="none",
        save_strategy="no",
    )
    trainer = Trainer(
        config.model.model_name_or_path,
        reward_funcs=ifeval,
        args=settings,
        train_dataset=rows_of(config.data.dataset_mixer_list),
        eval_dataset=held_out,
        callbacks=[Curve()],
    )
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1:])
