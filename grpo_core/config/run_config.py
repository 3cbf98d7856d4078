"""The whole of a run's settings, and what follows from them."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpo_core.config import defaults
from grpo_core.config.algorithm import (
    EvaluationConfig,
    FilterConfig,
    LossConfig,
    OptimizerConfig,
    SamplingConfig,
)
from grpo_core.config.data import DataConfig
from grpo_core.config.hardware import ClusterConfig, EngineConfig, LearnerConfig
from grpo_core.config.objectives import ObjectiveSpec, SupervisedConfig
from grpo_core.config.outputs import CheckpointConfig, TrackingConfig
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.section import Section
from grpo_core.config.tools import ToolConfig


class RunSection(Section):
    """The run's name, place and length."""

    exp_name: str | None = Field(None, max_length=150)
    """The start of the default `run_name`. Unset: the objective, such as `grpo` or `sft`."""
    run_name: str | None = Field(None, max_length=200)
    """The run's folder in `output_dir`. Unset: `exp_name`, the seed and a hash of the learning settings."""
    output_dir: str = Field("output", min_length=1)
    """A path or any fsspec URL."""
    seed: int = Field(42, ge=0, lt=2**31)
    """Seeds the order of prompts and the sampling."""
    total_episodes: int | None = Field(None, ge=1)
    """Samples to train on. With no length given: one pass over the data or 200 steps, if that is more."""

    @field_validator("exp_name", "run_name")
    @classmethod
    def _names_a_folder(cls, name: str | None) -> str | None:
        name = name and unicodedata.normalize("NFC", name)  # an accent may be typed as a second character
        if name is not None and not re.fullmatch(r"[\w(][\w.+=@,()'&!~ -]*", name):
            raise ValueError(
                "should be a folder name: a letter or digit, then also spaces or any of _.+=@,()'&!~-"
            )
        return name


class ModelConfig(Section):
    """The model to start from."""

    model_name_or_path: str = ""
    """A Hub id, a folder or an OLMo-core checkpoint. docs/models.md says which can be trained."""
    model_revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository, and a stored run's code that you have not given here."""
    model_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of compute and export. `auto` is bfloat16 on a GPU. Master weights are always float32."""
    load_in_4bit: bool = False
    """Keep the blocks' matrices in 4 bits, in the learner and the engine. Training needs `use_peft`."""


@dataclass(frozen=True)
class Sizes:
    """A limit that is unset is an estimate here, until the run has read its model and data."""

    steps: int
    samples_per_step: int
    """Or conversations, or pairs."""
    samples_per_group: int
    groups_in_flight: int
    """The most that are being sampled, or waiting to be, at once."""
    prompt_length: int
    """This and the rest are in tokens."""
    response_length: int
    eval_response_length: int
    seq_length: int
    """Of a conversation that the data gives."""
    max_sample_length: int
    """Of a training sample with its prompt, or of both sides of a pair."""
    max_request_length: int
    """The most positions that the model is asked for, in training and evaluation."""

    @property
    def samples_in_flight(self) -> int:
        return self.groups_in_flight * self.samples_per_group


