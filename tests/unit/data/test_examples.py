"""SFT's and DPO's data and settings: the forms of a row, the rules for odd ones, the cache and the steps."""

import json

import numpy as np
import pytest
from support import tiny

from grpo_core import InputError, RunConfig
from grpo_core.config.loading import load_config, load_for
from grpo_core.data import example_rows, example_set, examples
from grpo_core.data.examples import load_examples
from grpo_core.data.messages import cell_messages
from grpo_core.data.rows import Row
from grpo_core.objectives.dpo import Dpo
from grpo_core.objectives.supervised import count_steps, examples_of_step
from grpo_core.store.examples import example_samples


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def load(tmp_path):
    def load(objective, rows, amount="1.0", name="rows.jsonl", **settings):
        content = rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode()
        (tmp_path / name).write_bytes(content)
        settings |= {"model_name_or_path": "m", "dataset_mixer_list": [str(tmp_path / name), amount]}
        config = load_for(objective, overrides=settings | {"chat_template_name": "simple_concat_with_space"})
        return config, load_examples(config.data, config.supervised, tiny.tokenizer(), "train")

    return load


def shown(found):
    """Each sample as text: a bar ends its prompt, and what is in the loss is in capitals."""

    def show(row):
        pairs = zip(row["response_tokens"], row["loss_mask"], strict=True)
        response = (tiny.VOCABULARY[token].upper() if on else tiny.VOCABULARY[token] for token, on in pairs)
        return "".join(tiny.VOCABULARY[token] for token in row["prompt_tokens"]) + "|" + "".join(response)

    return list(map(show, found.take(range(len(found))).to_pylist()))


def test_an_sft_row_is_a_conversation_or_a_prompt_and_its_answer(load):
    rows = [
        {"messages": chat("q", "a", "r", "b", "unanswered")},
        {"prompt": "q", "completion": "a"},
        {"question": "q", "answer": 18.0},
        {"prompt": chat("q"), "completion": [{"role": "assistant", "content": "a"}]},
    ]
    assert shown(load("sft", rows)[1]) == ["q| A r B</S>", "q| A</S>", "q| 18</S>", "q| A</S>"]


def test_the_log_says_which_rows_are_held_out(load, tmp_path, caplog):
    caplog.set_level("INFO", "grpo")
    held_out = [str(tmp_path / "rows.jsonl"), "1.0"]
    config, _ = load("sft", [{"prompt": "q", "completion": "a"}], dataset_mixer_eval_list=held_out)
    load_examples(config.data, config.supervised, tiny.tokenizer(), "eval")
    assert "rows.jsonl: 1 example" in caplog.text and "rows.jsonl, held out: 1 example" in caplog.text


def test_the_columns_of_common_data_sets_are_all_read(load):
    rows = [
        {"instruction": "q", "input": "x", "output": "a"},
        {"system": "s", "question": "q", "response": "a"},
        {"problem": "q", "solution": "so 4", "answer": "4"},
        {"prompt": chat("q", "a", "r"), "completion": "b"},
        {"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": 0}, *chat("r", "b")]},
    ]
    expected = ["q\n\nx| A</S>", "s q| A</S>", "q| SO 4</S>", "q a r| B</S>", "q a r| B</S>"]
    assert shown(load("sft", rows)[1]) == expected
    assert shown(load("sft", rows[2:3], completion_key="answer")[1]) == ["q| 4</S>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": chat("q", "so"), "completion": "a"}, "ends with the assistant's turn"),
        ({"messages": [*chat("q"), {"role": "gpt", "content": "a"}]}, "role 'gpt'"),
    ],
)
def test_a_row_whose_answer_would_be_lost_is_named(load, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load("sft", [row])


def test_tool_arguments_read_alike_from_json_text_and_from_parquet():
    def arguments(stored):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": stored}}]}
        (message,) = cell_messages(Row({"m": [turn]}, "", ""), "m", "assistant")
        return message["tool_calls"][0]["function"]["arguments"]

    assert arguments('{"x": 1}') == arguments({"x": 1, "city": None}) == {"x": 1}


def test_a_pair_differs_by_what_is_said_and_must_answer_one_question(load):
    noted = [turn | {"model": "m"} for turn in chat("q", "a", "r", "c")]
    rows = [{"chosen": chat("q", "a", "r", "b"), "rejected": noted}]
    rows += [{"chosen": chat("q", "a"), "rejected": chat("qq", "b")}]
    assert shown(load("dpo", rows)[1]) == ["q a r| B</S>", "q a r| C</S>"]


def test_settings_that_would_teach_something_else_get_a_warning(load):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b"}] * 5
    assert Dpo.warnings(*load("dpo", rows), ends_with_new_token=True) == []
    settings = {"examples_per_step": 2, "max_train_steps": 2, "use_peft": True, "loss_type": "dpo"}
    short, frozen, beta = Dpo.warnings(*load("dpo", rows, **settings), ends_with_new_token=True)
    assert ("after 4 examples" in short, "LoRA" in frozen, "beta is 5" in beta) == (True,) * 3


def test_a_config_that_names_dpo_gets_its_defaults():
    given = {"model": {"model_name_or_path": "m"}, "data": {"dataset_mixer_list": ["d", 1.0]}}
    base = RunConfig.model_validate(given | {"supervised": {"objective": "dpo"}})
    assert load_for("dpo", base=base).beta == 5
    assert load_for("dpo", base=base.with_settings({"seed": 1})).beta == 5
    assert load_for("dpo", base=base.with_settings({"beta": 0.05})).loss.beta == 0.05


def test_a_spreadsheets_file_reads_like_a_clean_one(load):
    saved = "\ufeffPrompt;Chosen;REJECTED\r\nq;a;b\r\n;;\r\n\r\n".encode()
    assert shown(load("dpo", saved, name="rows.csv")[1]) == ["q| A</S>", "q| B</S>"]


def test_a_long_conversation_is_cut_and_one_left_with_no_answer_is_dropped(load, caplog):
    rows = [{"messages": chat(*texts)} for texts in (["q", "abcdefg"], ["qqqqqqq", "a"], ["q", " "], ["q"])]
    rows += [{"messages": chat("q", "a", "rrrr", "b")}]

    assert shown(load("sft", rows, max_seq_length=6)[1]) == ["q| ABCD", "q| A"]
    assert "cut the answer of 2 short, at max_seq_length (6) (line 1, line 5); dropped 1 that" in caplog.text
    assert "dropped 2 with no assistant text" in caplog.text


def test_a_pair_shares_its_prompt_and_trains_only_from_where_its_sides_differ(load):
    rows = [
        {"prompt": "q", "chosen": "ab", "rejected": "ac"},
        {"prompt": "q", "chosen": chat("q", "a", "r", "b"), "rejected": chat("q", "a", "r", "c", "s", "d")},
    ]
    assert shown(load("dpo", rows)[1]) == ["q| AB</S>", "q| AC</S>", "q a r| B</S>", "q a r| C s D</S>"]


def test_an_empty_answer_can_be_rejected(load):
    assert shown(load("dpo", [{"chosen": chat("q", "a"), "rejected": chat("q", "")}])[1]) == [
        "q| A</S>",
        "q| </S>",
    ]


def test_a_pair_with_a_long_blank_or_equal_side_is_dropped_whole(load, caplog):
    sides = [("a", "b"), ("a", "bbbbbbb"), ("a", ""), ("", "b"), ("a", "a")]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]

    assert len(load("dpo", rows, max_seq_length=6)[1]) == 1
    assert "dropped 1 that max_seq_length" in caplog.text
    assert (
        "dropped 2 with no assistant text to a prompt (line 3, line 4); dropped 1 whose sides" in caplog.text
    )


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", {"prompt": "q"}, "rows.jsonl, line 1: it has a prompt but no answer"),
        ("sft", {"messages": chat("q")}, "No training examples are left"),
        ("dpo", {"messages": chat("q", "a")}, "line 1: DPO needs the columns 'chosen' and 'rejected'"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "line 1: it has no prompt"),
    ],
)
def test_a_row_of_the_wrong_kind_is_named(load, objective, row, message):
    with pytest.raises(InputError, match=message):
        load(objective, [row])


