# Qwen3-1.7B plays Wordle, on two GPUs. Each row's env_config holds its word. Not yet run on a GPU.
exp_name: wordle
model_name_or_path: Qwen/Qwen3-1.7B

dataset_mixer_list: ["builtin:wordle", 1.0]
dataset_mixer_eval_list: ["builtin:wordle", 1.0]
template_kwargs: {enable_thinking: false}
max_prompt_token_length: 128
per_turn_max_tokens: 512
response_length: 3584

num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 16
total_episodes: 102400  # 200 steps
async_steps: 2

lr_scheduler_type: constant

eval_on_step_0: true
local_eval_every: 25
eval_pass_at_k: 4
