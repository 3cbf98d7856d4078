"""A trainer's keywords as settings. TRL's names are taken where they mean what one of ours does."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.config.settings import all_settings

logger = logging.getLogger("grpo")

RENAMED = {
    "model": "model_name_or_path",
    "train_dataset": "dataset_mixer_list",
    "eval_dataset": "dataset_mixer_eval_list",
    "reward_funcs": "reward_functions",
    "max_steps": "max_train_steps",
    "max_tool_calling_iterations": "max_steps",
    "num_generations": "num_samples_per_prompt_rollout",
    "num_generations_eval": "eval_pass_at_k",
    "num_iterations": "num_epochs",
    "max_completion_length": "response_length",
    "max_prompt_length": "max_prompt_token_length",
    "max_length": "max_seq_length",
    "top_p": "vllm_top_p",
    "epsilon": "clip_lower",
    "epsilon_high": "clip_higher",
    "chat_template_kwargs": "template_kwargs",
    "eval_steps": "local_eval_every",
    "eval_on_start": "eval_on_step_0",
    "save_steps": "checkpoint_state_freq",
    "save_total_limit": "keep_last_n_checkpoints",
    "hub_model_id": "hf_repo_id",
    "hub_private_repo": "hf_private",
}
# Each has our setting, and our value for each of TRL's.
CHOICES: dict[str, tuple[str, dict[Any, str]]] = {
    "scale_rewards": (
        "advantage_normalization_type",
        {"group": "standard", True: "standard", "none": "centered", False: "centered"},
    ),
    "bf16": ("model_dtype", {True: "bfloat16", False: "float32"}),
    "use_cpu": ("device", {True: "cpu", False: "auto"}),
    "use_vllm": ("engine", {True: "vllm", False: "auto"}),
}
_TRACKERS = {"wandb": {"with_tracking": True}, "tensorboard": {"with_tensorboard": True}, "none": {}}
_DPO_LOSSES = {"sigmoid": "dpo", "sigmoid_norm": "dpo_norm"}
_TRL_BETA = 0.1
_INSTEAD = {
    "args": "give its fields to the trainer itself, as keywords",
    "peft_config": "give use_peft=True, with lora_r, lora_alpha and lora_target_modules",
    "processing_class": "the model's own tokenizer is always used; chat_template_name changes its template",
    "ref_model": "the reference is always the starting model",
    "environment_factory": "give the class in tools",
    "generation_batch_size": "a step has num_unique_prompts_rollout x num_generations samples",
    "rollout_func": "give rollout, a function of a row and an OpenAI client",
    "reward_processing_classes": "load a reward model inside a reward function, under functools.cache",
    "importance_sampling_level": 'for one ratio a sequence, give loss_fn="gspo"',
    "model_init_kwargs": "give model_dtype, model_revision or trust_remote_code",
    "dataset_text_field": "SFT trains on conversations, or on prompts and completions, and not on bare text",
    "warmup_steps": "give warmup_ratio",
    "optim": 'the optimiser is AdamW, or Muon with optimizer_type="muon"',
    "save_strategy": "give save_steps, or -1 for no checkpoints",
    "eval_strategy": "give eval_steps; an eval_dataset is always evaluated after the last step",
}
# In TRL these change only speed, memory or what is shown, all of which a run decides for itself.
_NO_EFFECT = {
    "log_completions",
    "num_completions_to_print",
    "logging_steps",
    "logging_strategy",
    "disable_tqdm",
}
_NO_EFFECT |= {"remove_unused_columns", "dataloader_num_workers", "per_device_eval_batch_size", "tf32"}
_NO_EFFECT |= {"vllm_mode", "use_liger_kernel", "gradient_checkpointing_kwargs", "torch_compile"}
# Beside None, these values of TRL's ask for what a run does anyway.
_AS_IF_UNSET: dict[str, tuple[Any, ...]] = {
    "max_steps": (-1,),
    "warmup_steps": (0,),
    "top_k": (0,),
    "fp16": (False,),
    "bf16": (),
    "importance_sampling_level": ("token",),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "save_strategy": ("steps",),
    "eval_strategy": ("steps", "no"),
}
_BATCH_SIZES = {"per_device_train_batch_size", "gradient_accumulation_steps"}
_GRPO_LOSSES = {"dapo": "token", "grpo": "sample"}
_FLAG = re.compile(r"`grpo [^`]*`|(?:overrides: )?--([a-z]\w*)")  # a whole command keeps its flags
_ONLY_FOR_FLAGS = re.compile(r"(?<=unknown keyword); (see --help|did you mean --\w+\?)")


class Keywords:
    def __init__(self, objective: str, given: Mapping[str, Any]) -> None:
        self._objective, self._given = objective, given
        self._spelling = {RENAMED[name]: name for name in ("model", "train_dataset", "reward_funcs")}
        """The keyword of each setting that has another name here."""
        self._spelling |= {"max_steps": "max_tool_calling_iterations"}
        self._spelling |= {RENAMED[name]: name for name in given if name in RENAMED}
        self._spelling |= {CHOICES[name][0]: name for name in given if name in CHOICES}

    def settings(self) -> dict[str, Any]:
        """Raises InputError for what cannot be put in our terms. The values are not checked."""
        settings: dict[str, Any] = {}
        keywords: dict[str, str] = {}
        mistakes = []
        for keyword, given in self._given.items():
            try:
                for name, value in _translated(self._objective, keyword, given).items():
                    if keywords.setdefault(name, keyword) != keyword:
                        raise ValueError(f"means the same as {keywords[name]}; give only one")
                    settings[name] = value
            except ValueError as error:
                mistakes.append(f"{keyword}: {error}")
        if mistakes:
            raise InputError("\n".join(mistakes))
        if idle := sorted(_NO_EFFECT & self._given.keys()):
            logger.warning(f"These keywords have no effect here: {', '.join(idle)}.")
        if "epsilon" in self._given and settings.get("clip_higher") is None:
            settings["clip_higher"] = self._given["epsilon"]
        if sizes := sorted(_BATCH_SIZES & self._given.keys()):
            step = "num_unique_prompts_rollout" if self._objective == "grpo" else "examples_per_step"
            logger.warning(f"The size of a step is set by {step} here, and not by {' or '.join(sizes)}.")
        return settings | (_dpo_loss(settings) if self._objective == "dpo" else {})

    def in_message(self, message: str) -> str:
        """With keywords in place of the command's flags."""

        def keyword(flag: re.Match[str]) -> str:
            is_ours = flag[1] in all_settings() or flag[1] in self._given
            return self._spelling.get(flag[1], flag[1]) if is_ours else flag[0]

        message = _FLAG.sub(keyword, message).replace("unknown flag", "unknown keyword")
        return _ONLY_FOR_FLAGS.sub("; docs/settings.md lists them", message)


