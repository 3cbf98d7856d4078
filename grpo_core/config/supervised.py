"""Settings for training on given conversations, and which settings each objective takes."""

from typing import Any, Literal

from pydantic import Field

from grpo_core.config.section import Section

Objective = Literal["grpo", "sft", "dpo", "distill"]


class SupervisedConfig(Section):
    """SFT, DPO and distillation. docs/supervised.md has the formulas."""

    objective: Objective = "grpo"
    """What the run does. `grpo sft`, `grpo dpo` and `grpo distill` set it."""
    max_seq_length: int = Field(2048, ge=2)
    """The most tokens in a conversation. A longer one is cut at its end; a longer DPO pair is dropped."""
    examples_per_step: int = Field(32, ge=1)
    """Conversations, or pairs, in a step, over all learners. For `grpo distill` the default is 256."""
    num_train_epochs: int = Field(1, ge=1)
    """Passes over the data."""
    max_train_steps: int | None = Field(None, ge=1)
    """Stop after this many steps, if the epochs would take more."""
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


DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "sft": {"exp_name": "sft"},
    "dpo": {"exp_name": "dpo", "beta": 5.0, "learning_rate": 5e-7},
    "distill": {"exp_name": "distill", "examples_per_step": 256},
}

# Sections and single settings. A setting with a minus is an exception to its section.
_ALL_READ = """run -total_episodes model data -ground_truths_key -verifier -max_prompt_token_length cluster
    objective max_seq_length examples_per_step max_train_steps"""
_BOTH_TRAIN = """optimizer -num_mini_batches -num_epochs num_train_epochs local_eval_every eval_on_step_0
    checkpoints learners tracking -save_traces -rollouts_save_path"""
_TAKEN = {
    "grpo": """run model data -completion_key rewards tools sampling filters loss optimizer evaluation
        checkpoints learners engines cluster tracking objective""",
    "sft": f"{_ALL_READ} {_BOTH_TRAIN} -share_prompts distill_weight",
    "dpo": f"{_ALL_READ} {_BOTH_TRAIN} -sft_messages_key -completion_key loss_type beta gamma_beta_ratio",
    "distill": f"""{_ALL_READ} distill_top_k engines -single_gpu_mode -weight_transport alert_block
        -vllm_grouped_decode -dataset_mixer_eval_list -dataset_mixer_eval_list_splits""",
}
# Each pair is read both ways, and the first that has the setting gives the hint.
_INSTEAD = {
    "total_episodes": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "max_train_steps": "total_episodes",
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
