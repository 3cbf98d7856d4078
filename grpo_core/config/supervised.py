"""Settings for training on given conversations."""

from typing import Literal

from pydantic import Field

from grpo_core.config.section import Section


class SupervisedConfig(Section):
    """SFT, DPO and distillation. docs/supervised.md has the formulas."""

    objective: Literal["grpo", "sft", "dpo", "distill", "eval"] = "grpo"
    """What the run does. `grpo sft`, `grpo dpo`, `grpo distill` and `grpo eval` set it."""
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
