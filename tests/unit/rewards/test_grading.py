"""Right answers are paid and wrong ones are not. The cases are model-written.

In each table of `cases/`, a line is a ground truth, then responses that score 1,
then after `!!` those that score 0.
"""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paths import DATA

from grpo_core.rewards.program import extract_program
from grpo_core.rewards.verifiers import catalogue
from grpo_core.sandbox.cases import StdioTest


def cases(table):
    for line in (DATA / "cases" / f"{table}.txt").read_text("utf-8").splitlines():
        right, _, wrong = line.replace("⏎", "\n").partition(" !! ")
        truth, *paid = right.split(" ;; ")
        yield from ((truth, response, 1) for response in paid)
        yield from ((truth, response, 0) for response in wrong.split(" ;; ") if wrong)


def verify(name, response, truth, is_cut_off=False):
    return catalogue.verify(name, response, truth, 0, 1, is_cut_off)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "form"),
    [
        pytest.param("math", "math-values", "So it is $\\boxed{@}$.", id="math-boxed"),
        pytest.param("math", "math-values", "It takes 3 steps.\nAnswer: @", id="math-line"),
        pytest.param("math", "math-responses", "@", id="math"),
        pytest.param("gsm8k", "gsm8k-responses", "@", id="gsm8k"),
        pytest.param(
            "string_matcher", "text-answers", "<think>B?</think><answer>@</answer>", id="string_matcher"
        ),
        pytest.param("flan", "text-answers", "Hence the answer is: @", id="flan"),
        pytest.param("puzzle", "text-answers", "@", id="puzzle"),
        pytest.param("re_search", "text-answers", "<finish>@</finish>", id="re_search"),
    ],
)
def test_each_form_of_an_answer_gets_its_due(name, table, form):
    wrong = [
        f"{response!r} for {truth!r} should score {due}"
        for truth, response, due in cases(table)
        if verify(name, form.replace("@", response), truth) != due
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("name", "response", "expected"),
    [
        *[(name, "So far 16", 0) for name in ("gsm8k", "math")],
        *[(name, "The answer is 16", 0) for name in ("gsm8k", "math", "flan")],
        *[(name, "16", 0) for name in ("gsm8k", "math", "strict_math", "puzzle", "string_f1", "flan")],
        *[(name, "<answer>16", 0) for name in ("gsm8k", "math", "string_matcher", "puzzle")],
        *[(name, "<answer>16</answer> And so", 1) for name in ("gsm8k", "math", "string_matcher", "puzzle")],
        *[(name, "The answer is 16\nIn other", 1) for name in ("gsm8k", "math", "flan")],
        *[(name, r"It is \boxed{16}. In 3 other", 1) for name in ("gsm8k", "math")],
        *[(name, r"Perhaps \boxed{16}. But wait, if", 0) for name in ("gsm8k", "math")],
        ("re_search_f1", "<finish>16", 0),
    ],
)
def test_a_response_that_was_cut_off_counts_only_if_it_had_given_its_answer(name, response, expected):
    assert verify(name, response, "16", is_cut_off=True) == expected


def test_flan_lets_a_reason_follow_the_answer_but_not_a_retraction():
    endings = [". The premise says so.", ", because it follows.", " or no.", ".\nNo, wait, that is wrong."]
    assert [verify("flan", f"The answer is yes{ending}", "yes") for ending in endings] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "truth", "answer"),
    [
        ("string_matcher", "Rome", "<answer>Rome</answer>"),
        ("flan", "Rome", "The answer is: Rome"),
        ("string_f1", "Rome", "Rome"),
        ("re_search", "Rome", "<finish>Rome</finish>"),
        ("re_search_f1", "Rome", "<finish>Rome</finish>"),
        ("strict_math", "5", "Final Answer: The final answer is $5$. I hope it is correct."),
        ("ifeval", '[{"instruction_id": ["punctuation:no_comma"], "kwargs": [null]}]', "Rome"),
        ("ifeval_old", '{"func_name": "validate_no_commas"}', "Rome"),
    ],
)
def test_no_verifier_pays_for_thinking(name, truth, answer):
    responses = [f"<think>Hm, no.</think>{answer}", f"<think>{answer}", f"<think>{answer}</think>"]
    assert [verify(name, response, truth) for response in responses] == [1, 0, 0]


