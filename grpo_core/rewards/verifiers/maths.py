"""The `math` and `strict_math` verifiers."""

import functools
import re
from typing import Any

from grpo_core.rewards.verifiers.latex import last_boxed, math_form, minerva_form

_MINERVA_ENDING = "I hope it is correct."
_MINERVA_ANSWER = re.compile(rf"Final Answer: The final answer is(.*?). {_MINERVA_ENDING}")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{4}")
# SymPy skips these, and at either end would then complain of text that it did not read.
_LAYOUT = re.compile(r"\\(?:(?:left|right|q?quad|displaystyle)(?![A-Za-z])|[,:;!])")


def math(response: str, truth: str) -> float:
    """Looks for the answer in a box or Minerva's sentence, then between dollars, then in the whole text."""
    candidates = [found for found in (last_boxed(response), _minerva_answer(response)) if found is not None]
    if not candidates and response.count("$") >= 2:
        candidates = [minerva_form(response.split("$")[-2])]
    return _any_equal(candidates or [minerva_form(response), response], truth)


def strict_math(response: str, truth: str) -> float:
    answer = _minerva_answer(response)
    return _any_equal([minerva_form(response) if answer is None else answer], truth)


def warm_up() -> None:
    """The parser builds its tables as it meets each construct."""
    _same_value(r"\frac{\sqrt{12}}{2} + (x+1)^2", r"\sqrt{3} + x^2 + 2x + 1")


def _minerva_answer(response: str) -> str | None:
    # A response may stop just short of the ending.
    match = _MINERVA_ANSWER.search(response + _MINERVA_ENDING)
    return minerva_form(match[1].strip()) if match else None


def _any_equal(candidates: list[str], truth: str) -> float:
    # Every cheap test runs before SymPy, which may never return.
    return float(
        math_form(truth) in map(math_form, candidates)
        or any(_same_value(candidate, truth) for candidate in candidates)
    )


def _same_value(answer: str, truth: str) -> bool:
    import sympy

    # SymPy would read prose, slowly, as a product of letters: any sentence that ends in 0 would equal 0.
    if _WORD.search(answer) and not _WORD.search(truth):
        return False
    if (wanted := _parse(truth)) is None or (given := _parse(answer)) is None:
        return False
    try:
        return bool(sympy.simplify(given - wanted) == 0)
    except Exception:  # Such as an inequality less a number. SymPy raises all kinds on what a model writes.
        return False


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """None unless the whole text parses. Otherwise `2,5` would be read as `2`."""
    from sympy.parsing.latex import parse_latex

    try:
        return parse_latex(_LAYOUT.sub(" ", latex), strict=True)
    except ImportError:  # A broken installation is not a wrong answer.
        raise
    except Exception:
        return None
