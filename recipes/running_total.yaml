# SmolLM2-135M-Instruct in an environment of three turns, on one GPU. docs/tools.md walks through it.
# It must carry a total from each turn to the next. eval/pass_at_1 is the share of episodes with all three right.
exp_name: running_total
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: ["builtin:running_total", 1.0]
dataset_mixer_eval_list: ["builtin:running_total", 1.0]
tools: ["running_total.py:RunningTotal"]
chat_template_name: chatml
max_prompt_token_length: 32
per_turn_max_tokens: 16
response_length: 112

num_unique_prompts_rollout: 16
num_samples_per_prompt_rollout: 16
total_episodes: 5120  # 20 steps
async_steps: 1

advantage_normalization_type: standard
learning_rate: 2.0e-5
lr_scheduler_type: constant

eval_on_step_0: true
eval_pass_at_k: 4
