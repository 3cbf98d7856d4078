# Qwen3-4B-Base on DAPO's maths problems, on one node of 8 GPUs.
exp_name: qwen3_4b_dapo
model_name_or_path: Qwen/Qwen3-4B-Base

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

num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 16
total_episodes: 128_000
async_steps: 4
active_sampling: true
lr_scheduler_type: constant
eval_pass_at_k: 32
eval_top_p: 0.95
save_freq: 100
checkpoint_state_freq: 100

device: gpu
num_learners_per_node: [4]
activation_memory_budget: 0.5
vllm_num_engines: 4
