"""From files and settings to a `PromptSet`, through the cache."""

import json
import logging
import os
import pickle
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paths import ROOT
from support.tokenising import OWN_TEMPLATE, byte_tokenizer

from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import InputError, RunError
from grpo_core.config.data import DataConfig
from grpo_core.data import tokenising
from grpo_core.data.mixture import Mixture, without_held_out
from grpo_core.data.prompts import load_prompts


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    write("a.jsonl", sums(10))


def sums(count, start=0, **others):
    return [{"question": f"{n}+0?", "answer": n, **others} for n in range(start, start + count)]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(*mixer, tokenizer=None, check=None, options=None, **settings):
    config = DataConfig(
        dataset_mixer_list=list(mixer or ("a.jsonl", 1.0)), **{"verifier": "gsm8k", **settings}
    )
    return load_prompts(config, tokenizer or byte_tokenizer(), "train", check, **options or {})


def answers(prompts):
    return [int(prompt.ground_truths[0]) for prompt in prompts]


def test_a_prompt_holds_its_rendered_tokens_and_its_row():
    prompts = load()
    prompt = prompts[3]
    assert byte_tokenizer().decode(prompt.tokens_P) == "[user] 3+0? [assistant]"
    assert prompt.tokens_P.dtype == np.int32
    assert (prompt.datasets, prompt.ground_truths, prompts.datasets) == (("gsm8k",), ("3",), {"gsm8k"})
    assert json.loads(prompt.columns) == {**sums(1, 3)[0], "messages": [{"role": "user", "content": "3+0?"}]}
    assert prompts[-1].ground_truths == ("9",)
    with pytest.raises(IndexError):
        prompts[10]


def test_sources_follow_one_another_with_copies_and_samples(monkeypatch):
    monkeypatch.setattr(tokenising, "_BATCH_CHARS", 300)
    write("b.jsonl", sums(5, 100, dataset="math"))
    prompts = load("a.jsonl", 2.3, "b.jsonl", 0, "b.jsonl", 2)
    sample_a, sample_b = (np.random.RandomState(42).choice(n, k, replace=False) for n, k in [(10, 3), (5, 2)])
    assert answers(prompts) == [*range(10), *range(10), *sample_a, *(100 + sample_b)]
    assert prompts.datasets == {"gsm8k", "math"}
    assert prompts[0].prompt_id == prompts[10].prompt_id != prompts[1].prompt_id


def test_slices_hold_out_part_of_one_file():
    config = DataConfig(
        dataset_mixer_list=["a.jsonl", 1.0],
        dataset_mixer_list_splits=["train[:7]"],
        dataset_mixer_eval_list=["a.jsonl", 1.0],
        dataset_mixer_eval_list_splits=["train[7:]"],
        verifier="gsm8k",
    )
    assert answers(load_prompts(config, byte_tokenizer(), "train")) == list(range(7))
    assert answers(load_prompts(config, byte_tokenizer(), "eval")) == [7, 8, 9]


def test_no_sources_is_fine_for_evaluation_but_not_for_training():
    assert len(pickle.loads(pickle.dumps(load_prompts(DataConfig(), byte_tokenizer(), "eval")))) == 0
    with pytest.raises(InputError, match="--dataset_mixer_list"):
        load_prompts(DataConfig(), byte_tokenizer(), "train")


def test_a_row_with_no_verifier_is_marked_with_the_empty_name():
    prompts = load(verifier=None)
    assert (prompts.datasets, prompts[0].datasets, prompts[0].ground_truths) == ({""}, (), ())


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_template_that_writes_bos_gives_one_bos(add_bos):
    tokenizer = byte_tokenizer("{{ bos_token }}" + OWN_TEMPLATE)
    assert tokenizer.encode("<s>").count(tokenizer.bos_token_id) == 2
    tokens = load(tokenizer=tokenizer, add_bos=add_bos)[0].tokens_P
    assert np.flatnonzero(tokens == tokenizer.bos_token_id).tolist() == [0]


