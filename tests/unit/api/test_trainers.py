"""What a trainer makes of its arguments, and what a run keeps of them. No flow is started."""

import asyncio
import functools
import json
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.scoring import completion

from grpo_core import InputError
from grpo_core.algorithm.custom import load_custom
from grpo_core.analysis import rescore
from grpo_core.analysis.rescore import rescore_with
from grpo_core.analysis.stored_run import open_run
from grpo_core.config.lookups import missing_files
from grpo_core.config.naming import run_name
from grpo_core.config.settings import all_settings
from grpo_core.rewards.scorer import Scorer
from grpo_core.run.branching import plan_branch, plan_replay
from grpo_core.run.claim import record_run
from grpo_core.run.evaluation import for_evaluation
from grpo_core.run.setup import check_run
from grpo_core.store.folder import RunFolder
from grpo_core.store.given import given_references
from grpo_core.store.log import Footer
from grpo_flows import DPOTrainer, GRPOTrainer, SFTTrainer
from grpo_flows.api.keywords import CHOICES, RENAMED
from grpo_flows.cli.main import main

ROWS = [{"prompt": f"say {i}", "answer": i, "tags": ["a"]} for i in range(4)]


def shorter_than(limit):
    return lambda completions, **_: [float(len(text) < limit) for text in completions]


def config_of(kind=GRPOTrainer, **keywords):
    with kind(**{"model": "a/b", "train_dataset": ROWS} | keywords)._configured() as (config, _):
        return config


def test_importing_the_package_loads_no_heavy_library():
    program = "import sys, grpo_flows; print({'prefect', 'torch', 'ray', 'duckdb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("keywords", "scale"),
    [
        ({"reward_funcs": shorter_than(3)}, 1),
        ({"rollout": lambda row, client: 1}, 1),
        ({"reward_funcs": shorter_than(3), "verification_reward": 10}, 10),
        ({"rollout": lambda row, client: 1, "verification_reward": 10}, 10),
        ({"reward_funcs": shorter_than(3), "recipe": "gsm8k"}, 10),
        ({"verifier": "gsm8k"}, 10),
    ],
)
def test_what_a_function_or_an_agent_returns_is_not_scaled_unasked(keywords, scale):
    assert config_of(**keywords).rewards.verification_reward == scale


def test_a_pasted_config_of_trls_is_taken(caplog):
    pasted = {"loss_type": "grpo", "log_completions": True, "save_strategy": "steps", "fp16": False}
    assert config_of(**pasted).loss.loss_denominator == "sample"
    assert caplog.messages == ["These keywords have no effect here: log_completions."]


def test_trls_names_are_settings():
    assert {*RENAMED.values(), *(name for name, _ in CHOICES.values())} <= all_settings().keys()
    keywords = {"max_steps": 7, "max_tool_calling_iterations": 2, "num_generations": 4, "epsilon": 0.1}
    config = config_of(**keywords, scale_rewards="group", report_to=["tensorboard"], output_dir=Path("a b"))
    expected = {"max_train_steps": 7, "max_steps": 2, "num_samples_per_prompt_rollout": 4, "clip_lower": 0.1}
    expected |= {"clip_higher": 0.1, "advantage_normalization_type": "standard", "with_tensorboard": True}
    assert (expected | {"output_dir": "a b"}).items() <= config.flat().items()
    assert config_of(SFTTrainer, max_length=64, max_steps=-1).supervised.max_seq_length == 64


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, ("dpo_norm", 5)),
        ({"beta": 0.2}, ("dpo", 0.2)),
        ({"loss_type": ["sigmoid"]}, ("dpo", 0.1)),
        ({"loss_type": "dpo_norm", "beta": 3}, ("dpo_norm", 3)),
    ],
)
def test_trls_beta_goes_with_trls_loss(keywords, expected):
    config = config_of(DPOTrainer, **keywords)
    assert (config.supervised.loss_type, config.beta) == expected


