# Olmo 3 32B Think: maths, code, instructions and judged chat, on 18 nodes of 8 GPUs.
# The judge is served apart from these: set HOSTED_VLLM_API_BASE to its address.
exp_name: olmo3_32b_think
model_name_or_path: allenai/Olmo-3-32B-Think-DPO

dataset_mixer_list: [allenai/Dolci-Think-RL-32B, 1.0]
dataset_mixer_list_splits: "train[:-32]"
dataset_mixer_eval_list: [allenai/Dolci-Think-RL-32B, 1.0]
dataset_mixer_eval_list_splits: "train[-32:]"
chat_template_name: olmo_thinker
max_prompt_token_length: 2048
response_length: 32768

llm_judge_model: hosted_vllm/Qwen/Qwen3-32B
llm_judge_timeout: 600
llm_judge_max_tokens: 2048
llm_judge_max_context_length: 32768
code_pass_rate_reward_threshold: 0.99

num_unique_prompts_rollout: 64
total_episodes: 10_000_000
active_sampling: true
learning_rate: 2.0e-6
lr_scheduler_type: constant
local_eval_every: 50
save_freq: 25
checkpoint_state_freq: 100

device: gpu
num_learners_per_node: [8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8]
fsdp_shard_degree: 32
gradient_checkpointing: true  # an activation_memory_budget of 0.1 would not fit in 80 GiB
vllm_num_engines: 6
vllm_tensor_parallel_size: 8
