"""Verifiers on cases that the golden file lacks, and on the published GSM8K and IFEval data."""

import json

import pytest
from support.paths import DATA, SHARED

from grpo_core.config.data import DataConfig
from grpo_core.config.rewards import RewardConfig
from grpo_core.data.columns import map_row
from grpo_core.data.readers import read_rows
from grpo_core.rewards.scorer import check_ground_truth
from grpo_core.rewards.verifiers import catalogue, ifeval, ifeval_old, prose

pytestmark = pytest.mark.slow

PUBLISHED = SHARED / "data"


def verify(name, response, truth):
    return catalogue.verify(name, response, truth, num_tokens=0, length_scale=1)


def constraint(name, **arguments):
    return json.dumps([{"instruction_id": [name], "kwargs": [arguments]}])


def published(file):
    if not (PUBLISHED / file).exists():
        pytest.skip(f"the data set {file} is not on this machine")
    return list(read_rows(str(PUBLISHED / file)))


def test_every_gsm8k_solution_scores_1_against_its_mapped_answer():
    rows, config = published("gsm8k/test.jsonl"), DataConfig(verifier="gsm8k")
    scores = [verify("gsm8k", row.get("answer"), map_row(row, config).ground_truths[0]) for row in rows]
    assert scores == [1] * 1319


def test_gpt4_scores_within_a_point_of_the_ifeval_paper():
    config = DataConfig(verifier="ifeval")
    truths = {
        r.get("prompt"): map_row(r, config).ground_truths[0] for r in published("ifeval/input_data.jsonl")
    }
    rows = published("ifeval/input_response_data_gpt4_20231107_145030.jsonl")
    passed = [verify("ifeval", row.get("response"), truths[row.get("prompt")]) == 1 for row in rows]
    assert len(passed) == 540
    assert sum(passed) / 540 == pytest.approx(0.769, abs=0.01)


def test_the_golden_file_has_a_pass_and_a_fail_for_every_constraint():
    cases = json.loads((DATA / "golden" / "verifiers.json").read_text())["cases"]
    assert (len(ifeval.CONSTRAINTS), len(ifeval_old.CONSTRAINTS)) == (25 + 29, 25)
    for name in (*ifeval.CONSTRAINTS, *ifeval_old.CONSTRAINTS):
        own = [c for c in cases if f"'{name}'" in c["ground_truth"] or f'"{name}"' in c["ground_truth"]]
        assert {0, 1} <= {case["score"] for case in own}, name


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        (
            "#a #b",
            constraint("keywords:letter_frequency", letter="#", let_frequency=2, let_relation="at least"),
        ),
        ("one two", constraint("length_constraints:number_words", num_words=2.0, relation="at least")),
        ("one two", constraint("length_constraints:number_words", num_words="2", relation="at least")),
        ("in 1984 :(", constraint("keywords:existence", keywords=[1984, ":("])),
        ("123", constraint("language:response_language", language="fr")),
        ("no comma", '{"instruction_id": ["punctuation:no_comma"], "kwargs": [null]}'),
    ],
)
def test_ifeval_takes_arguments_as_files_hold_them(response, truth):
    assert verify("ifeval", response, truth) == 1


@pytest.mark.parametrize(
    ("verifier", "truth", "message"),
    [
        ("ifeval", constraint("punctuation:no_coma"), "did you mean 'punctuation:no_comma'"),
        ("ifeval", constraint("keywords:existence", keyword="a"), "needs the argument 'keywords'"),
        ("ifeval", constraint("keywords:existence", keywords="a"), "valid list"),
        ("ifeval", constraint("letters:letter_counting", N=2, relation="over"), "'less than' or 'at least'"),
        ("ifeval", '[{"instruction_id": ["copy:copy"], "kwargs": []}]', "1 entries but kwargs has 0"),
        ("ifeval", '[{"instruction_id": ["copy:copy"], "kwargs": [3]}]', "must be an object"),
        ("ifeval", "[{", "expected"),
        ("ifeval", "", "expected"),
        ("ifeval_old", '{"func_name": "validate_titel"}', "did you mean 'validate_title'"),
        ("ifeval_old", '{"func_name": "validate_placeholders", "N": null}', "needs the argument 'N'"),
        ("ifeval_old", "[1]", "expected"),
        ("up_to_max_length", "nan", "number of tokens"),
        ("re_search", "[]", "empty"),
        *[("gsm8k", truth, "may be a negative") for truth in ("(4)", "1,200.50-")],
        ("ifeval", "[]", "no constraint"),
        *[
            ("gsm8k", truth, "one number")
            for truth in ("NaN", "null", "true", "seven", "0,125", "6:30", "1, 2")
        ],
        ("gsm8k", "She has 3 bags of 4, so 12 apples.", "one number"),
        ("gsm8k", '{"ground_truth": "7", "index": 2}', "one number"),
        *[(name, "#N/A", "spreadsheet error") for name in ("gsm8k", "math", "flan", "string_f1")],
        *[(name, " ", "blank") for name in ("gsm8k", "math", "puzzle", "re_search")],
        ("math", "NaN", "no answer"),
        ("math", r"It is \boxed{", "no answer"),
        ("math", '{"style": "rule", "ground_truth": "72"}', "an object"),
        ("math", "Four thirteens make 52, as the table shows.", "prose"),
        ("code", '["assert f(1"]', "none of its tests is valid Python"),
    ],
)
def test_a_ground_truth_that_can_never_be_scored_is_refused(verifier, truth, message):
    with pytest.raises(ValueError, match=message):
        check_ground_truth(RewardConfig(), verifier, truth)


def test_any_of_several_answers_may_be_a_number():
    assert verify("re_search", "<finish>2.50</finish>", "[1755, 2.50]") == 1


def test_sentences_are_not_ended_by_abbreviations_numbers_or_addresses():
    text = 'Dr. J. Lee paid 2.5, e.g. at shop.com in the U.S. He said "Go!" Well... fine'
    first = "Dr. J. Lee paid 2.5, e.g. at shop.com in the U.S."
    assert prose.sentences(text) == [first, 'He said "Go"!', "Well...", "fine"]
    assert len(prose.punkt_sentences("Mr. Lee paid 2.5 in all. He left.")) == 2
