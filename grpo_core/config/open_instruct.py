"""open-instruct's flags, and what becomes of those that are not settings here."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class ForeignFlags:
    """Flags that are recognised but set nothing. A name may hold `*`."""

    names: str
    instead: str
    """What happens in their place, for the user."""
    changes_learning: bool = False
    """Training without the feature would learn something else, so `grpo train` refuses the flags."""
    off: tuple[str, ...] = ("false", "f", "no", "n", "off", "none")
    """Values that do not ask for the feature."""
    may_repeat: str = ""
    """A setting whose value the flag may repeat, which asks for nothing either."""

    def blocks_training(self, value: Any, settings: Mapping[str, Any]) -> bool:
        words = value if isinstance(value, list) else [value]
        is_off = len(words) == 1 and str(words[0]).lower() in self.off
        repeats = self.may_repeat in settings and words == [settings[self.may_repeat]]
        return self.changes_learning and not (is_off or repeats)


FOREIGN_FLAGS = (
    ForeignFlags(
        "deepspeed_stage deepspeed_* gather_whole_model",
        "there is no DeepSpeed; the model is sharded with FSDP (see fsdp_shard_degree)",
    ),
    ForeignFlags(
        "try_launch_beaker_eval_jobs_on_weka *beaker* oe_eval_tasks oe_eval_max_length oe_eval_* "
        "eval_priority eval_workspace gs_*",
        "nothing is sent to Ai2's cluster; evaluation runs here (see local_eval_every)",
    ),
    ForeignFlags("checkpoint_state_dir", "checkpoints live in the run folder (see output_dir)"),
    ForeignFlags("vllm_sync_backend", "weight_transport chooses how weights reach the engines"),
    ForeignFlags("backend_timeout", "task_timeout limits every wait"),
    ForeignFlags("verbose", "there is one level of logging, and every sample is in the run folder"),
    ForeignFlags("send_slack_alerts", "alert_block names where alerts go"),
    ForeignFlags(
        "tokenizer_name*",
        "the model's own tokenizer is always used, so this can only repeat model_name_or_path",
        changes_learning=True,
        may_repeat="model_name_or_path",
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
    apply_evolving_rubric_reward max_active_rubrics
"""
SHARED_NAMES = frozenset(_SHARED.split())
"""Settings named as in open-instruct. A prefix tries these first, so a new setting breaks no old script."""

FOREIGN_NAMES = frozenset(name for row in FOREIGN_FLAGS for name in row.names.split() if "*" not in name)


def foreign_row(name: str) -> ForeignFlags | None:
    rows = (row for row in FOREIGN_FLAGS if any(fnmatchcase(name, known) for known in row.names.split()))
    return next(rows, None)