def test_the_system_prompt_file_is_stripped_and_rendered():
    Path("system.txt").write_bytes(b"\xef\xbb\xbf Be {{ brief }}.\r\n")
    text = byte_tokenizer().decode(load(system_prompt_override_file="system.txt")[0].tokens_P)
    assert text == "[system] Be {{ brief }}. [user] 0+0? [assistant]"


def test_dropped_prompts_are_counted_and_reported_from_the_cache_too(caplog):
    questions = ["1234", "12345", "x" * 100_000, " "]
    write("a.jsonl", [*({"question": q, "answer": 1} for q in questions), {"question": "?", "answer": None}])
    for _ in range(2):
        caplog.clear()
        prompts = load("a.jsonl", 2.0, max_prompt_token_length=23, options={"has_begun": True})
        assert [len(prompt.tokens_P) for prompt in prompts] == [23, 23]
        assert prompts.dropped == {"too_long": 2, "empty_prompt": 1, "empty_ground_truth": 1}
        assert (
            "dropped 2 longer than max_prompt_token_length (23), of 24 tokens or more (line 2, "
            in caplog.text
        )


def no_negatives(dataset, truth):
    if truth.startswith("-"):
        raise ValueError("it is negative")


def test_rows_that_nothing_can_match_are_dropped_and_named_up_to_one_in_twenty(caplog):
    write("a.jsonl", [*sums(39, -1), {"question": "?", "answer": " "}])
    assert answers(load("a.jsonl", 2.0, check=no_negatives)) == [*range(38)] * 2
    assert "empty ground truth (line 40)" in caplog.text and "line 1: it is negative" in caplog.text

    write("a.jsonl", [*sums(38, -1), {"question": "?", "answer": " "}])
    with pytest.raises(InputError, match=r"(?s)2 of its 39 rows, more than 5%.*line 1: it.*line 39: it is"):
        load(check=no_negatives)
    assert len(load(check=no_negatives, options={"has_begun": True})) == 37


def test_an_unset_limit_drops_only_what_there_is_no_room_for():
    write("a.jsonl", [{"question": "x" * length, "answer": 1} for length in [*range(300, 320), 900]])
    prompts = load(options={"room": 800})
    assert (len(prompts), prompts.longest) == (20, 319 + len("[user]  [assistant]"))
    with pytest.raises(InputError, match=r"(?s)longer than the 330 tokens.*--max_prompt_token_length 330"):
        load(options={"room": 330})


def test_a_row_that_equals_a_held_out_one_is_not_trained_on(caplog):
    Path("b.csv").write_text("Prompt,ground_truth,note\n2+0?,2,x\n3+0?,4,x\n5+0?,5,x\n")
    train = without_held_out(load("a.jsonl", 2.0), load("b.csv", 1.0))
    assert answers(pickle.loads(pickle.dumps(train))) == [0, 1, 3, 4, 6, 7, 8, 9] * 2
    assert without_held_out(load("a.jsonl", 1.0, "b.csv", 1.0), load("b.csv", 1.0)).source_sizes() == [8, 0]
    assert "Took 4 of 20 rows out of training" in caplog.text
    assert train.fingerprint != train.fingerprint_as_read == load("a.jsonl", 2.0).fingerprint
    with pytest.raises(InputError, match="All 10 training rows are also in"):
        without_held_out(load(), load())


def test_rows_with_one_prompt_differ_by_their_environment_or_the_truth_for_the_users_reward():
    games = [{"prompt": "Play.", "env_config": {"env_name": "wordle", "word": w}} for w in ("apple", "lemon")]
    write("a.jsonl", [*games, {"prompt": "?", "answer": 1}, {"prompt": "?", "answer": 2}])
    write("b.jsonl", [games[0], {"prompt": "?", "answer": "1"}])
    train = load(verifier=None)
    kept = without_held_out(train, load("b.jsonl", 1.0, verifier=None))
    assert [prompt.prompt_id for prompt in kept] == [train[1].prompt_id, train[3].prompt_id]


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(0, 12))
def test_taking_rows_out_in_turns_leaves_the_others_in_order(turns, cut):
    class Numbers(list):
        fingerprint, longest, notes = "", 0, {}

        def keys(self):
            return np.array(self, np.int64)

    numbers = list(range(len(turns)))
    rows = Mixture([Numbers(numbers[:cut]), Numbers(numbers[cut:])])
    for turn in (1, 2):
        rows = rows.without(np.array([turns[number] == turn for number in rows], bool))
    assert list(rows) == rows.keys().tolist() == [number for number in numbers if turns[number] in (0, 3)]


