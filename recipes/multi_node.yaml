# Qwen3-8B on code, on two nodes of 8 GPUs: one trains, and one generates. It is short, to try a cluster.
exp_name: multi_node
model_name_or_path: Qwen/Qwen3-8B

dataset_mixer_list: [allenai/Dolci-RL-Zero-Code-7B, 1.0]
dataset_mixer_list_splits: "train[:-16]"
dataset_mixer_eval_list: [allenai/Dolci-RL-Zero-Code-7B, 1.0]
dataset_mixer_eval_list_splits: "train[-16:]"
chat_template_name: tulu_thinker
stop_strings: ["</answer>"]
max_prompt_token_length: 2048
response_length: 4096

num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 16
total_episodes: 10_000
async_steps: 4
active_sampling: true
learning_rate: 5.0e-7
lr_scheduler_type: constant
local_eval_every: 5
checkpoint_state_freq: 2

device: gpu
num_learners_per_node: [8]
pack_length: 20480
activation_memory_budget: 0.25
vllm_num_engines: 4
vllm_tensor_parallel_size: 2
