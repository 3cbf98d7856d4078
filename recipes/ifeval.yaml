# SmolLM2-135M-Instruct learns to follow formatting instructions, on one GPU.
# The prompts are Google's IFEval (CC BY 4.0): 441 to train on, and the other 100 held out.
# A model trained this way has seen the benchmark, so do not report its IFEval score as one.
exp_name: ifeval
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: [google/IFEval, 1.0]
dataset_mixer_list_splits: ["train[:441]"]
dataset_mixer_eval_list: [google/IFEval, 1.0]
dataset_mixer_eval_list_splits: ["train[441:]"]
verifier: ifeval
verification_reward: 1
max_prompt_token_length: 512
response_length: 256

num_unique_prompts_rollout: 32
total_episodes: 20480  # 80 steps
async_steps: 1

advantage_normalization_type: standard
learning_rate: 3.0e-5
lr_scheduler_type: constant
warmup_ratio: 0.05
pack_length: 16384

eval_on_step_0: true
local_eval_every: 10
eval_pass_at_k: 4