@pytest.mark.parametrize(
    ("mixer", "settings", "message"),
    [
        ((), {"max_prompt_token_length": 5}, "No training prompts are left.\na.jsonl.*dropped 10 longer"),
        (("a.jsonl", 0.01), {}, "the amount 0.01 takes no rows"),
        (("empty.csv", 1.0), {}, "empty.csv has no rows"),
        (("data/absent.jsonl", 1.0), {}, "absent.jsonl: no such file"),
        (("absent", 1.0), {}, "absent: no such file or folder"),
        (("pipe", 1.0), {}, "pipe is a pipe"),
        (("builtin:chess", 1.0), {}, "builtin:addition"),
        (("builtin:addition", 1.0), {"dataset_mixer_list_splits": "dev"}, "train and test, not dev"),
        ((), {"prompt_key": "task"}, "a.jsonl, line 1: it has no prompt"),
        ((), {"system_prompt_override_file": "absent.txt"}, "system_prompt_override_file: absent.txt"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_half_written_entry(mixer, settings, message):
    Path("empty.csv").write_text("question,answer\n")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        load(*mixer, **settings)
    assert not list(cache_folder("prompts").rglob(".writing-*"))


def test_a_row_that_the_template_refuses_is_named():
    template = "{{ raise_exception('No fives.') if '5' in messages[0].content }}" + OWN_TEMPLATE
    with pytest.raises(InputError, match=r"a\.jsonl, line 6: the template failed: No fives"):
        load(tokenizer=byte_tokenizer(template))


def test_the_check_names_the_row_even_when_it_was_cached_under_another_name():
    def no_sevens(dataset, truth):
        if (dataset, truth) == ("gsm8k", "7"):
            raise ValueError("unlucky")

    load()
    os.rename("a.jsonl", "b.jsonl")
    with pytest.raises(InputError, match=r"(?s)b\.jsonl is refused.*line 8: unlucky"):
        load("b.jsonl", 1.0, check=no_sevens)


def test_a_moved_file_is_not_tokenised_again_and_keeps_its_fingerprint(caplog):
    caplog.set_level(logging.INFO, "grpo")
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)
    first = load(tokenizer=tokenizer)
    os.rename("a.jsonl", "b.jsonl")
    assert load("b.jsonl", 1.0, tokenizer=tokenizer).fingerprint == first.fingerprint
    assert caplog.text.count("Tokenising") == 1
    assert len(first[0].tokens_P) == 23


def test_the_fingerprint_ignores_the_files_layout_and_a_limit_that_drops_nothing():
    Path("b.json").write_text(json.dumps(sums(10), indent=2))
    assert load("b.json", 1.0, max_prompt_token_length=99).fingerprint == load().fingerprint


def test_whatever_changes_the_prompts_misses_the_cache_and_changes_the_fingerprint():
    with_new_token = byte_tokenizer()
    with_new_token.add_tokens(["+0"])
    Path("t.jinja").write_text("{{ tone }}" + OWN_TEMPLATE + "!")
    Path("system.txt").write_text("A")
    from_files = {"chat_template_name": "t.jinja", "system_prompt_override_file": "system.txt"}
    sets = [
        load(),
        load("a.jsonl", 9),
        load(tokenizer=with_new_token),
        load(verifier="math"),
        load(add_bos=True),
        load(chat_template_name="tulu"),
        load(**from_files),
        load(**from_files, template_kwargs={"tone": "x"}),
    ]
    for name, text in [("t.jinja", OWN_TEMPLATE), ("system.txt", "B")]:
        Path(name).write_text(text)
        sets.append(load(**from_files))
    stat = os.stat("a.jsonl")
    for rows in (sums(10)[::-1], [{**row, "answer": 1} for row in sums(10)], sums(10, level=1)):
        write("a.jsonl", rows)
        os.utime("a.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        sets.append(load())
    assert len({prompts.fingerprint for prompts in sets}) == len(sets)


@pytest.mark.parametrize("name", ["rows.arrow", "order.npy", "summary.json"])
def test_a_damaged_entry_is_made_again(name):
    fingerprint = load().fingerprint
    (file,) = cache_folder("prompts").glob(f"*/{name}")
    os.truncate(file, file.stat().st_size - 9)
    prompts = load()
    assert (prompts.fingerprint, answers(prompts)) == (fingerprint, list(range(10)))


def test_runs_side_by_side_share_one_entry():
    write("a.jsonl", sums(300))
    with ThreadPoolExecutor(4) as pool:
        sets = list(
            pool.map(lambda tokenizer: load(tokenizer=tokenizer), [byte_tokenizer() for _ in range(4)])
        )
    assert all(answers(prompts) == list(range(300)) for prompts in sets)
    assert len(list(cache_folder("prompts").iterdir())) == 1


def test_the_slower_of_two_runs_leaves_the_files_that_the_other_has_mapped():
    load()
    (rows,) = cache_folder("prompts").glob("*/rows.arrow")
    inode = rows.stat().st_ino
    rows.with_name("summary.json").unlink()
    assert answers(load()) == list(range(10)) and rows.stat().st_ino == inode


def test_a_cache_that_cannot_be_written_says_how_to_move_it():
    Path("cache").write_text("a file")
    with pytest.raises(RunError, match="XDG_CACHE_HOME"):
        load()


@pytest.mark.slow
def test_a_set_pickles_small_and_is_read_with_no_heavy_library():
    write("a.jsonl", sums(1000))
    pickled = pickle.dumps(load())
    assert len(pickled) < 1000
    program = (
        "import pickle, sys; prompts = pickle.load(sys.stdin.buffer);"
        "print(prompts[999].ground_truths[0], *{'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    root = ROOT
    assert subprocess.check_output([sys.executable, "-c", program], input=pickled, cwd=root).split() == [
        b"999"
    ]


def test_addition_holds_out_24_pairs_in_both_orders():
    def problems(split):
        for prompt in load("builtin:addition", 1.0, dataset_mixer_list_splits=split, verifier=None):
            (message,) = json.loads(prompt.columns)["messages"]
            a, b = map(int, re.findall(r"\d+", message["content"]))
            assert (prompt.datasets, prompt.ground_truths) == (("gsm8k",), (str(a + b),))
            yield (a, b), re.sub(r"\d+", "N", message["content"])

    train, test = list(problems("train")), list(problems("test"))
    trained, held_out = {pair for pair, _ in train}, {pair for pair, _ in test}
    assert len(test) == len(held_out) == 48
    assert held_out == {(b, a) for a, b in held_out if a != b}
    assert trained == {(a, b) for a in range(13) for b in range(13)} - held_out
    assert len(train) == len(set(train)) == 121 * 6
    assert list(Counter(wording for _, wording in test).values()) == [8] * 6


def test_a_remap_is_in_the_caches_key():
    write("a.jsonl", [{"question": "?", "answer": answer} for answer in ("x\n#### 4", "", *range(18))])
    config = DataConfig(dataset_mixer_list=["a.jsonl", 1.0], verifier="mine")
    plain = load_prompts(config, byte_tokenizer(), "train")
    remapped = load_prompts(config, byte_tokenizer(), "train", remap={"mine": "gsm8k"})
    assert (plain[0].ground_truths, plain.dropped) == (("x\n#### 4",), {})
    assert (remapped[0].ground_truths, remapped.dropped) == (("4",), {"empty_ground_truth": 1})


def test_rows_with_unknown_tools_get_one_warning_from_the_cache_too(caplog):
    write("b.jsonl", sums(3, tools=["search"]))
    for _ in range(2):
        caplog.clear()
        load("a.jsonl", 1.0, "b.jsonl", 1.0, "b.jsonl", 2)
        (warning,) = [message for message in caplog.messages if "`tools`" in message]
        assert warning.startswith("Rows name search in")
