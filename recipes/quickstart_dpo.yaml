# Teaches a model to prefer the right sum to one that is slightly off. It runs on two CPU cores.
objective: dpo
exp_name: quickstart_dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

dataset_mixer_list: ["builtin:addition_answers", 160]
dataset_mixer_eval_list: ["builtin:addition_answers", 1.0]
chat_template_name: chatml
max_seq_length: 64

examples_per_step: 16
learning_rate: 1.0e-5
eval_on_step_0: true
