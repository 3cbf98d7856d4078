# SmolLM2-135M-Instruct on sums of two numbers from 0 to 12. It takes minutes on two CPU cores.
# The model can already add. What it learns is to give the sum and stop, within 12 tokens.
exp_name: quickstart
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: ["builtin:addition", 1.0]
dataset_mixer_eval_list: ["builtin:addition", 1.0]
chat_template_name: chatml
max_prompt_token_length: 32
response_length: 12
verification_reward: 1
non_stop_penalty: true

num_unique_prompts_rollout: 4
total_episodes: 640  # 20 steps
async_steps: 0

advantage_normalization_type: standard
learning_rate: 3.0e-5  # in so few steps, smaller updates would be lost to bfloat16 on a GPU
lr_scheduler_type: constant
pack_length: 512

eval_on_step_0: true
eval_pass_at_k: 2
