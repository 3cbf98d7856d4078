"""`grpo score`."""

import json
import os
import subprocess
import sys
from importlib import resources

import pytest
from support.paths import DATA
from support.scoring import TOKENIZER
from support.stored import Writer, group

from grpo_core.common.errors import InputError, RunError
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_flows.cli import score
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow

CASES = DATA / "cases"


@pytest.fixture
def run(tmp_path, capfd):
    def run(content, **settings):
        if not isinstance(content, str):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / "rows").write_text(content)
        score.run(str(tmp_path / "rows"), RunConfig().with_settings({"num_reward_workers": 1, **settings}))
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    return run


def test_each_row_gets_its_unscaled_score_and_its_reward_in_order(run):
    rows = [
        {"dataset": "GSM8K", "response": 18, "ground_truth": 18.0},
        {"dataset": "string_f1", "response": "go go go", "ground_truth": ["stop", "go"]},
        {"dataset": ["gsm8k", "puzzle"], "response": "4", "ground_truth": ["4", "4"]},
        {"dataset": "gsm8k", "response": "3", "ground_truth": "3", "finish_reason": "length"},
        {"dataset": "max_length", "response": None, "ground_truth": 100, "num_response_tokens": "1.5E+02"},
        *({"dataset": "gsm8k", "response": "7", "ground_truth": n} for n in range(100)),
    ]
    lines = run(rows, non_stop_penalty=True, max_length_verifier_max_length=200)
    assert [line["score"] for line in lines] == [1, 0.5, 2, 0, 0.75, *(n == 7 for n in range(100))]
    assert [line["reward"] for line in lines[:5]] == [10, 5, 20, 0, 7.5]
    assert [line["dataset"] for line in lines[:3]] == ["gsm8k", "string_f1", ["gsm8k", "puzzle"]]


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("grading", {}),
        ("nested-truth", {"verifier": "math"}),
        ("solution-as-truth", {"verifier": "math"}),
        (
            "reward-returns-none",
            {"reward_functions": [f"{CASES}/reward-returns-none.py:{f}" for f in ("sums", "shouts")]},
        ),
        ("score-dict", {"reward_functions": [f"{CASES}/score-dict.py"]}),
    ],
)
def test_each_case_gets_its_right_score(run, file, settings):
    text = (CASES / f"{file}.jsonl").read_text()
    lines = run(text, allow_unsandboxed_code=True, **settings)
    assert [line["score"] for line in lines] == [json.loads(row)["expected"] for row in text.splitlines()]


def test_thinking_that_the_prompt_opened_must_be_closed(run):
    responses = [r"Perhaps \boxed{7}", r"Hm.</think>\boxed{7}"]
    rows = [{"dataset": "math", "ground_truth": 7, "prompt": "Sum?", "response": text} for text in responses]
    prefill = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "<think>First,"}]
    assert [line["score"] for line in run(rows)] == [1, 1]
    assert [line["score"] for line in run(rows, chat_template_name="tulu_thinker")] == [0, 1]
    assert [line["score"] for line in run([row | {"prompt": prefill} for row in rows])] == [0, 1]


def test_a_spreadsheet_with_plain_columns_is_mapped_as_in_training(run):
    table = "\ufeffQuestion;Answer;Response\r\n\r\nHow many?;So #### 1,200;1200\r\n;5;6\r\n"
    assert [line["score"] for line in run(table, verifier="gsm8k")] == [1, 0]


def test_adjacent_rows_of_one_prompt_are_a_group_and_prints_stay_out_of_the_output(run, tmp_path):
    code = (
        "print(1)\ndef reward(samples):\n print(2)\n return [len(samples) * len(s.prompt) for s in samples]"
    )
    (tmp_path / "size.py").write_text(code)
    lines = run("prompt,response\na,1\na,2\nbbb,3\n", reward_functions=[f"{tmp_path}/size.py"])
    assert [line["score"] for line in lines] == [2, 2, 3]


def test_a_recipe_gives_the_rewards_and_flags_override_it(tmp_path, capfd):
    (tmp_path / "rows.csv").write_text("response,answer\n4,4\n")
    (tmp_path / "mine.yaml").write_text("verifier: gsm8k\nverification_reward: 2\nnum_reward_workers: 1")
    assert main(["score", f"{tmp_path}/rows.csv", f"{tmp_path}/mine.yaml", "--verification_reward", "3"]) == 0
    assert json.loads(capfd.readouterr().out)["reward"] == 3


