"""Writes tests/format_2, a small run in that stored format: `python tests/support/write_format_2.py`.

Once the format has been released, the sample must never be written again. It starts from the model, prompts
and reward of tests/format_1, and like that run has three steps, a checkpoint after two, and its model.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
FLAGS = """--model_name_or_path start --reward_functions reward.py --verifier gsm8k --run_name run
    --dataset_mixer_list prompts.jsonl 1 --dataset_mixer_eval_list prompts.jsonl 2 --device cpu --output_dir .
    --num_unique_prompts_rollout 2 --num_samples_per_prompt_rollout 4 --response_length 4 --async_steps 1
    --max_train_steps 3 --learning_rate 0.01 --lr_scheduler_type constant --checkpoint_state_freq 2"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="runs-") as home:
        shutil.copytree(TESTS / "format_1", home, ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
        subprocess.run(
            [sys.executable, "-m", "grpo_flows.cli", "train", *FLAGS.split()], cwd=home, check=True
        )
        shutil.rmtree(Path(home, "run/checkpoints/000003"))
        shutil.rmtree(TESTS / "format_2", ignore_errors=True)
        unneeded = shutil.ignore_patterns("train.log", "report.html", "leases")
        shutil.copytree(Path(home, "run"), TESTS / "format_2/run", ignore=unneeded)