def test_the_same_rows_in_any_form_name_the_same_run_and_any_edit_another():
    def name(rows=ROWS, limit=3):
        return run_name(config_of(train_dataset=rows, reward_funcs=shorter_than(limit)))

    with_arrays = [row | {"answer": np.int64(row["answer"]), "tags": np.array(["a"])} for row in ROWS]
    assert name() == name(pd.DataFrame(ROWS)) == name(with_arrays)
    assert len({name(), name(ROWS[1:]), name(limit=4)}) == 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_generations": 1}, r"\n  num_generations: must be 2 or more"),
        ({"lerning_rate": 1}, r"lerning_rate: unknown keyword; did you mean learning_rate\?"),
        ({"adam_beta2": 0.9}, "adam_beta2: unknown keyword; docs/settings.md"),
        (
            {"loss_type": "sapo", "warmup_steps": 5},
            'must be "dapo" or "grpo".*\nwarmup_steps: give warmup_ratio',
        ),
        ({"model": None}, "model: is required"),
        ({"model": object()}, "save_pretrained"),
        ({"max_completion_length": 4, "response_length": 5}, "means the same as max_completion_length"),
        (
            {"scale_rewards": "batch", "args": object()},
            "scale_rewards: must be one of.*\nargs: give its fields",
        ),
        ({"train_dataset": {"train": ROWS}}, "train_dataset is a dict of 'train'. Give one split"),
        ({"train_dataset": iter(ROWS)}, "must be a Dataset, a DataFrame or a list"),
        ({"train_dataset": ["say 1", "say 2"]}, "train_dataset, row 1: a row must be a dict"),
        ({"eval_dataset": [*ROWS, {"image": b""}]}, "eval_dataset, row 5: it holds a bytes"),
        ({"reward_funcs": functools.partial(print, threading.Lock())}, "reward_funcs print uses.*lock"),
        ({"callbacks": [object()]}, "callbacks: each must be a function"),
    ],
)
def test_a_mistake_is_one_error_in_the_callers_words(keywords, message):
    with pytest.raises(InputError, match=message) as caught:
        config_of(**keywords)
    assert len(caught.value._render_traceback_()) == 1 and "--" not in str(caught.value)


def test_a_function_that_holds_a_secret_is_not_stored(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := "sk-1234567890abcdef")
    headers = {"Authorization": f"Bearer {key}"}
    with pytest.raises(InputError, match="holds a key or a password"):
        config_of(reward_funcs=lambda sample: len(headers))