@pytest.mark.slow
@given(st.integers(-(10**9), 10**9), st.sampled_from([1, 2, 4, 100]), st.sampled_from(["gsm8k", "math"]))
def test_a_number_matches_itself_in_every_spelling_and_no_other(top, bottom, name):
    value = Fraction(top, bottom)
    for spelling in (f"{top / bottom:,.2f}", f"{top}/{bottom}", rf"\dfrac{{{top}}}{{{bottom}}}"):
        assert verify(name, rf"\boxed{{{spelling}}}", str(value)) == 1
        assert verify(name, rf"\boxed{{{spelling}}}", str(value + Fraction(1, 1000))) == 0


PIECES = [
    *[
        "$",
        "\\",
        "{",
        "}",
        "(",
        ")",
        "[",
        "]",
        ",",
        ".",
        "0",
        "1",
        "/",
        ":",
        "=",
        "-",
        "^",
        "_",
        "%",
        "x",
        "A",
        "\n",
    ],
    " ",
    " or ",
    "Answer:",
    "####",
    "**",
]
PIECES += [r"\boxed{", r"\frac", r"\text{", r"\pm", "<answer>", "</answer>", "²", "٣"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["77", "(77, 78)", "77 cm", "Z"]))
def test_no_response_makes_a_verifier_fail(response, truth):
    for name in ("math", "strict_math", "flan", "puzzle"):
        assert verify(name, response, truth) == verify(name, rf"\boxed{{{response}}}", truth) == 0
    assert verify("gsm8k", response, "77") == 0


SOLUTION = "def double(n):\n    return 2 * n"


def fenced(code, language="python"):
    return f"Then:\n```{language}\n{code}\n```\n"


@pytest.mark.parametrize(
    "response",
    [
        SOLUTION,
        f"```python {SOLUTION}```",
        f"```Python3\n{SOLUTION}",
        f"```py\r\n{SOLUTION}\r\n```\r\n",
        f"~~~python\n{SOLUTION}\n~~~",
        fenced("pip install x", "sh") + fenced(SOLUTION, ""),
        fenced(SOLUTION) + fenced("10", ""),
        fenced(SOLUTION) + fenced(">>> double(2)\n4"),
        fenced(SOLUTION) + fenced("from solution import double\nresult = double(2)"),
        fenced(SOLUTION) + fenced("def test_double():\n    assert double(1) == 2"),
        fenced(SOLUTION) + fenced("def main():\n    print(double(1))\nmain()"),
        fenced(SOLUTION) + fenced("int double(int n) { return 2 * n; }", "c"),
        fenced("def double(n):\n    return n\nraise SystemExit") + fenced(SOLUTION),
        fenced(SOLUTION) + "```python\nprint(dou",
    ],
)
def test_the_program_is_the_solution_and_not_what_shows_it_off(response):
    assert extract_program(response, ["result = double(4)\nassert result == 8"]) == SOLUTION


def test_a_solution_gets_the_helpers_of_other_blocks_but_never_falls_back_on_a_draft():
    tests, main = ["assert quad(1) == 4"], "def quad(n):\n    return double(double(math.floor(n)))"
    response = fenced("import math\nprint(1)") + fenced(SOLUTION) + fenced(main) + fenced("print(quad(2))")
    assert extract_program(response, tests) == f"import math\n{SOLUTION}\n{main}"
    assert extract_program(fenced(main) + fenced("def quad(n:"), tests) == "def quad(n:"

    script = "print(int(input()) * 2)  # no ``` here"
    response = fenced(script) + fenced("4", "") + fenced("print(8)") + fenced("echo 4 | python a.py", "bash")
    assert extract_program(response, [StdioTest("4", "8")]) == script
