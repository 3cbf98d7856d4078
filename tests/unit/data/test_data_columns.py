"""Rows of many shapes come out as a conversation, verifiers and ground truths."""

import datetime
import json

import pytest
from support.paths import SHARED

from grpo_core.config.data import DataConfig
from grpo_core.data.columns import map_row
from grpo_core.data.readers import read_rows
from grpo_core.data.rows import Row

USER = {"role": "user", "content": "2+2?"}
ASSISTANT = {"role": "assistant", "content": "4"}


def mapped(values, system_prompt=None, **settings):
    return map_row(Row(values, "file", "line 1"), DataConfig(**settings), system_prompt)


def public_data(name):
    path = SHARED / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not on this machine")
    return list(read_rows(str(path)))


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ({"messages": [USER]}, {}),
        ({"messages": [USER, ASSISTANT]}, {}),
        ({"messages": json.dumps([USER])}, {}),
        ({"messages": repr([USER])}, {}),
        ({"Messages": [{"Role": "User", "Content": "2+2?", "tool_calls": None}]}, {}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]}, {}),
        ({"messages": None, "QUESTION": "2+2?"}, {}),
        ({"prompt": [USER]}, {}),
        ({"problem": "2+2?"}, {}),
        ({"prompt": "other", "task": "2+2?"}, {"prompt_key": "task"}),
        ({"messages": [ASSISTANT], "chat": [USER]}, {"sft_messages_key": "chat"}),
    ],
)
def test_the_conversation_is_found(values, settings):
    assert mapped(values, **settings).messages == [USER]


def test_a_lone_assistant_message_stays_and_a_prompt_that_looks_like_a_list_is_text():
    assert mapped({"messages": [ASSISTANT]}).messages == [ASSISTANT]
    assert mapped({"prompt": "[3, 1, 2]"}).messages == [{"role": "user", "content": "[3, 1, 2]"}]


@pytest.mark.parametrize("messages", [[USER], [{"role": "system", "content": "Old."}, USER]])
def test_the_system_prompt_replaces_or_becomes_the_first_message(messages):
    assert mapped({"messages": messages}, "New.").messages == [{"role": "system", "content": "New."}, USER]


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        ({"dataset": "GSM8K", "ground_truth": 4}, {}, {"gsm8k": "4"}),
        ({"dataset": "math", "ground_truth": ["4"]}, {"verifier": "gsm8k"}, {"math": "4"}),
        ({"dataset": "", "Answer": 4.0}, {"verifier": "math"}, {"math": "4"}),
        ({"dataset": ["math", "flan"], "ground_truth": ["4", "four"]}, {}, {"math": "4", "flan": "four"}),
        ({"dataset": '["math", "flan"]', "ground_truth": '[4, "four"]'}, {}, {"math": "4", "flan": "four"}),
        ({"dataset": "string_f1", "ground_truth": ["4", "four"]}, {}, {"string_f1": '["4", "four"]'}),
        ({"dataset": "math", "ground_truth": "5", "y": "4"}, {"ground_truths_key": "y"}, {"math": "4"}),
        ({"dataset": "passthrough"}, {}, {"passthrough": ""}),
        ({"dataset": "gsm8k", "ground_truth": "18.0"}, {}, {"gsm8k": "18.0"}),
        ({"dataset": "math", "answer": "1,234"}, {}, {"math": "1,234"}),
        ({"dataset": "flan", "answer": "a #### b"}, {}, {"flan": "a #### b"}),
    ],
)
def test_verifiers_are_paired_with_ground_truths(values, settings, expected):
    example = mapped({"prompt": "?", **values}, **settings)
    assert dict(zip(example.datasets, example.ground_truths, strict=True)) == expected


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("So <<a=b>>.\n#### -1,200", "-1200"),
        ("0,125", "0,125"),
        ("#### 0,125", "0,125"),
        ([1, 2.0], '["1", "2"]'),
    ],
)
def test_only_a_gsm8k_solution_is_cut_to_its_number(answer, truth):
    assert mapped({"question": "?", "answer": answer}, verifier="gsm8k").ground_truths == (truth,)


