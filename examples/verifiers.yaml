# A verifiers environment. Start verifiers_server.py first; it says how.
exp_name: verifiers
model_name_or_path: Qwen/Qwen3-0.6B
template_kwargs: {enable_thinking: false}

rollout: remote.py
dataset_mixer_list: [indices.csv, 1.0]
max_prompt_token_length: 448
response_length: 16

num_unique_prompts_rollout: 8
max_train_steps: 20
