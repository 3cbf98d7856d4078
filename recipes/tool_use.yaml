# Qwen3-1.7B on grade-school maths (GSM8K, by OpenAI; MIT licence) with a Python tool, on two GPUs.
# Its programs run in a sandbox, which needs bubblewrap. Not yet run on a GPU.
exp_name: tool_use
model_name_or_path: Qwen/Qwen3-1.7B

dataset_mixer_list: ["openai/gsm8k:main", 1.0]
dataset_mixer_eval_list: ["openai/gsm8k:main", 256]
verifier: gsm8k
tools: [python]
only_reward_good_outputs: true  # an answer counts only if the tool was used, and no call failed
template_kwargs: {enable_thinking: false}
max_prompt_token_length: 512
response_length: 1024

num_unique_prompts_rollout: 32
total_episodes: 25600  # 100 steps
async_steps: 2

lr_scheduler_type: constant

eval_on_step_0: true
local_eval_every: 20