VERL = {"style": "rule", "ground_truth": "4"}


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ({"reward_model": VERL}, {}),
        ({"reward_model": json.dumps(VERL)}, {}),
        ({"Reward Model": repr(VERL), "solution": "other"}, {}),
        ({"reward_model": VERL}, {"ground_truths_key": "reward_model"}),
        ({"reward_model": VERL}, {"ground_truths_key": "reward_model.ground_truth"}),
        ({"reward_model.ground_truth": 4}, {}),
        ({"extra_info": {"answer": 4}}, {"ground_truths_key": "extra_info.answer"}),
        ({"reward_model": VERL, "data_source": "math_dapo"}, {"verifier": None}),
        ({"solution": "4"}, {}),
        ({"solution": "It is \\boxed{4}.", "answer": 4}, {}),
    ],
)
def test_the_ground_truth_of_verl_dapo_and_math_rows_is_found(values, settings):
    example = mapped({"prompt": [USER], **values}, **{"verifier": "math"} | settings)
    assert (example.datasets, example.ground_truths) == (("math",), ("4",))


@pytest.mark.parametrize(
    ("values", "verifier", "expected"),
    [
        ({"dataset": "orders", "answer": 4}, None, ()),
        ({"dataset": "gsm8k"}, None, ()),
        ({"dataset": "orders", "answer": 4}, "gsm8k", ("gsm8k",)),
    ],
)
def test_beside_the_users_own_reward_a_dataset_may_be_only_a_label(values, verifier, expected):
    row = Row({"prompt": "?", **values}, "file", "line 1")
    example = map_row(row, DataConfig(verifier=verifier), verifiers={"gsm8k"})
    assert (example.datasets, json.loads(example.columns)["dataset"]) == (expected, values["dataset"])


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Solve it.\n\n2 + 2?", "question": "2 +\n2?"},
        {"prompt": "2+2?", "question": 17, "problem": ""},
        {"prompt": "2+2?", "image": "python:3.11", "images": [], "audio": {"bytes": None}},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "2+2?", "image": None}]}]},
    ],
)
def test_a_column_that_holds_nothing_more_for_the_model_is_no_error(values):
    assert "2?" in mapped(values).messages[0]["content"]


def test_other_columns_reach_rewards_as_strict_json():
    values = {"question": "2+2?", "answer": "4", "dataset": "gsm8k", "day": datetime.date(2020, 1, 2)}
    columns = json.loads(mapped({**values, "weights": [float("nan")]}).columns)
    assert columns == {
        "question": "2+2?",
        "answer": "4",
        "day": "2020-01-02",
        "weights": [None],
        "messages": [USER],
    }


def test_a_row_with_no_verifier_keeps_its_ground_truth_for_the_users_reward():
    example = mapped({"prompt": "2+2?", "y": 4}, ground_truths_key="y")
    assert (example.datasets, example.ground_truths) == ((), ())
    assert json.loads(example.columns)["ground_truth"] == 4


