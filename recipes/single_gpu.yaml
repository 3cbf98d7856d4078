# Qwen3-1.7B on GSM8K, with the learner and the engine on one GPU of 80 GB. A first run before a large one.
exp_name: single_gpu
model_name_or_path: Qwen/Qwen3-1.7B
single_gpu_mode: true

dataset_mixer_list: [ai2-adapt-dev/rlvr_gsm8k_zs, 1.0]
dataset_mixer_list_splits: "train[:-64]"
dataset_mixer_eval_list: [ai2-adapt-dev/rlvr_gsm8k_zs, 1.0]
dataset_mixer_eval_list_splits: "train[-64:]"
chat_template_name: r1_simple_chat_postpend_think
stop_strings: ["</answer>"]
apply_r1_style_format_reward: true
max_prompt_token_length: 512
response_length: 512
temperature: 0.7

num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 4
total_episodes: 3200
async_steps: 1
learning_rate: 3.0e-7
local_eval_every: 20
