# SmolLM2-135M-Instruct on grade-school maths (GSM8K, by OpenAI; MIT licence), on one GPU.
# It shows the set-up. A model this small solves 2% of the problems, before and after.
exp_name: gsm8k
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: ["openai/gsm8k:main", 1.0]
dataset_mixer_eval_list: ["openai/gsm8k:main", 1.0]
verifier: gsm8k
max_prompt_token_length: 320
response_length: 256
temperature: 0.7

num_unique_prompts_rollout: 32
num_samples_per_prompt_rollout: 16
total_episodes: 10240  # 20 steps
async_steps: 1

learning_rate: 3.0e-5
lr_scheduler_type: constant
pack_length: 16384

eval_on_step_0: true
eval_pass_at_k: 4
