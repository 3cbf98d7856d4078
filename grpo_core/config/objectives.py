"""What the settings mean under each objective. `grpo_core.objectives` has what each one does."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import Field

from grpo_core.config.section import Section


@dataclass(frozen=True)
class Curve:
    """The figure that says how a run is going, and the metrics that hold it."""

    label: str
    training: str
    held_out: str = ""


@dataclass(frozen=True)
class ObjectiveSpec:
    name: str
    """The value of the setting `objective`."""
    title: str
    rows: Literal["prompts", "conversations", "pairs"]
    """What its data sources hold."""
    sections: set[str] = field(hash=False)
    """It takes all of their settings but the `exceptions`."""
    exceptions: set[str] = field(hash=False)
    extras: set[str] = field(hash=False)
    """The settings that it takes from other sections."""
    curve: Curve
    trains: bool = True
    needs_engines: bool = False
    learning_rate: float = 0.0
    """This and the rest are what unset settings come to."""
    lora_learning_rate: float = 0.0
    beta: float = 0.0
    examples_per_step: int = 32

    @property
    def samples(self) -> bool:
        """Whether engines write the responses. Otherwise the data has them."""
        return self.rows == "prompts"

    @property
    def is_teacher(self) -> bool:
        """Whether engines read the data's responses, to give their logprobs."""
        return self.needs_engines and not self.samples

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.rows == "pairs" else 1

    def takes(self, section: str, name: str) -> bool:
        return name in self.extras or (section in self.sections and name not in self.exceptions)

    def why_not_taken(self, section: str, name: str) -> str:
        others = [other for pair in _INSTEAD.items() if name in pair for other in pair if other != name]
        meant = others[:1]
        if self is GRPO:  # the default, so the mistake may be that no objective was named
            meant += [f"objective {one.name}" for one in OBJECTIVES.values() if one.takes(section, name)][:1]
        hint = f"; did you mean --{' or --'.join(meant)}?" if meant else ""
        return f"changes nothing in {self.title}{hint}"


# What every objective that reads its responses from the data takes, and what those that train take too.
_READING = {"run", "model", "data", "cluster"}
_NOT_READING = {"total_episodes", "ground_truths_key", "verifier", "max_prompt_token_length"}
_NOT_READING |= {"dataset_column_is"}
_READING_EXTRAS = {"objective", "max_seq_length", "examples_per_step", "max_train_steps"}
_TRAINING = _READING | {"optimizer", "checkpoints", "learners", "tracking"}
_NOT_TRAINING = _NOT_READING | {"num_mini_batches", "num_epochs", "save_traces", "rollouts_save_path"}
_TRAINING_EXTRAS = _READING_EXTRAS | {"num_train_epochs", "local_eval_every", "eval_on_step_0"}
_LOSS = Curve("loss", "loss/total_avg", "eval/loss")

GRPO = ObjectiveSpec(
    "grpo",
    "GRPO",
    "prompts",
    sections=_TRAINING | {"rewards", "tools", "sampling", "filters", "loss", "evaluation", "engines"},
    exceptions={"completion_key"},
    extras={"objective", "num_train_epochs", "max_train_steps"},
    curve=Curve("reward", "unfiltered_scores", "eval/scores"),
    needs_engines=True,
    learning_rate=1e-6,
    lora_learning_rate=1e-5,
)
SFT = ObjectiveSpec(
    "sft",
    "SFT",
    "conversations",
    sections=_TRAINING,
    exceptions=_NOT_TRAINING | {"share_prompts"},
    extras=_TRAINING_EXTRAS | {"distill_weight"},
    curve=_LOSS,
    learning_rate=2e-5,
    lora_learning_rate=2e-4,
)
DPO = ObjectiveSpec(
    "dpo",
    "DPO",
    "pairs",
    sections=_TRAINING,
    exceptions=_NOT_TRAINING | {"sft_messages_key", "completion_key"},
    extras=_TRAINING_EXTRAS | {"loss_type", "beta", "gamma_beta_ratio"},
    curve=_LOSS,
    learning_rate=5e-7,
    lora_learning_rate=5e-6,
    beta=5.0,  # for the default loss, `dpo_norm`, whose margin is a mean over tokens
)
DISTILL = ObjectiveSpec(
    "distill",
    "distillation",
    "conversations",
    sections=_READING | {"engines"},
    exceptions=_NOT_READING
    | {"single_gpu_mode", "share_gpus", "weight_transport", "vllm_grouped_decode", "routing_replay"}
    | {"dataset_mixer_eval_list", "dataset_mixer_eval_list_splits"},
    extras=_READING_EXTRAS | {"distill_top_k", "alert_block", "stall_alert_minutes"},
    curve=Curve("coverage", "teacher/top_k_mass"),
    trains=False,
    needs_engines=True,
    examples_per_step=256,
)
# It takes all that GRPO does, so that a model can be evaluated with the recipe that trained it.
EVAL = replace(GRPO, name="eval", title="evaluation", trains=False)
OBJECTIVES = {spec.name: spec for spec in (GRPO, SFT, DPO, DISTILL, EVAL)}

# Each pair is read both ways, and the first that has the setting gives the hint.
_INSTEAD = {
    "total_episodes": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "max_steps": "max_train_steps",
    "num_unique_prompts_rollout": "examples_per_step",
    "max_prompt_token_length": "max_seq_length",
    "response_length": "max_seq_length",
    "loss_fn": "loss_type",
}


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

    @property
    def spec(self) -> ObjectiveSpec:
        return OBJECTIVES[self.objective]
