# A small model writes short functions, which are tested in the sandbox. It needs bubblewrap.
# The 32 tasks are model-written, and only show the format. docs/code-and-judges.md has the rest.
exp_name: code
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: [code.csv, 1.0]
dataset_mixer_list_splits: ["train[:-8]"]
dataset_mixer_eval_list: [code.csv, 1.0]
dataset_mixer_eval_list_splits: ["train[-8:]"]
verifier: code
code_pass_rate_reward_threshold: 0.99 # all the tests, or nothing

num_unique_prompts_rollout: 4
total_episodes: 960 # 30 steps
max_prompt_token_length: 128
response_length: 128
learning_rate: 1.0e-5
lr_scheduler_type: constant
eval_on_step_0: true
local_eval_every: 10
eval_pass_at_k: 4