@pytest.mark.slow
class TestStoredWithTheRun:
    @pytest.fixture(autouse=True)
    def place(self, tmp_path, model_folder, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        self.keywords = {"model": model_folder("llama"), "train_dataset": ROWS, "run_name": "run"}
        self.keywords |= {"reward_funcs": shorter_than(3), "output_dir": tmp_path, "response_length": 4}

    def check(self, record=False, **keywords):
        with GRPOTrainer(**self.keywords | keywords)._configured() as (config, _):
            setup = check_run(config)
            if record:
                record_run(setup)
            if record and not setup.stored_steps:
                footer = Footer(setup.config.model_dump(mode="json"), {})
                setup.folder.rollouts.commit(0, pa.table({"step": [0]}), footer)
            return setup

    def test_closures_score_in_workers_and_serve_as_tools(self):
        from datasets import Dataset

        def double(number: int) -> int:
            """Doubles it."""
            return 2 * number

        functions = [shorter_than(3), shorter_than(1), lambda sample: sample.row["answer"]]
        inputs = self.check(
            train_dataset=Dataset.from_list(ROWS), reward_funcs=functions, tools=[double]
        ).inputs
        with closing(Scorer(inputs.scoring)) as scorer:
            (result,) = asyncio.run(scorer.score(inputs.prompts[2], [completion("!")]))
        assert [result.parts[f"function/lambda{end}"] for end in ("", "_2", "_3")] == [1, 1, 2]
        (tool,) = inputs.episodes.tools
        assert tool.schemas[0]["function"]["description"] == "Doubles it." and tool.code.load()(4) == 8

    def test_a_dataset_column_adds_no_verifier_unless_one_is_asked_for(self):
        rows = [row | {"dataset": "math"} for row in ROWS]
        assert not self.check(train_dataset=rows).inputs.scoring.verifiers
        assert set(self.check(train_dataset=rows, verifier="gsm8k").inputs.scoring.verifiers) == {"math"}
        assert self.check(train_dataset=rows, dataset_column_is="verifier").inputs.scoring.verifiers

    def test_a_label_in_memory_is_one_at_every_reading(self):
        rows = [row | {"dataset": "ifeval"} for row in ROWS]  # which could not read their answers
        folder = self.check(train_dataset=rows, record=True).folder
        evaluation = for_evaluation(folder.config_to_resume().with_settings({"run_name": "held out"}))
        assert not check_run(evaluation).inputs.scoring.verifiers

    def test_a_bad_row_is_named(self):
        with pytest.raises(InputError, match=r"^train_dataset, row 5: it has no prompt"):
            self.check(train_dataset=[*ROWS, {"answer": 1}])

    def test_the_same_call_resumes_and_an_edit_is_noticed(self, caplog):
        folder = self.check(record=True).folder
        assert self.check().stored_steps == 1 and "Changed" not in caplog.text
        self.check(reward_funcs=shorter_than(4))
        assert "the code of the reward functions" in caplog.text
        with pytest.raises(InputError, match="the training prompts"):
            self.check(train_dataset=ROWS[1:])
        (rows,), (source,) = Path(folder.url).glob("data/*/*"), Path(folder.url).glob("code/*/source.txt")
        assert list(map(json.loads, rows.read_text().splitlines())) == ROWS
        assert "len(text) < limit" in source.read_text()

    def test_a_moved_run_resumes_and_branches_by_itself(self, tmp_path):
        url = self.check(record=True, custom_loss=lambda sample: -sample.new_logprobs).folder.url
        moved = shutil.move(url, str(tmp_path / "moved"))
        assert main(["resume", moved, "--dry_run"]) == 0
        assert load_custom("custom_loss", RunFolder(moved).rollouts.footer(0).config.loss.custom_loss, moved)
        record_run(branch := check_run(*plan_branch(moved, 0, {})))
        copies = given_references(branch.folder.require_record().config)
        assert len(copies) == 3 and all(copy.startswith(branch.folder.url) for copy in copies)
        assert not missing_files(branch.folder.stored_config())

    def test_a_moved_run_is_rescored_and_replayed_with_its_own_copies(self, tmp_path):
        (file := tmp_path / "mine.py").write_text("def advantage(group): return group.rewards - 1")
        folder = self.check(record=True, custom_advantage=str(file)).folder
        folder.rescored("again").commit(0, *folder.rollouts.read(0))
        moved = shutil.move(folder.url, str(tmp_path / "moved"))
        file.unlink()

        for rescored in (None, "again"):
            record_run(replay := check_run(*plan_replay(moved, {}, rescored=rescored)))
            assert not missing_files(replay.folder.stored_config())
        config = rescore._config(open_run(moved), {})
        assert load_custom("custom_advantage", config.filters.custom_advantage) and not missing_files(config)

    def test_a_pickle_that_this_user_did_not_give_is_not_loaded(self, tmp_path, capsys):
        url, marker = self.check(record=True).folder.url, tmp_path / "ran"
        (stored,) = Path(url).glob("code/*/*.pickle")
        stored.write_bytes(f"cos\nmkdir\n(V{marker}\ntR.".encode())

        assert main(["resume", url, "--dry_run"]) == 2 and "trust its maker" in capsys.readouterr().err
        for use in (
            lambda: plan_branch(url, 0, {}),
            lambda: plan_replay(url, {}),
            lambda: rescore_with(None, url, {}, None),
        ):
            with pytest.raises(InputError, match="--trust_remote_code"):
                use()
        self.check(record=True)  # the cell brings its own function, and puts it back
        assert main(["resume", url, "--dry_run"]) == 0 and not marker.exists()

        stored.write_bytes(f"cos\nmkdir\n(V{marker}\ntR.".encode())
        main(["resume", url, "--dry_run", "--trust_remote_code"])
        assert marker.exists()
