# Deep research in the manner of DR Tulu: search, browse and cite, graded by rubrics that evolve. 16 GPUs.
# It needs SERPER_API_KEY, S2_API_KEY, JINA_API_KEY and OPENAI_API_KEY, all for services that may charge.
# The sizes are those of open-instruct's recipe, with a Qwen3 model. Not yet run on a GPU or those services.
exp_name: dr_tulu
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507

dataset_mixer_list: [rl-research/dr-tulu-rl-data, 1.0]
dataset_mixer_list_splits: ["train[:-32]"]
dataset_mixer_eval_list: [rl-research/dr-tulu-rl-data, 1.0]
dataset_mixer_eval_list_splits: ["train[-32:]"]
system_prompt_override_file: dr_tulu.txt
max_prompt_token_length: 2048
response_length: 16384

tools: [serper_search, jina_browse, s2_search]
tool_call_names: [google_search, browse_webpage, snippet_search]
tool_configs: [{}, {max_chars: 8000}, {num_results: 4, pool_size: 100}]
tool_parser_type: vllm_hermes
# What a new Semantic Scholar key allows. One search an episode then takes 12 days in all, so ask for more.
tool_rate_limits: {s2_search: 1}
task_timeout: 14400
pool_size: 256
max_steps: 10

remap_verifier: [general_rubric=rubric]
apply_evolving_rubric_reward: true
max_active_rubrics: 5

num_unique_prompts_rollout: 8
num_samples_per_prompt_rollout: 32
total_episodes: 1024000  # 4,000 steps
async_steps: 4
active_sampling: true

learning_rate: 5.0e-7
lr_scheduler_type: constant
beta: 0.001
kl_estimator: 3

num_learners_per_node: [8]
vllm_num_engines: 8
checkpoint_state_freq: 100
