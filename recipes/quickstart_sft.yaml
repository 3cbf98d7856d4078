# Teaches the base model SmolLM2-135M to answer small sums in a chat, and then stop. It runs on two CPU cores.
objective: sft
exp_name: quickstart_sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M

dataset_mixer_list: ["builtin:addition_answers", 1.0]
dataset_mixer_eval_list: ["builtin:addition_answers", 1.0]
chat_template_name: chatml
max_seq_length: 64

examples_per_step: 16
max_train_steps: 20
learning_rate: 3.0e-4
eval_on_step_0: true
