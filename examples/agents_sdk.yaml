# An agent of the OpenAI Agents SDK. agents_sdk.py says how to run it.
exp_name: agents_sdk
model_name_or_path: Qwen/Qwen3-0.6B
template_kwargs: {enable_thinking: false}

rollout: agents_sdk.py
dataset_mixer_list: [prices.csv, 1.0]
max_prompt_token_length: 448
response_length: 64

num_unique_prompts_rollout: 8
max_train_steps: 20
