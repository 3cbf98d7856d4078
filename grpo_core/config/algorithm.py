"""Settings that define the algorithm: sampling, filters, loss, optimiser and evaluation."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from grpo_core.config.objectives import GRPO, ObjectiveSpec
from grpo_core.config.section import Section

LoraTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class SamplingConfig(Section):
    """What the engines generate for each step."""

    num_unique_prompts_rollout: int = Field(16, ge=1)
    """Prompts in a step."""
    num_samples_per_prompt_rollout: int = 8
    """Samples of each prompt: the size of a group."""
    skip_tied_prompts: bool = False
    """A prompt whose rewards were all equal sits out 1 epoch, then 3, then 7, while it goes on tying."""
    response_length: int | None = Field(None, ge=1)
    """The most tokens in a response. Unset: 2048, or 8192 for a model that thinks, within its context."""
    temperature: float = Field(1.0, ge=0.01, le=2)
    """Divides the logits, in the engines and the learner alike. The bounds are vLLM's."""
    vllm_top_p: float = 1.0
    """Must be 1: training samples from the whole vocabulary. `eval_top_p` truncates in evaluation."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """A response ends at the token that completes one of these, and keeps it."""
    async_steps: int = Field(8, ge=0)
    """The most steps by which a trained token may be behind. 0 is synchronous and on-policy."""
    inflight_updates: bool = True
    """Running requests go on under new weights. When off, engines finish them before an update."""
    vllm_kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`fp8` halves vLLM's cache and the time to read it, but samples then stray further from the policy."""

    @property
    def has_fp8_cache(self) -> bool:
        return self.vllm_kv_cache_dtype == "fp8"

    @field_validator("num_samples_per_prompt_rollout")
    @classmethod
    def _groups_have_a_baseline(cls, size: int) -> int:
        if size < 2:
            raise ValueError("must be 2 or more: a lone sample has advantage 0, so nothing would be learnt")
        return size

    @field_validator("vllm_top_p")
    @classmethod
    def _whole_vocabulary(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError(
                "must be 1: engines would renormalise over the tokens left while the learner does not, "
                "which biases every ratio. Use eval_top_p for evaluation"
            )
        return top_p


class FilterConfig(Section):
    """How rewards become advantages, and which samples are trained on."""

    advantage_normalization_type: Literal["centered", "standard", "leave_one_out"] = "centered"
    """Subtract the group's mean; `standard` also divides by its deviation; `leave_one_out` is RLOO's."""
    custom_advantage: str | None = None
    """Your own advantages for a group: `file.py`, `file.py:function` or `module:function`."""
    filter_zero_std_samples: bool = True
    """Leave out groups whose rewards are all equal."""
    active_sampling: bool = False
    """Replace the groups that were left out, so that every step is full."""
    no_resampling_pass_rate: float | None = Field(None, gt=0, le=1)
    """Retire a prompt from later epochs once its mean reward reaches this share of the full score."""
    mask_truncated_completions: bool = False
    """Keep responses that hit `response_length` out of the loss. They still count in the baseline."""
    max_resample_factor: int = Field(32, ge=1)
    """Stop the run when one step has drawn this many times its prompts and is still short of groups."""
    max_error_share: float = Field(0.5, ge=0, le=1)
    """Stop the run when more than this share of a step's or an evaluation's samples could not be scored."""

    @model_validator(mode="after")
    def _filters_agree(self) -> Self:
        if self.active_sampling and not self.filter_zero_std_samples:
            raise ValueError("active_sampling needs filter_zero_std_samples")
        if self.custom_advantage and self.advantage_normalization_type != "centered":
            raise ValueError("custom_advantage takes the place of advantage_normalization_type: give one")
        return self


class LossConfig(Section):
    """The policy loss, with its clipping and corrections. docs/algorithm.md has the formulas."""

    loss_fn: Literal["dapo", "cispo", "gspo", "rloo"] = "dapo"
    """`dapo` clips each token's objective, `gspo` and `rloo` each sample's; `cispo` caps the weight."""
    custom_loss: str | None = None
    """Your own loss for a sample's tokens: `file.py`, `file.py:function` or `module:function`."""
    clip_lower: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below at 1 minus this (not in `cispo`)."""
    clip_higher: float = Field(0.272, ge=0)
    """The ratio is clipped above at 1 plus this."""
    loss_denominator: Literal["token", "sample"] | PositiveFloat = "token"
    """Average over the minibatch's tokens, or in each sample and then over samples; or divide by a number."""
    beta: float | None = Field(None, ge=0)
    """Weight of the KL penalty. In DPO it scales the margin. Unset: 0, and in DPO 5."""
    kl_estimator: int = Field(2, ge=0, le=3)
    """With x = new - ref: 0 is x, 1 is x²/2, 2 is exp(-x) - 1 + x, 3 is x times the ratio."""
    load_ref_policy: bool | None = None
    """Keep a reference policy. Unset: only for `beta` above 0, `ref_policy_update_freq` or `custom_loss`."""
    ref_policy_update_freq: int | None = Field(None, ge=1)
    """Move the reference towards the policy every this many steps."""
    alpha: float = Field(0.6, ge=0, le=1)
    """The policy's share in an update of the reference."""
    use_vllm_logprobs: bool = False
    """Take the engine's logprobs as the old policy's."""
    use_rho_correction: bool = True
    """Weight each token by rho, the old policy's probability over the engine's."""
    rho_clamp_lower_bound: float = Field(0.0, ge=0, lt=1)
    """Raise rho to at least this. 0 is no bound."""
    rho_clamp_upper_bound: float = 2.0
    """Lower rho to at most this. 0 is no bound."""
    rho_mask_lower_bound: float = Field(0.0, ge=0, lt=1)
    """Drop tokens whose rho is below this. 0 is no bound."""
    rho_mask_upper_bound: float = 0.0
    """Drop tokens whose rho is above this. 0 is no bound."""
    rho_mask_sequence_level: bool = False
    """Use each sample's geometric mean of rho, for the weight and the mask."""
    rho_mask_tv_divergence: bool = False
    """Test each sample's mean of abs(rho - 1) against the mask's bounds, in place of rho."""
    record_entropy: bool = False
    """Record the policy's entropy as `policy/entropy_avg`."""

    @field_validator("rho_clamp_upper_bound", "rho_mask_upper_bound")
    @classmethod
    def _upper_bounds_exceed_one(cls, bound: float) -> float:
        if bound != 0 and bound <= 1:
            raise ValueError("must be above 1, or 0 for no bound")
        return bound

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        problems = []
        if self.custom_loss and self.loss_fn != "dapo":
            problems.append("custom_loss takes the place of loss_fn: give one")
        if self.use_vllm_logprobs and self.use_rho_correction:
            problems.append("use_vllm_logprobs needs use_rho_correction false")
        if self.load_ref_policy is False and self.beta:
            problems.append("beta must be 0 when load_ref_policy is false")
        if self.load_ref_policy is False and self.ref_policy_update_freq:
            problems.append("ref_policy_update_freq needs load_ref_policy")
        if problems:
            raise ValueError("\n".join(problems))
        return self


class OptimizerConfig(Section):
    """Which weights are updated, and how."""

    optimizer_type: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """AdamW (betas 0.9 and 0.999, epsilon 1e-8), the same with 8-bit moments, or Muon for the blocks."""
    learning_rate: float | None = Field(None, ge=0)
    """The peak rate. Unset: 1e-6 in GRPO, 2e-5 in SFT, 5e-7 in DPO; ten times that with `use_peft`."""
    lr_scheduler_type: Literal["linear", "constant", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The share of all updates over which the learning rate rises."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""
    num_mini_batches: int = Field(1, ge=1)
    """A step's samples are cut into this many parts, with one update each."""
    num_epochs: int = Field(1, ge=1)
    """Passes over a step's samples."""
    use_peft: bool = False
    """Train LoRA adapters on a frozen model, which also serves as the reference policy."""
    lora_r: int = Field(16, ge=1, le=4096)
    """The rank of each adapter."""
    lora_alpha: int = Field(32, ge=1)
    """An adapter is scaled by this over `lora_r`."""
    lora_target_modules: list[LoraTarget] = Field(
        default_factory=lambda: list(get_args(LoraTarget)), min_length=1
    )
    """The matrices of each block that get an adapter. Unset, all do."""

    def peak_rate(self, objective: ObjectiveSpec = GRPO) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return objective.lora_learning_rate if self.use_peft else objective.learning_rate

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_r

    @model_validator(mode="after")
    def _adapters_are_asked_for(self) -> Self:
        given = [name for name in self.model_dump(exclude_defaults=True) if name.startswith("lora_")]
        if given and not self.use_peft:
            raise ValueError(f"{given[0]} needs use_peft; without it, the whole model would be trained")
        return self


class EvaluationConfig(Section):
    """pass@k on the prompts of `dataset_mixer_eval_list`; in SFT and DPO, the loss on them."""

    local_eval_every: int = Field(100, ge=-1)
    """Evaluate every this many steps, and after the last. -1 is never."""
    eval_on_step_0: bool = False
    """Also evaluate before the first step."""
    eval_pass_at_k: int = Field(1, ge=1)
    """Samples of each held-out prompt."""
    eval_top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling, in evaluation only."""
    eval_response_length: int | None = Field(None, ge=1)
    """The most tokens in a response. Unset, it is `response_length`."""
