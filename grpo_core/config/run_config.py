"""The whole of a run's settings, and what follows from them."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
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
from grpo_core.config.hardware import EngineConfig, LearnerConfig
from grpo_core.config.paths import portable_paths
from grpo_core.config.recovery import CheckpointConfig, ClusterConfig
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.section import Section
from grpo_core.config.supervised import SupervisedConfig, takes
from grpo_core.config.tools import ToolConfig
from grpo_core.config.tracking import TrackingConfig
from grpo_core.redaction import in_strings

_SECTIONS_THAT_AFFECT_LEARNING = (
    "model",
    "data",
    "rewards",
    "tools",
    "sampling",
    "filters",
    "loss",
    "supervised",
    "optimizer",
)
# Someone who changes one of these after a crash means to resume the run, not to start another.
NOT_LEARNING = frozenset(
    {"dataset_mixer_eval_list", "dataset_mixer_eval_list_splits", "record_entropy", "trust_remote_code"}
    | {"num_reward_workers", "reward_function_timeout", "verifier_timeout"}
    | {"code_api_url", "allow_unsandboxed_code"}
    | {"llm_judge_timeout", "llm_judge_max_concurrency", "llm_judge_prices", "llm_judge_budget"}
    | {"max_error_share", "max_resample_factor", "pool_size", "tool_timeout", "tool_rate_limits"}
)
_PATHS = (
    "model_name_or_path",
    "dataset_mixer_list",
    "chat_template_name",
    "system_prompt_override_file",
    "reward_functions",
    "tools",
    "custom_loss",
    "custom_advantage",
)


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
        name = name and unicodedata.normalize("NFC", name)  # macOS writes an accent as a second character
        if name is not None and not re.fullmatch(r"[\w(][\w.+=@,()'&!~ -]*", name):
            raise ValueError(
                "should be a folder name: a letter or digit, then also spaces or any of _.+=@,()'&!~-"
            )
        return name


class ModelConfig(Section):
    """The model to start from."""

    model_name_or_path: str = ""
    """A Hub id, a folder or an OLMo-core checkpoint. docs/running.md lists the families."""
    model_revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code, such as a tokenizer class."""
    model_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of compute and export. `auto` is bfloat16 on a GPU. Master weights are always float32."""


class RunConfig(Section):
    """Every setting of a run. Leaf names are unique across sections, so each is also a flag."""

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
    def section_of(cls, leaf: str) -> str:
        """An unknown name goes to `run`, which refuses it."""
        return next((name for name, section in cls.sections().items() if leaf in section.model_fields), "run")

    def leaves(self) -> dict[str, Any]:
        """Every setting by its flag name, as JSON values."""
        return {k: v for section in self.model_dump(mode="json").values() for k, v in section.items()}

    def chosen(self) -> dict[str, Any]:
        """Those of `leaves` that someone gave, even if at their default."""
        names = {name for _, section in self for name in section.model_fields_set}
        return {name: value for name, value in self.leaves().items() if name in names}

    def with_leaves(self, leaves: Mapping[str, Any]) -> Self:
        """A validated copy with some settings, given by flag name, replaced."""
        nested = self.model_dump(exclude_unset=True)
        for leaf, value in leaves.items():
            nested.setdefault(self.section_of(leaf), {})[leaf] = value
        return self.model_validate(nested)

    @property
    def objective(self) -> str:
        return self.supervised.objective

    @property
    def is_grpo(self) -> bool:
        return self.objective == "grpo"

    @property
    def has_engines(self) -> bool:
        """Whether the objective needs any. A replay does without them."""
        return self.objective in ("grpo", "distill")

    def engine_kind(self, on_gpu: bool) -> str:
        """`engine`, with `auto` resolved."""
        return self.engines.engine if self.engines.engine != "auto" else "vllm" if on_gpu else "builtin"

    @property
    def keeps_reference(self) -> bool:
        """In memory. DPO needs the reference only once, before it trains."""
        loss = self.loss
        is_needed = bool(loss.beta or loss.ref_policy_update_freq or loss.custom_loss)
        return self.is_grpo and (is_needed if loss.load_ref_policy is None else loss.load_ref_policy)

    @property
    def exp_name(self) -> str:
        return self.run.exp_name or self.objective

    @property
    def beta(self) -> float:
        if self.loss.beta is not None:
            return self.loss.beta
        return defaults.DPO_BETA if self.objective == "dpo" else 0.0

    def objective_defaults(self) -> dict[str, Any]:
        """The settings whose default depends on the objective, as they come out. Only those that it takes."""
        values = {
            "exp_name": self.exp_name,
            "learning_rate": self.optimizer.peak_rate(self.objective),
            "beta": self.beta,
            "examples_per_step": self.samples_per_step,
        }
        return {k: v for k, v in values.items() if takes(self.objective, self.section_of(k), k)}

    @property
    def samples_per_step(self) -> int:
        if not self.is_grpo:
            usual = defaults.DISTILLED_PER_STEP if self.objective == "distill" else defaults.EXAMPLES_PER_STEP
            return self.supervised.examples_per_step or usual
        return self.sampling.num_unique_prompts_rollout * self.sampling.num_samples_per_prompt_rollout

    @property
    def groups_in_flight(self) -> int:
        """The most that are being sampled, or waiting to be, at once."""
        return (self.sampling.async_steps + 1) * self.sampling.num_unique_prompts_rollout

    @property
    def samples_in_flight(self) -> int:
        return self.groups_in_flight * self.sampling.num_samples_per_prompt_rollout

    @property
    def num_training_steps(self) -> int:
        """A run sets `total_episodes` once it has counted its data. Until then this is an estimate."""
        if self.run.total_episodes is None:
            return self.supervised.max_train_steps or defaults.LEAST_STEPS
        return self.run.total_episodes // self.samples_per_step

    @property
    def prompt_length(self) -> int:
        """Like the other limits below, an estimate if unset, until the run has read its model and data."""
        return self.data.max_prompt_token_length or defaults.ASSUMED_PROMPT_LENGTH

    @property
    def response_length(self) -> int:
        return self.sampling.response_length or defaults.RESPONSE_LENGTH

    @property
    def seq_length(self) -> int:
        return self.supervised.max_seq_length or defaults.ASSUMED_SEQ_LENGTH

    @property
    def eval_response_length(self) -> int:
        return self.evaluation.eval_response_length or self.response_length

    @property
    def max_sample_length(self) -> int:
        """The most tokens in a training sample, prompt included, or in both sides of a pair."""
        if not self.is_grpo:
            return self.seq_length * (2 if self.objective == "dpo" else 1)
        return self.prompt_length + self.response_length

    @property
    def max_request_length(self) -> int:
        """The most positions that the model is asked for, in training and evaluation."""
        if not self.is_grpo:  # vLLM reads a text only by adding a token to it
            return self.seq_length + (self.objective == "distill")
        return max(self.max_sample_length, self.prompt_length + self.eval_response_length)

    def micro_batch_tokens(self, on_gpu: bool) -> int:
        """Tokens in one forward pass of one learner."""
        row = self.learners.pack_length or max(self.max_sample_length, 4096 if on_gpu else 512)
        return row * self.learners.per_device_train_batch_size

    def shares_a_gpu(self, gpus: int) -> bool:
        """Whether a learner and an engine sit on one of so many GPUs. With only one, they need no telling."""
        engines = self.engines
        needed = self.learners.world_size + engines.vllm_num_engines * engines.vllm_tensor_parallel_size
        return self.is_grpo and needed == 2 and (engines.single_gpu_mode or gpus == 1)

    def dtype_name(self, on_gpu: bool) -> str:
        if self.model.model_dtype == "auto":
            return "bfloat16" if on_gpu else "float32"
        return self.model.model_dtype

    def learning_settings(self) -> dict[str, Any]:
        """The settings that affect learning, less defaults: one added by a later release renames no run."""
        learning = [getattr(self, section) for section in _SECTIONS_THAT_AFFECT_LEARNING]
        chosen = {k: v for s in learning for k, v in s.model_dump(mode="json", exclude_defaults=True).items()}
        chosen |= {k: v for k, v in self.objective_defaults().items() if k != "exp_name"}
        chosen = {
            k: portable_paths(v) if k in _PATHS else v for k, v in chosen.items() if k not in NOT_LEARNING
        }
        return {**chosen, "total_episodes": self.run.total_episodes}

    def learning_identity(self) -> dict[str, Any]:
        """What a default name hashes. A link that was signed anew gives the same."""
        return {**in_strings(self.learning_settings()), "defaults": defaults.EDITION}

    @property
    def run_url(self) -> str:
        return f"{self.run.output_dir.removesuffix('/')}/{self.name}"

    @property
    def name(self) -> str:
        """The same command gets the same name, and so resumes; a sweep gets distinct ones."""
        return self.run.run_name or self.name_for(self.learning_identity())

    def name_for(self, identity: Mapping[str, Any]) -> str:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return f"{self.exp_name}__{self.run.seed}__{digest[:8]}"

    def conflicts(self) -> list[str]:
        """Disagreements between sections. Each names every setting that it depends on."""
        if not self.is_grpo:
            return self._supervised_conflicts()
        step = f"num_unique_prompts_rollout x num_samples_per_prompt_rollout ({self.samples_per_step})"
        problems = []
        if self.num_training_steps < 1:
            problems.append(f"total_episodes must be at least one step's samples, {step}")
        if self.optimizer.num_mini_batches > self.samples_per_step:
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
        engine_gpus = engines.vllm_num_engines * engines.vllm_tensor_parallel_size
        if engines.single_gpu_mode and (self.learners.world_size, engine_gpus) != (1, 1):
            problems.append(
                "single_gpu_mode needs num_learners_per_node, vllm_num_engines "
                "and vllm_tensor_parallel_size to be 1"
            )
        return problems

    def _supervised_conflicts(self) -> list[str]:
        options, problems = self.supervised, []
        if options.max_seq_length and (self.learners.pack_length or math.inf) < self.max_sample_length:
            times = "twice " * (self.objective == "dpo")
            problems.append(
                f"pack_length must be at least {times}max_seq_length ({self.max_sample_length}), or unset"
            )
        if self.objective == "dpo" and not self.beta:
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
