# A small model explains things to a child, and a judge grades it against a reference answer.
# It needs the `judge` extra and OPENAI_API_KEY, and spends money. docs/code-and-judges.md has other judges.
# The 24 prompts and references are model-written, and only show the format.
exp_name: judge
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: [judge.csv, 1.0]
dataset_mixer_list_splits: ["train[:-4]"]
dataset_mixer_eval_list: [judge.csv, 1.0]
dataset_mixer_eval_list_splits: ["train[-4:]"]

verifier: general-quality_ref
llm_judge_model: openai/gpt-4.1-mini
llm_judge_max_tokens: 512
llm_judge_budget: 1 # dollars

num_unique_prompts_rollout: 4
total_episodes: 640 # 20 steps
max_prompt_token_length: 96
response_length: 80
learning_rate: 1.0e-5
lr_scheduler_type: constant
eval_on_step_0: true
local_eval_every: 10