def test_tokenising_goes_on_from_the_last_whole_part(load, monkeypatch):
    for module in (examples, example_set):
        monkeypatch.setattr(module, "ROWS_PER_PART", 4)
    rows = [{"prompt": f"resumed {i}", "completion": "a" * (i % 5)} for i in range(19)]
    make, batches = example_rows.ExampleTokeniser.make, []

    def make_or_crash(self, batch):
        batches.append(batch[0].place)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return make(self, batch)

    monkeypatch.setattr(example_rows.ExampleTokeniser, "make", make_or_crash)
    with pytest.raises(KeyboardInterrupt):
        load("sft", rows, "2.0")
    found = load("sft", rows, "2.0")[1]

    assert batches == [f"line {line}" for line in (1, 5, 9, 9, 13, 17)]
    assert shown(found) == 2 * [f"resumed {i}| {'A' * (i % 5)}</S>" for i in range(19) if i % 5]
    assert load("sft", rows, "2.0")[1].fingerprint == found.fingerprint
    assert len(batches) == 6


def test_each_epoch_takes_every_pair_once_in_an_order_of_its_own(load):
    rows = [{"prompt": f"q{i}", "chosen": "a", "rejected": "b"} for i in range(11)]
    config, found = load("dpo", rows, examples_per_step=4, num_train_epochs=2)

    steps = [examples_of_step(config, found, step) for step in range(count_steps(config, found))]

    assert [len(example_samples(table)) // 2 for table in steps] == [4, 4, 3, 4, 4, 3]
    first, second = np.concatenate([table["position"].to_numpy()[::2] for table in steps]).reshape(2, 11)
    assert sorted(first) == sorted(second) == list(range(11))
    assert list(first) != list(second)
    assert count_steps(config.with_settings({"max_train_steps": 5}), found) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--objective sft --num_epochs 3",
            "--num_epochs: changes nothing in SFT; did you mean --num_train_epochs",
        ),
        ("--examples_per_step 4", "GRPO; did you mean --num_unique_prompts_rollout or --objective sft"),
        ("--loss_type simpo", "GRPO; did you mean --loss_fn or --objective dpo"),
        ("--objective sft --beta 0.1", "--beta: changes nothing in SFT"),
        ("--objective distill --learning_rate 1", "--learning_rate: changes nothing in distillation"),
        ("--objective sft --max_steps 2", "changes nothing in SFT; did you mean --max_train_steps"),
        ("--objective dpo --gamma_beta_ratio 1", "needs loss_type simpo"),
        ("--objective dpo --beta 0", "beta must be above 0"),
        ("--objective dpo --pack_length 2048 --max_seq_length 2048", "at least twice max_seq_length"),
    ],
)
def test_a_setting_that_the_objective_would_ignore_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        load_config(None, flags.split())


def test_an_objective_has_its_own_defaults_which_a_resume_does_not_put_back():
    assert load_config(None, ["--objective", "dpo"]).beta == 5
    stored = load_config(None, ["--objective", "dpo", "--beta", "0.05"]).with_settings({"total_episodes": 64})
    assert load_config(base=stored) == stored
    with pytest.raises(InputError, match="objective: is sft, but this is dpo"):
        load_for("dpo", "quickstart_sft")
