"""Mistakes in the data show before the model is opened."""

import json

import pytest

from grpo_core import InputError, RunConfig
from grpo_core.run import first_look
from grpo_core.run.first_look import look_at_data
from grpo_core.run.setup import check_run

GOOD, BAD = {"prompt": "say 7", "answer": 7}, {"prompt": "say 7", "messages": "[{broken"}
MAX_ROWS = 200


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    monkeypatch.setattr(first_look, "MAX_ROWS", MAX_ROWS)
    monkeypatch.setattr(first_look, "MAX_SECONDS", 600)


def config_for(folder, rows, amount="1.0", **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings |= {"dataset_mixer_list": [str(folder / "rows.jsonl"), amount], "output_dir": str(folder)}
    settings |= {} if "objective" in settings else {"verifier": "gsm8k"}
    return RunConfig().with_settings(settings | {"model_name_or_path": str(folder)})  # which holds no model


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "say 7"}] * (MAX_ROWS + 9), {"amount": "5"}, "line 1: it has no prompt"),
        ([GOOD, BAD] + [GOOD] * MAX_ROWS, {}, "line 2: 'messages'"),
        ([GOOD, GOOD | {"answer": "seven or so"}], {}, "1 of its 2 rows"),
        ([GOOD | {"answer": "Paris"}] * (MAX_ROWS + 9), {}, "The start of .* 200 of its 200 rows"),
        ([GOOD], {"objective": "dpo"}, "line 1: .*chosen"),
        ([{"text": "say 7"}], {"objective": "sft"}, "line 1: "),
    ],
)
def test_a_mistake_in_the_rows_is_found_before_one_in_the_model(tmp_path, rows, settings, message):
    with pytest.raises(InputError, match=message):
        check_run(config_for(tmp_path, rows, **settings))


@pytest.mark.parametrize("count", [5, MAX_ROWS + 5])
def test_a_bad_row_that_the_mixture_leaves_out_is_no_mistake(tmp_path, count):
    config = config_for(tmp_path, [BAD] + [GOOD] * count)
    with pytest.raises(InputError):
        look_at_data(config)
    look_at_data(config.with_settings({"dataset_mixer_list_splits": ["train[1:]"]}))