@pytest.mark.parametrize("command", ["score", "rescore"])
def test_a_key_that_a_reward_prints_does_not_reach_the_terminal(command, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GRADER_API_KEY", "made-up-4471")
    code = "import os\ndef reward(sample): return print('Asking with', os.environ['GRADER_API_KEY']) or 1"
    (tmp_path / "loud.py").write_text(code)
    (tmp_path / "rows.csv").write_text("response\na\n")
    Writer(tmp_path / "run").step(group("a", ("1", 0.0), ("2", 0.0)))
    subject = tmp_path / ("run" if command == "rescore" else "rows.csv")

    flags = ["--reward_functions", f"{tmp_path}/loud.py", "--num_reward_workers", "1"]
    assert main([command, str(subject), *flags]) == 0

    shown = "".join(capfd.readouterr())
    assert "Asking with $GRADER_API_KEY" in shown and "made-up" not in shown


def test_a_reward_that_fails_is_shown_and_fails_the_command(run, tmp_path, capfd):
    (tmp_path / "ratio.py").write_text("def reward(sample): return 1 / int(sample.response)")
    with pytest.raises(RunError, match="1 of 2 rows could not be scored"):
        run("response\n0\n2\n", reward_functions=[f"{tmp_path}/ratio.py"])
    failed, fine = map(json.loads, capfd.readouterr().out.splitlines())
    assert (failed["score"], fine["score"]) == (None, 0.5)
    assert failed["error"] == "ratio: ZeroDivisionError: division by zero (ratio.py, line 1)"


@pytest.mark.slow
def test_the_models_tokenizer_counts_tokens_when_no_column_does(run, tmp_path):
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    rows = [{"dataset": "max_length", "response": "four", "ground_truth": 2}]
    assert run(rows, model_name_or_path=str(tmp_path), max_length_verifier_max_length=8)[0]["score"] == 0.75


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("dataset,ground_truth\ngsm8k,1", "line 2: it has no 'response'"),
        ("dataset,response\ngsm8k,1", "line 2: it has no ground truth"),
        ("dataset,response,ground_truth\ngsm8k,1,", "line 2: its ground truth is blank"),
        ("response,ground_truth\n1,1", "--verifier"),
        ("dataset,response,ground_truth\ngsm9k,1,1", "did you mean 'gsm8k'"),
        ("dataset,response,ground_truth\ngsm8k,1,1\nifeval,1,1", "line 3: expected"),
        ("dataset,response,ground_truth\nmax_length,1,1", "line 2: a length verifier needs"),
        ("dataset,response,ground_truth,num_response_tokens\nmax_length,1,1,1.000", "must be a whole number"),
        ('{"dataset": "gsm8k", "response": ["1"], "ground_truth": "1"}', "'response' must be text"),
    ],
)
def test_bad_input_is_named_before_anything_is_scored(run, capfd, content, message):
    with pytest.raises(InputError, match=message):
        run(content)
    assert capfd.readouterr().out == ""


def test_the_shipped_recipes_reward_scores_its_example_responses(capfd, model_folder):
    config = load_config("my_reward", ["--model_name_or_path", str(model_folder("llama"))])
    score.run(str(resources.files("grpo_recipes") / "my_reward_responses.csv"), config)
    lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [line["score"] for line in lines] == [1, 0.5, 0]
    assert [line["parts"]["function/variety"] for line in lines] == [1, 1, 1]


def test_a_remapped_row_is_scored_as_its_verifiers_own(run):
    rows = [{"dataset": "my_gsm", "question": "?", "answer": "2+2 is 4\n#### 4", "response": "4"}]
    assert run(rows, remap_verifier=["my_gsm=gsm8k"])[0]["score"] == 1


@pytest.mark.parametrize("table", ["Answer,response\n4,4", "prompt,Answer,response\nq,4,4"])
def test_a_reward_sees_the_same_columns_with_or_without_a_prompt(run, tmp_path, table):
    (tmp_path / "same.py").write_text("def reward(s): return s.ground_truth == s.row['answer'] == s.response")
    assert run(table, reward_functions=[f"{tmp_path}/same.py"])[0]["score"] == 1


def test_a_reward_sees_the_system_prompt_as_in_training(run, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.\n")
    (tmp_path / "sees.py").write_text("def reward(s): return s.messages[0]['content'] == 'Be brief.'")
    settings = {"system_prompt_override_file": f"{tmp_path}/system.txt"}
    assert run("prompt,response\nq,4", reward_functions=[f"{tmp_path}/sees.py"], **settings)[0]["score"] == 1


def test_a_failure_at_weight_0_is_warned_of_once(run, tmp_path, caplog):
    (tmp_path / "broken.py").write_text("def reward(sample): return 1 / 0")
    settings = {"verifier": "gsm8k", "reward_functions": [f"{tmp_path}/broken.py"], "reward_weights": [0]}
    assert [line["score"] for line in run("answer,response\n4,4\n5,4", **settings)] == [1, 0]
    assert sum("broken failed" in message for message in caplog.messages) == 1


def test_a_reader_that_stops_early_ends_the_command_quietly(tmp_path):
    (tmp_path / "rows.csv").write_text("dataset,answer,response\ngsm8k,4,4")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "grpo_flows.cli", "score", tmp_path / "rows.csv"]
    with open(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