class RunConfig(Section):
    """Every setting of a run. Names are unique across sections, so each is also a flag."""

    run: RunSection = Field(default_factory=RunSection)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    rewards: RewardConfig = Field(default_factory=RewardConfig)
    tools: ToolConfig = Field(default_factory=ToolConfig)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    filters: FilterConfig = Field(default_factory=FilterConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    supervised: SupervisedConfig = Field(default_factory=SupervisedConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    checkpoints: CheckpointConfig = Field(default_factory=CheckpointConfig)
    learners: LearnerConfig = Field(default_factory=LearnerConfig)
    engines: EngineConfig = Field(default_factory=EngineConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)

    @classmethod
    def sections(cls) -> dict[str, type[Section]]:
        return {name: field.annotation for name, field in cls.model_fields.items()}  # type: ignore[misc]

    @classmethod
    def section_of(cls, setting: str) -> str:
        """An unknown name goes to `run`, which refuses it."""
        return next((name for name, kind in cls.sections().items() if setting in kind.model_fields), "run")

    def flat(self) -> dict[str, Any]:
        """Every setting by its flag name, as JSON values."""
        return {k: v for section in self.model_dump(mode="json").values() for k, v in section.items()}

    def chosen(self) -> dict[str, Any]:
        """Those of `flat` that someone gave, even if at their default."""
        names = {name for _, section in self for name in section.model_fields_set}
        return {name: value for name, value in self.flat().items() if name in names}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """A validated copy with some settings, given by flag name, replaced."""
        nested = self.model_dump(exclude_unset=True)
        for name, value in settings.items():
            nested.setdefault(self.section_of(name), {})[name] = value
        return self.model_validate(nested)

    @property
    def objective(self) -> ObjectiveSpec:
        return self.supervised.spec

    @property
    def exp_name(self) -> str:
        return self.run.exp_name or self.objective.name

    @property
    def beta(self) -> float:
        return self.objective.beta if self.loss.beta is None else self.loss.beta

    @property
    def keeps_reference(self) -> bool:
        """In memory. DPO needs the reference only once, before it trains."""
        loss = self.loss
        is_needed = bool(loss.beta or loss.ref_policy_update_freq or loss.custom_loss)
        is_kept = is_needed if loss.load_ref_policy is None else loss.load_ref_policy
        return self.objective.samples and is_kept

    @property
    def has_own_reward(self) -> bool:
        """Whether the user's own function or agent rewards every row."""
        return bool(self.tools.rollout) or any(self.rewards.reward_weights or self.rewards.reward_functions)

    @property
    def can_share_gpus(self) -> bool:
        """Whether the settings allow one learner and one engine on each GPU."""
        engines, learners = self.engines, self.learners
        is_paired = not (engines.vllm_num_engines and learners.num_learners_per_node)
        is_paired = is_paired or engines.count == learners.world_size
        return is_paired and engines.width == 1 and engines.share_gpus is not False

    def objective_defaults(self) -> dict[str, Any]:
        """The settings whose default depends on the objective, as they come out. Only those that it takes."""
        values = {
            "exp_name": self.exp_name,
            "learning_rate": self.optimizer.peak_rate(self.objective),
            "beta": self.beta,
            "examples_per_step": self.sizes.samples_per_step,
        }
        return {k: v for k, v in values.items() if self.objective.takes(self.section_of(k), k)}

    @property
    def sizes(self) -> Sizes:
        objective, sampling, episodes = self.objective, self.sampling, self.run.total_episodes
        prompt = self.data.max_prompt_token_length or defaults.ASSUMED_PROMPT_LENGTH
        response = sampling.response_length or defaults.RESPONSE_LENGTH
        eval_response = self.evaluation.eval_response_length or response
        sequence = self.supervised.max_seq_length or defaults.ASSUMED_SEQ_LENGTH
        if objective.samples:
            per_step = sampling.num_unique_prompts_rollout * sampling.num_samples_per_prompt_rollout
            sample, request = prompt + response, prompt + max(response, eval_response)
        else:
            per_step = self.supervised.examples_per_step or objective.examples_per_step
            # vLLM reads a text only by adding a token to it.
            sample, request = sequence * objective.sequences_per_row, sequence + objective.is_teacher
        assumed_steps = self.supervised.max_train_steps or defaults.LEAST_STEPS
        return Sizes(
            steps=assumed_steps if episodes is None else episodes // per_step,
            samples_per_step=per_step,
            samples_per_group=sampling.num_samples_per_prompt_rollout,
            groups_in_flight=(sampling.async_steps + 1) * sampling.num_unique_prompts_rollout,
            prompt_length=prompt,
            response_length=response,
            eval_response_length=eval_response,
            seq_length=sequence,
            max_sample_length=sample,
            max_request_length=request,
        )

    def conflicts(self) -> list[str]:
        """Disagreements between sections. Each names every setting that it depends on."""
        if not self.objective.samples:
            return self._supervised_conflicts()
        step = f"num_unique_prompts_rollout x num_samples_per_prompt_rollout ({self.sizes.samples_per_step})"
        problems = []
        if self.sizes.steps < 1:
            problems.append(f"total_episodes must be at least one step's samples, {step}")
        if self.optimizer.num_mini_batches > self.sizes.samples_per_step:
            problems.append(f"num_mini_batches must be at most one step's samples, {step}")
        # A limit that is unset is made to fit.
        least = (self.data.max_prompt_token_length or 1) + (self.sampling.response_length or 1)
        if (self.learners.pack_length or least) < least:
            problems.append(
                f"pack_length must be at least max_prompt_token_length + response_length ({least}), or unset"
            )
        if self.tools.tools:
            problems += self.tool_conflicts()
        engines = self.engines
        engine_gpus = engines.count * engines.width
        if engines.single_gpu_mode and (self.learners.world_size, engine_gpus) != (1, 1):
            problems.append(
                "single_gpu_mode needs num_learners_per_node, vllm_num_engines "
                "and vllm_tensor_parallel_size to be 1"
            )
        if engines.single_gpu_mode and engines.share_gpus is False:
            problems.append("single_gpu_mode cannot go with share_gpus false")
        if engines.share_gpus and not self.can_share_gpus:
            problems.append(
                "share_gpus needs vllm_tensor_parallel_size to be 1, and as many vllm_num_engines as "
                "num_learners_per_node has learners"
            )
        return problems

    def _supervised_conflicts(self) -> list[str]:
        options, problems = self.supervised, []
        if options.max_seq_length and (self.learners.pack_length or math.inf) < self.sizes.max_sample_length:
            times = "twice " * (self.objective.rows == "pairs")
            least = self.sizes.max_sample_length
            problems.append(f"pack_length must be at least {times}max_seq_length ({least}), or unset")
        if self.objective.rows == "pairs" and not self.beta:
            problems.append("beta must be above 0 in DPO, or the loss is constant")
        if options.loss_type != "simpo" and options.gamma_beta_ratio != SupervisedConfig().gamma_beta_ratio:
            problems.append("gamma_beta_ratio needs loss_type simpo")
        return problems

    def tool_conflicts(self) -> list[str]:
        """Those that matter only if there are tools, which rows may also ask for."""
        if self.tools.mask_tool_use or not (self.loss.use_rho_correction or self.loss.use_vllm_logprobs):
            return []
        return [
            "mask_tool_use false needs use_rho_correction and use_vllm_logprobs off: "
            "no engine gave a tool's tokens a logprob"
        ]

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if problems := self.conflicts():
            raise ValueError("\n".join(problems))
        return self
