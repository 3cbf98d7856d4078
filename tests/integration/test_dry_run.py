"""`--dry_run` makes the checks of a start, shows what the model will read, and starts nothing."""

import json

import pytest
from support.paths import DATA
from support.running import write_recipe
from support.started import store_steps

from grpo_core.config.loading import load_config
from grpo_core.run.setup import check_run
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path, model_folder):
    return write_recipe(tmp_path, model_folder("llama"), total_episodes=640)


def shown(capsys, *words):
    assert main([*map(str, words), "--dry_run"]) == 0
    return capsys.readouterr().out


def test_the_length_and_the_first_prompt_are_shown_and_no_run_is_made(recipe, tmp_path, capsys):
    (template := tmp_path / "template.jinja").write_text("q {{ messages[0].content }} a")
    output = shown(capsys, "train", recipe, "--chat_template_name", template, "--stop_strings", "\n")
    assert "Stops at      </s> '\\n'\n" in output
    assert "20, each of 4 prompts: 2.00 passes over 40\n" in output
    assert "First prompt  q say 0 a\nGround truth  7 (for gsm8k)\n" in output
    assert not (tmp_path / "run").exists()


def test_training_with_the_objective_eval_only_evaluates(recipe, capsys):
    output = shown(capsys, "train", recipe, "--objective", "eval", "--run_name", "none")
    assert "__eval__" in output and "Steps         0\n" in output and "say 0" in output


def test_a_mistake_is_refused_as_a_start_would_refuse_it(recipe, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": ')
    assert main(["train", recipe, "--dry_run"]) == 2
    assert "prompts.jsonl, line 2" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--dry_run", "--dry-run"])
def test_the_flag_may_come_first_and_an_output_dir_that_is_a_file_is_named(flag, recipe, capsys):
    assert main(["train", flag, recipe, "--output_dir", recipe]) == 2
    assert "--output_dir: cannot use" in capsys.readouterr().err


def test_a_value_after_the_flag_is_not_taken_for_part_of_another_setting(recipe, capsys):
    assert main(["train", recipe, "--stop_strings", "a", "--dry_run", "False"]) == 2
    assert "--dry_run takes no value" in capsys.readouterr().err


def test_a_resume_tries_its_rewards_too(recipe, tmp_path, capsys):
    run = store_steps(load_config(recipe), 1).url
    (reward := tmp_path / "slip.py").write_text("def reward(sample): return 1 / 0")
    assert main(["resume", run, "--reward_functions", str(reward), "--dry_run"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_slow_reward_gets_its_whole_time_limit(recipe, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("grpo_core.run.preflight.TRIAL_SECONDS", 0.1)
    (reward := tmp_path / "slow.py").write_text("import time\ndef reward(sample): return time.sleep(1) or 1")
    assert "passed" in shown(capsys, "train", recipe, "--reward_functions", reward)
    flags = ["--reward_functions", str(reward), "--reward_function_timeout", "0.2", "--dry_run"]
    assert main(["train", recipe, *flags]) == 1
    assert "took over 0.2 s" in capsys.readouterr().err


def test_a_reward_that_fails_its_trial_fails_the_dry_run_and_its_error_stays_text(recipe, tmp_path, capsys):
    (reward := tmp_path / "slip.py").write_text("def reward(sample): raise ValueError(chr(27) + '[2J')")
    assert main(["train", recipe, "--reward_functions", str(reward), "--dry_run"]) == 1
    output, errors = capsys.readouterr()
    assert "First prompt" in output and "passed" not in output
    assert "ValueError: \\x1b[2J" in errors


def test_what_a_reward_prints_is_shown_as_text_even_if_it_then_fails(recipe, tmp_path, capsys):
    (reward := tmp_path / "quiet.py").write_text("def reward(sample): return 1")
    assert "Trials print" not in shown(capsys, "train", recipe, "--reward_functions", reward)
    source = "def reward(sample): return print(sample.response, chr(27) + '[2J') or 1 / 0"
    (reward := tmp_path / "loud.py").write_text(source)
    assert main(["train", recipe, "--reward_functions", str(reward), "--dry_run"]) == 1
    assert "Trials print  The answer is 1. \\x1b[2J\n" in capsys.readouterr().out


def test_a_rows_text_cannot_command_the_terminal(recipe, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "a", "answer": "\x1b[2J" + "7" * 9000}))
    output = shown(capsys, "train", recipe, "--verifier", "string_f1")
    assert "\\x1b[2J777" in output
    assert len(output) < 5000


def test_a_resume_and_a_branch_count_the_stored_steps_and_change_nothing(recipe, tmp_path, capsys):
    run = store_steps(load_config(recipe), 3).url
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "Stored already: 3\n" in shown(capsys, "resume", run, "--learning_rate", "1e-4")
    assert "Stored already: 2\n" in shown(capsys, "train", "--from", run, "--step", 2)
    assert main(["resume", run, "--seed", "1", "--dry_run"]) == 2
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_given_conversations_show_which_tokens_are_trained_on(model_folder, tmp_path, capsys):
    turns = zip(["user", "assistant"] * 2, ["say 1", "one", "say 2", "two"], strict=True)
    rows = {
        "sft": {"messages": [{"role": role, "content": text} for role, text in turns]},
        "dpo": {"prompt": "say 1", "chosen": "one", "rejected": "two"},
    }
    lines = {}
    for objective, row in rows.items():
        (data := tmp_path / f"{objective}.jsonl").write_text(json.dumps(row))
        flags = ["--model_name_or_path", model_folder("llama"), "--dataset_mixer_list", data, 1.0]
        output = shown(capsys, objective, *flags, "--max_seq_length", 64, "--output_dir", tmp_path)
        lines[objective] = {(line[:14].strip(), line[14:17]) for line in output.splitlines()}
    assert {("Trained on", "one"), ("Trained on", "two")} <= lines["sft"]
    assert {("Chosen", "one"), ("Rejected", "two")} <= lines["dpo"]


@pytest.mark.parametrize("name", ["nested-truth.jsonl", "solution-as-truth.jsonl"])
def test_verl_rows_and_worked_solutions_train_as_they_are(name, recipe):
    file = DATA / "cases" / name
    flags = [
        "--dataset_mixer_list",
        str(file),
        "1",
        "--verifier",
        "math",
        "--max_prompt_token_length",
        "none",
    ]
    inputs = check_run(load_config(recipe, flags)).inputs
    rows = list(map(json.loads, file.read_text().splitlines()))

    truths = [row.get("solution") or row["reward_model"]["ground_truth"] for row in rows]
    assert [prompt.ground_truths for prompt in inputs.prompts] == [(truth,) for truth in truths]


def test_a_file_of_answers_that_are_not_numbers_is_refused_with_its_rows(recipe, tmp_path, capsys):
    answers = ["#N/A", "#DIV/0!", "NaN", "null", "true", "seven"]
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"q,{answer}\n" for answer in answers))
    assert main(["train", recipe, "--dataset_mixer_list", f"{tmp_path}/a.csv", "1", "--dry_run"]) == 2
    said = capsys.readouterr().err
    assert "more than 5%" in said and all(f"line {line}: " in said for line in range(2, 7))


def test_a_label_in_dataset_is_no_error_beside_the_users_own_reward(recipe, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,dataset\nq,orders\n")
    (tmp_path / "mine.py").write_text("def reward(samples): return [1] * len(samples)")
    flags = ["--dataset_mixer_list", tmp_path / "a.csv", 1, "--reward_functions", tmp_path / "mine.py"]
    assert "First prompt  <s>q" in shown(capsys, "train", recipe, *flags, "--verifier", "none")
