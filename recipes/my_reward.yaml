# Your own data and your own reward, on a CPU or one GPU. docs/rewards.md walks through it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
exp_name: my_reward

dataset_mixer_list: [my_reward.csv, 1.0]
dataset_mixer_list_splits: ["train[:-8]"]
dataset_mixer_eval_list: [my_reward.csv, 1.0]
dataset_mixer_eval_list_splits: ["train[-8:]"]

reward_functions: ["my_reward.py:order_number", "my_reward.py:variety"]
reward_weights: [1, 0] # variety is recorded, not trained on

num_unique_prompts_rollout: 4
total_episodes: 640
max_prompt_token_length: 96
response_length: 24
async_steps: 0
learning_rate: 1.0e-5
lr_scheduler_type: constant
eval_on_step_0: true
local_eval_every: 10
