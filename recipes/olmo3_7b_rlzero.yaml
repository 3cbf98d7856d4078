# RL-Zero: the Olmo 3 7B base model on maths, with no SFT before, on 9 nodes of 8 GPUs.
exp_name: olmo3_7b_rlzero
model_name_or_path: allenai/Olmo-3-1025-7B

dataset_mixer_list: [allenai/Dolci-RL-Zero-Math-7B, 1.0]
dataset_mixer_list_splits: "train[:-16]"
dataset_mixer_eval_list: [allenai/Dolci-RL-Zero-Math-7B, 1.0]
dataset_mixer_eval_list_splits: "train[-16:]"
verifier: math
chat_template_name: olmo_thinker_rlzero
max_prompt_token_length: 2048
response_length: 16384

num_unique_prompts_rollout: 32
total_episodes: 768_000
active_sampling: true
no_resampling_pass_rate: 0.875
lr_scheduler_type: constant
eval_on_step_0: true
local_eval_every: 25
save_freq: 100
checkpoint_state_freq: 100

device: gpu
num_learners_per_node: [8, 8]
gradient_checkpointing: true
vllm_num_engines: 56