def test_the_id_follows_the_row_and_not_the_settings():
    first = mapped({"prompt": "2+2?", "answer": "4"}).prompt_id
    assert mapped({"Answer": "4", "prompt": "2+2?", "note": None}, "Hi.", verifier="math").prompt_id == first
    assert mapped({"prompt": "2+2?", "answer": "4", "note": "x"}).prompt_id != first


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        ({"text": "?"}, {}, "no prompt: .*'text'.*--prompt_key"),
        ({"prompt": "?"}, {"sft_messages_key": "chat"}, "looked for 'chat'"),
        ({"prompt": "?"}, {"verifier": "math"}, "no ground truth: .*--ground_truths_key"),
        ({"prompt": "?", "answer": "4"}, {"ground_truths_key": "y"}, "looked for 'y'"),
        ({"messages": [{"from": "human", "value": "?"}]}, {}, "needs a role and a content"),
        ({"messages": ["?"]}, {}, "needs a role and a content"),
        ({"messages": [{"role": "human", "content": "?"}]}, {}, "has the role 'human'"),
        ({"messages": [{"role": "user", "content": [{"type": "table"}]}]}, {}, "must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "text": None}]}]}, {}, "an image"),
        ({"messages": [USER | {"images": ["a.png"]}]}, {}, "an image"),
        ({"prompt": "<image>?", "images": [{"bytes": b"x", "path": None}]}, {}, "an image.* in 'images'"),
        ({"prompt": "?", "Image URL": "https://example.com/1"}, {}, "an image"),
        ({"prompt": "?", "image": "cat.JPG"}, {}, "an image"),
        ({"prompt": "Solve the following.", "question": "2+2?"}, {}, "--prompt_key prompt or --prompt_key q"),
        ({"prompt": "?", "reward_model": {"style": "rule"}}, {"verifier": "math"}, "has no 'ground_truth'"),
        ({"messages": '[{"role": "user"'}, {}, "not valid JSON"),
        ({"prompt": "?", "dataset": ["math", "flan"], "answer": "4"}, {}, "2 verifier.* 1 ground truth"),
        ({"prompt": "\ud83d"}, {}, "half of a UTF-16 pair"),
    ],
)
def test_a_bad_row_is_explained(values, settings, message):
    with pytest.raises(ValueError, match=message):
        mapped(values, **settings)


def test_every_gsm8k_test_row_maps_to_a_whole_number():
    rows = public_data("gsm8k/test.jsonl")
    truths = [map_row(row, DataConfig(verifier="gsm8k")).ground_truths for row in rows]
    assert len(truths) == 1319
    assert truths == [(str(int(row.values["answer"].split()[-1].replace(",", ""))),) for row in rows]


def test_ifeval_columns_become_its_ground_truth():
    values = {"prompt": "?", "instruction_id_list": ["a:b"], "kwargs": [{"n": 2}]}
    from_csv = {name: cell if name == "prompt" else json.dumps(cell) for name, cell in values.items()}
    for row in (values, from_csv):
        assert mapped(row, verifier="ifeval").ground_truths == (
            '[{"instruction_id": ["a:b"], "kwargs": [{"n": 2}]}]',
        )


@pytest.mark.parametrize(
    ("dataset", "truth", "expected"),
    [
        ('["math"]', '["4"]', "4"),
        ("['gsm8k']", "[4]", "4"),
        ("math", '["4"]', "4"),
        ('["string_f1"]', '[["a", "b"]]', '["a", "b"]'),
        ('["string_f1"]', '["a", "b"]', '["a", "b"]'),
        ('["ifeval"]', '[{"instruction_id": []}]', '[{"instruction_id": []}]'),
        ('["math"]', "[0, 1]", "[0, 1]"),
        ('["math"]', "[0, 1)", "[0, 1)"),
        ("math", "[4]", "[4]"),
    ],
)
def test_a_cell_may_hold_a_list_of_one_ground_truth(dataset, truth, expected):
    assert mapped({"prompt": "?", "dataset": dataset, "ground_truth": truth}).ground_truths == (expected,)


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_prompt_cell_may_hold_a_conversation(write):
    assert mapped({"prompt": write([USER, ASSISTANT])}).messages == [USER, ASSISTANT]
    for text in (write([USER]) + " What is this?", write([{"name": "Ann", "role": "admin"}])):
        assert mapped({"prompt": text}).messages == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("verifier", "columns"),
    [
        ("gsm8k", {"answer": "x\n#### 4"}),
        ("gsm8k", {"answer": ""}),
        ("passthrough", {}),
        ("ifeval", {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}),
    ],
)
def test_a_remapped_row_keeps_its_name_and_is_read_as_its_verifiers_own(verifier, columns):
    own = mapped({"prompt": "?", "dataset": verifier, **columns})
    row = Row({"prompt": "?", "dataset": "Mine", **columns}, "file", "line 1")
    remapped = map_row(row, DataConfig(), remap={"mine": verifier})
    assert remapped.datasets == ("mine",)
    assert (remapped.ground_truths, remapped.lacks_answer) == (own.ground_truths, own.lacks_answer)