def _translated(objective: str, keyword: str, value: Any) -> Mapping[str, Any]:
    if keyword in _NO_EFFECT or (keyword in _AS_IF_UNSET and value in (None, *_AS_IF_UNSET[keyword])):
        return {}
    if keyword in _INSTEAD and value is not None:
        raise ValueError(_INSTEAD[keyword])
    if keyword in _INSTEAD or keyword == "gradient_accumulation_steps":
        return {}
    if keyword == "loss_type" and objective == "grpo":
        if value not in list(_GRPO_LOSSES):
            raise ValueError('must be "dapo" or "grpo". docs/algorithm.md has the settings of other methods')
        return {"loss_denominator": _GRPO_LOSSES[value]}
    if keyword in CHOICES:
        name, values = CHOICES[keyword]
        return {name: _chosen(values, value)}
    if keyword == "report_to":
        names = value if isinstance(value, list | tuple) else [value or "none"]
        return {setting: on for name in names for setting, on in _chosen(_TRACKERS, name).items()}
    return {RENAMED.get(keyword, keyword): value}


def _chosen(values: Mapping[Any, Any], value: Any) -> Any:
    if value not in list(values):
        raise ValueError(f"must be one of {', '.join(map(repr, values))}, not {value!r:.40}")
    return values[value]


def _dpo_loss(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Our default loss takes a beta fifty times TRL's, so the one is never paired with the other unasked."""
    loss = settings.get("loss_type", "sigmoid" if "beta" in settings else None)
    loss = loss[0] if isinstance(loss, list) and len(loss) == 1 else loss
    if loss not in list(_DPO_LOSSES):
        return {}
    return {"loss_type": _DPO_LOSSES[loss], "beta": settings.get("beta", _TRL_BETA)}
