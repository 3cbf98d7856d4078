# Qwen3-30B-A3B, a mixture of experts, on DAPO's maths problems, on 3 nodes of 8 GPUs.
exp_name: qwen3_30b_a3b
model_name_or_path: Qwen/Qwen3-30B-A3B-Base

dataset_mixer_list: ["open-r1/DAPO-Math-17k-Processed:en", 1.0]
dataset_mixer_list_splits: "train[:-64]"
dataset_mixer_eval_list: ["open-r1/DAPO-Math-17k-Processed:en", 1.0]
dataset_mixer_eval_list_splits: "train[-64:]"
prompt_key: prompt
ground_truths_key: solution
verifier: math
chat_template_name: qwen_instruct_user_boxed_math
max_prompt_token_length: 2048
response_length: 8192

num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 16
total_episodes: 256_000
active_sampling: true
lr_scheduler_type: constant
eval_pass_at_k: 32
eval_top_p: 0.95
save_freq: 100
checkpoint_state_freq: 100

device: gpu
num_learners_per_node: [8, 8]
gradient_checkpointing: true
vllm_num_engines: 4
vllm_tensor_parallel_size: 2
