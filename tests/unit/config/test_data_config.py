"""The data settings and the mixer's arithmetic, with nothing read."""

import numpy as np
import pytest
import yaml
from pydantic import ValidationError

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig, amounts_as_text
from grpo_core.config.mixer import Source


def test_yaml_numbers_keep_the_difference_between_a_factor_and_a_count():
    words = yaml.safe_load("[a.csv, 1.0, b.csv, 1, c.csv, 0.00001, d.csv, 10_000]")
    config = DataConfig(dataset_mixer_list=words)
    assert config.dataset_mixer_list[1::2] == ["1.0", "1", "0.00001", "10000"]
    assert DataConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset_mixer_list": ["a.csv"]}, "alternate sources and amounts"),
        ({"dataset_mixer_list": ["a.csv", "b.csv"]}, "'b.csv' is not an amount"),
        *(
            ({"dataset_mixer_eval_list": ["a.csv", amount]}, "is not an amount")
            for amount in (-1, -0.5, "0,5", "50%", True, float("nan"), float("inf"), "1.0e999")
        ),
        ({"dataset_mixer_list": ["a.csv", 0]}, "every amount is 0"),
        ({"dataset_mixer_list": ["a.csv", 1], "dataset_mixer_list_splits": ["a", "b"]}, "2 splits for 1"),
        ({"dataset_mixer_list_splits": []}, "0 splits"),
        ({"dataset_mixer_list_splits": ["train[5]"]}, "is not a split"),
        ({"dataset_mixer_list_splits": ["train[:101%]"]}, "past 100%"),
        ({"template_kwargs": "thinking=false"}, "must be a JSON object"),
        ({"template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**settings)


def test_mistakes_in_both_lists_are_reported_at_once():
    with pytest.raises(ValidationError) as caught:
        DataConfig(
            dataset_mixer_list=["a.csv", "all"],
            dataset_mixer_eval_list=["a.csv", 16],
            dataset_mixer_eval_list_splits=["train", "train"],
        )
    fields = [error["loc"][0] for error in caught.value.errors()]
    assert fields == ["dataset_mixer_list", "dataset_mixer_eval_list_splits"]


def test_one_split_serves_all_sources_or_each_has_its_own():
    words = ["a/b", 1.0, "c/d", 5]
    config = DataConfig(
        dataset_mixer_list=words, dataset_mixer_eval_list=words, dataset_mixer_list_splits=["x", "y"]
    )
    assert config.sources("train") == [Source("a/b", "1.0", "x"), Source("c/d", "5", "y")]
    assert [source.split for source in config.sources("eval")] == ["test", "test"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template_name": "r1_simple_chat"}, "not token-identical"),
        ({"dataset_mixer_list": ["a.csv", 1.0], "dataset_mixer_eval_list": ["a.csv", 8]}, "share rows"),
    ],
)
def test_likely_slips_get_a_warning(settings, message):
    (warning,) = DataConfig(**settings).warnings()
    assert message in warning


@pytest.mark.parametrize("template", [None, "tulu", "mine.jinja"])
def test_ordinary_settings_get_no_warning(template):
    config = DataConfig(
        dataset_mixer_list=["a.csv", 1.0],
        dataset_mixer_list_splits="train[:-8]",
        dataset_mixer_eval_list=["a.csv", 1.0],
        dataset_mixer_eval_list_splits="train[-8:]",
        chat_template_name=template,
    )
    assert config.warnings() == []


def test_only_existing_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "8", "t.jinja", "system.txt", "tulu"):
        (tmp_path / name).touch()
    others = ["owner/name", "1.0", "s3://bucket/a.csv", "1.0", "builtin:addition", "1.0"]
    config = DataConfig(
        dataset_mixer_list=["a.csv", "8", *others],
        chat_template_name="t.jinja",
        system_prompt_override_file="system.txt",
    ).with_absolute_paths()
    assert config.dataset_mixer_list == [str(tmp_path / "a.csv"), "8", *others]
    assert config.chat_template_name == str(tmp_path / "t.jinja")
    assert config.system_prompt_override_file == str(tmp_path / "system.txt")
    assert DataConfig(chat_template_name="tulu").with_absolute_paths().chat_template_name == "tulu"


@pytest.mark.parametrize(
    ("amount", "count"), [("1.0", 100), ("1", 100), ("1row", 1), ("0.29", 29), ("2.5", 250), ("130", 130)]
)
def test_an_amount_takes_whole_copies_and_then_open_instructs_sample(amount, count):
    sample = np.random.RandomState(42).choice(100, count % 100, replace=False)
    assert Source("a", amount, "train").choose_rows(100).tolist() == [*range(100)] * (count // 100) + [
        *sample
    ]


@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (":3", range(3)),
        ("3:", range(3, 20)),
        ("-2:", range(18, 20)),
        ("10%:25%", range(2, 5)),
        (":-1%", range(20)),
    ],
)
def test_a_slice_is_taken_before_the_amount(part, rows):
    assert Source("a", "1.0", f"train[{part}]").choose_rows(20).tolist() == list(rows)
    assert set(Source("a", "2", f"train[{part}]").choose_rows(20)) <= set(rows)


def test_an_empty_slice_and_an_absurd_amount_are_refused():
    with pytest.raises(InputError, match="none of its 20 rows"):
        Source("a", "1.0", "train[20:]").choose_rows(20)
    with pytest.raises(InputError, match="the limit is 100,000,000"):
        Source("a", "20000.0", "train").choose_rows(20_000)


@pytest.mark.parametrize(
    ("name", "train", "held_out", "warns"),
    [
        ("a.csv", "train[:-8]", "test", True),
        ("a.csv", "train", "train[-8:]", True),
        ("a.csv", "train[:-8]", "train[:8]", True),
        ("a.csv", "train[8:]", "train[-8:]", True),
        ("a.csv", "train[:-100]", "train[441:]", False),
        ("owner/name", "train[:-8]", "train", True),
        ("owner/name", "train[:-8]", "test", False),
    ],
)
def test_held_out_rows_that_are_also_trained_on_get_a_warning(name, train, held_out, warns):
    config = DataConfig(
        dataset_mixer_list=[name, 1.0],
        dataset_mixer_list_splits=train,
        dataset_mixer_eval_list=[f"./{name}", 1.0],
        dataset_mixer_eval_list_splits=held_out,
    )
    assert ["will not be trained on" in warning for warning in config.warnings()] == [True] * warns


def test_amounts_in_overrides_become_text_that_a_browser_leaves_alone():
    given = {"dataset_mixer_list": ["a", 2.0], "data": {"dataset_mixer_eval_list": ["b", 2]}, "beta": 1.0}
    expected = {"dataset_mixer_list": ["a", "2.0"], "data": {"dataset_mixer_eval_list": ["b", "2"]}}
    assert amounts_as_text(given) == expected | {"beta": 1.0}
