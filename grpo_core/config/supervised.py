"""Settings for training on given conversations, and which settings each objective takes."""

from typing import Literal

from pydantic import Field

from grpo_core.config.section import Section

Objective = Literal["grpo", "sft", "dpo", "distill"]


class SupervisedConfig(Section):
    """SFT, DPO and distillation. docs/supervised.md has the formulas."""

    objective: Objective = "grpo"
    """What the run does. `grpo sft`, `grpo dpo` and `grpo distill` set it."""
    max_seq_length: int | None = Field(None, ge=2)
    """Longer conversations are cut at their end, and longer pairs dropped. Unset: the longest that fits."""
    examples_per_step: int | None = Field(None, ge=1)
    """Conversations, or pairs, in a step, over all learners. Unset: 32, and for `grpo distill` 256."""
    num_train_epochs: int | None = Field(None, ge=1)
    """Passes over the data, in GRPO too. Unset: 1 in SFT and DPO."""
    max_train_steps: int | None = Field(None, ge=1)
    """Stop after this many steps, in GRPO too, unless the epochs end sooner."""
    loss_type: Literal["dpo", "dpo_norm", "simpo", "wpo"] = "dpo_norm"
    """The preference loss."""
    gamma_beta_ratio: float = Field(0.3, ge=0)
    """SimPO's margin, over `beta`."""
    distill_top_k: int = Field(20, ge=1, le=256)
    """How many of the teacher's likeliest tokens are stored at each position."""
    distill_weight: float = Field(1.0, ge=0, le=1)
    """In SFT on a teacher's logprobs: the share of the KL to the teacher. The rest is cross-entropy."""

    @property
    def needs_reference(self) -> bool:
        return self.objective == "dpo" and self.loss_type != "simpo"


# Sections and single settings. A setting with a minus is an exception to its section.
_ALL_READ = """run -total_episodes model data -ground_truths_key -verifier -max_prompt_token_length cluster
    objective max_seq_length examples_per_step max_train_steps"""
_BOTH_TRAIN = """optimizer -num_mini_batches -num_epochs num_train_epochs local_eval_every eval_on_step_0
    checkpoints learners tracking -save_traces -rollouts_save_path"""
_TAKEN = {
    "grpo": """run model data -completion_key rewards tools sampling filters loss optimizer evaluation
        checkpoints learners engines cluster tracking objective num_train_epochs max_train_steps""",
    "sft": f"{_ALL_READ} {_BOTH_TRAIN} -share_prompts distill_weight",
    "dpo": f"{_ALL_READ} {_BOTH_TRAIN} -sft_messages_key -completion_key loss_type beta gamma_beta_ratio",
    "distill": f"""{_ALL_READ} distill_top_k engines -single_gpu_mode -weight_transport alert_block
        -vllm_grouped_decode -dataset_mixer_eval_list -dataset_mixer_eval_list_splits""",
}
# Each pair is read both ways, and the first that has the setting gives the hint.
_INSTEAD = {
    "total_episodes": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "max_steps": "max_train_steps",
    "num_unique_prompts_rollout": "examples_per_step",
    "max_prompt_token_length": "max_seq_length",
    "response_length": "max_seq_length",
    "max_length_verifier_max_length": "max_seq_length",  # which `--max_length` is short for
    "loss_fn": "loss_type",
}


def takes(objective: str, section: str, name: str) -> bool:
    words = _TAKEN[objective].split()
    return name in words or (section in words and f"-{name}" not in words)


def why_not_taken(objective: str, name: str) -> str:
    others = [other for pair in _INSTEAD.items() if name in pair for other in pair if other != name]
    hint = f"; did you mean --{others[0]}?" if others else ""
    return f"changes nothing in {objective.upper().replace('DISTILL', 'distillation')}{hint}"
