"""open-instruct's flags, and what becomes of those that are not settings here."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

_FALSE = ("false", "f", "no", "n", "off", "0", "none")
_TRUE = ("true", "t", "yes", "y", "on", "1")
_ZERO = ("0", "0.", "0.0", "0.00")


@dataclass(frozen=True)
class ForeignFlags:
    """Flags that are recognised but set nothing. A name may hold `*`."""

    names: str
    instead: str
    """What happens in their place, for the user."""
    changes_learning: bool = False
    """Training without the feature would learn something else, so `grpo train` refuses the flags."""
    off: tuple[str, ...] = _FALSE
    """Values that do not ask for the feature."""
    may_repeat: str = ""
    """A setting whose value the flag may repeat, which asks for nothing either."""
    only_with: str = ""
    """A setting that, while it is 0 or off, leaves the flag nothing to change."""

    def blocks_training(self, value: Any, settings: Mapping[str, Any]) -> bool:
        words = value if isinstance(value, list) else [value]
        is_off = all(str(word).lower() in self.off for word in words or ["true"])
        repeats = self.may_repeat in settings and words == [settings[self.may_repeat]]
        is_moot = self.only_with and str(settings.get(self.only_with, 0)).lower() in (*_FALSE, *_ZERO)
        return self.changes_learning and not (is_off or repeats or is_moot)


_refused = partial(ForeignFlags, changes_learning=True)

FOREIGN_FLAGS = (
    ForeignFlags(
        "deepspeed_stage deepspeed_zpg deepspeed_offload_param deepspeed_offload_optimizer "
        "deepspeed_checkpoint_load_universal gather_whole_model deepspeed_*",
        "there is no DeepSpeed; the model is sharded with FSDP (see fsdp_shard_degree)",
    ),
    ForeignFlags(
        "try_launch_beaker_eval_jobs_on_weka try_auto_save_to_beaker oe_eval_tasks oe_eval_max_length "
        "oe_eval_beaker_image oe_eval_gpu_multiplier eval_priority eval_workspace gs_bucket_path "
        "gs_checkpoint_state_dir *beaker* oe_eval_* gs_*",
        "nothing is sent to Ai2's cluster; evaluation runs here (see local_eval_every)",
    ),
    ForeignFlags("checkpoint_state_dir", "checkpoints live in the run folder (see output_dir)"),
    ForeignFlags("vllm_sync_backend", "weight_transport chooses how weights reach the engines"),
    ForeignFlags("backend_timeout", "task_timeout limits every wait"),
    ForeignFlags("verbose", "there is one level of logging, and every sample is in the run folder"),
    ForeignFlags("send_slack_alerts", "alert_block names where alerts go"),
    ForeignFlags(
        "dataset_skip_cache dataset_cache_mode dataset_local_cache_dir dataset_config_hash "
        "dataset_config_eval_hash tokenizer_files_hash",
        "prompts are cached on this machine, under a hash of all that they depend on",
    ),
    ForeignFlags(
        "activation_checkpointing_mode activation_checkpointing_modules",
        "activation_memory_budget, gradient_checkpointing or gradient_checkpointing_modules chooses what "
        "is recomputed",
    ),
    ForeignFlags(
        "attn_implementation vllm_attention_backend",
        "attention_backend chooses the learner's kernel, and vLLM chooses its own",
    ),
    ForeignFlags("cp_degree cp_strategy", "sequence_parallel_size splits a row between ranks"),
    ForeignFlags(
        "checkpointing_steps ephemeral_save_interval",
        "checkpoint_state_freq and checkpoint_state_minutes say how often to save",
    ),
    ForeignFlags(
        "gradient_accumulation_steps",
        "a step is num_unique_prompts_rollout groups, or in SFT and DPO examples_per_step, and is "
        "accumulated over as many passes as it needs",
    ),
    ForeignFlags(
        "num_nodes world_size num_training_steps max_possible_score hf_repo_url",
        "this is worked out from the other settings",
    ),
    ForeignFlags("dtype", "model_dtype sets the precision"),
    ForeignFlags("fused_optimizer", "AdamW is always fused"),
    ForeignFlags("use_cache", "engines always have a key-value cache, and the learner never"),
    ForeignFlags("use_fast use_slow_tokenizer", "the fast tokenizer is always used"),
    ForeignFlags("data_loader_seed", "seed also orders the prompts"),
    ForeignFlags("logging_steps", "every step is logged"),
    ForeignFlags("report_to", "with_tracking and with_tensorboard choose the trackers"),
    ForeignFlags("wandb_group_name", "WANDB_RUN_GROUP in the environment names the group"),
    ForeignFlags("enable_queue_dashboard queue_dashboard_port", "Prefect's UI shows a run's progress"),
    ForeignFlags("cache_evolving_rubric_data_dir", "rubrics are stored with the rollouts"),
    ForeignFlags("bnb_4bit_quant_type use_bnb_nested_quant", "load_in_4bit has one format, which is W4A16"),
    _refused("load_in_8bit", "weights cannot be kept in 8 bits; load_in_4bit keeps them in 4"),
    _refused(
        "lora_dropout",
        "adapters have no dropout, under which the learner's logprobs would not be the engine's",
        off=_ZERO,
        only_with="use_peft",
    ),
    _refused(
        "lora_modules_to_save lora_task_type",
        "use_peft trains only adapters, on a causal language model",
        off=("none", "causal_lm"),
        only_with="use_peft",
    ),
    _refused(
        "set_weight_decay_on_bias_and_norm",
        "weight_decay applies to every weight, biases and norms included",
        off=_TRUE,
        only_with="weight_decay",
    ),
    _refused(
        "dataset_transform_fn",
        "rows are always templated, tokenised and filtered by length; make any other change in the data",
        off=("rlvr_tokenize_v1", "rlvr_max_length_filter_v1"),
    ),
    _refused("cache_dataset_only", "--dry_run fills the cache of prompts without training"),
    _refused(
        "resume_from_checkpoint",
        "the same command resumes a run, and `grpo train --from RUN` starts from another",
    ),
    _refused(
        "tokenizer_name tokenizer_name_or_path",
        "the model's own tokenizer is always used, so this can only repeat model_name_or_path",
        may_repeat="model_name_or_path",
    ),
    _refused(
        "tokenizer_revision",
        "the tokenizer is of the model's revision, so this can only repeat model_revision",
        off=("none", "main"),
        may_repeat="model_revision",
    ),
    _refused(
        "get_tokenizer_fn",
        "the tokenizer is used as it was saved, and no token is added to it",
        off=("get_tokenizer_tulu_v2_2",),
    ),
)

_SHARED = """
    activation_memory_budget active_sampling add_bos additive_format_reward advantage_normalization_type
    alpha apply_r1_style_format_reward apply_verifiable_reward async_steps beta chat_template_name
    checkpoint_state_freq clip_higher clip_lower compile_model dataset_mixer_eval_list
    dataset_mixer_eval_list_splits dataset_mixer_list dataset_mixer_list_splits eval_on_step_0
    eval_pass_at_k eval_response_length eval_top_p exp_name filter_zero_std_samples fsdp_num_replicas
    fsdp_shard_degree ground_truths_key hf_entity hf_repo_id hf_repo_revision inflight_updates
    keep_last_n_checkpoints kl_estimator learning_rate load_ref_policy local_eval_every loss_denominator
    loss_fn lr_scheduler_type mask_truncated_completions max_grad_norm max_length_verifier_max_length
    max_prompt_token_length model_dtype model_name_or_path model_revision no_resampling_pass_rate
    non_stop_penalty non_stop_penalty_value num_epochs num_learners_per_node num_mini_batches
    num_samples_per_prompt_rollout num_unique_prompts_rollout output_dir pack_length
    per_device_train_batch_size push_to_hub r1_style_format_reward record_entropy ref_policy_update_freq
    remap_verifier response_length rho_clamp_lower_bound rho_clamp_upper_bound
    rho_mask_lower_bound rho_mask_sequence_level rho_mask_tv_divergence rho_mask_upper_bound run_name
    save_freq seed sft_messages_key single_gpu_mode stop_strings system_prompt_override_file temperature
    total_episodes trust_remote_code use_rho_correction use_vllm_logprobs verification_reward
    vllm_enable_prefix_caching vllm_enforce_eager vllm_gpu_memory_utilization vllm_num_engines
    vllm_tensor_parallel_size vllm_top_p wandb_entity wandb_project_name warmup_ratio weight_decay
    with_tracking gradient_checkpointing sequence_parallel_size save_traces rollouts_save_path
    reward_aggregator mask_tool_use pass_tools_to_chat_template tools tool_call_names tool_configs
    tool_parser_type max_steps per_turn_max_tokens pool_size only_reward_good_outputs code_api_url
    code_max_execution_time code_pass_rate_reward_threshold code_apply_perf_penalty llm_judge_model
    llm_judge_max_tokens llm_judge_max_context_length llm_judge_temperature llm_judge_timeout
    apply_evolving_rubric_reward max_active_rubrics use_peft lora_r lora_alpha lora_target_modules
    max_seq_length max_train_steps load_in_4bit
"""
SHARED_NAMES = frozenset(_SHARED.split())
"""Settings named as in open-instruct. A prefix tries these first, so a new setting breaks no old script."""

FOREIGN_NAMES = frozenset(name for row in FOREIGN_FLAGS for name in row.names.split() if "*" not in name)


def foreign_row(name: str) -> ForeignFlags | None:
    rows = (row for row in FOREIGN_FLAGS if any(fnmatchcase(name, known) for known in row.names.split()))
    return next(rows, None)
