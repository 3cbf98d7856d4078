"""Math-Verify's comparison of two expressions, with guards where it would pay a wrong one.

It is imported on first use, as that takes a second and most answers are plain numbers.
"""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

from grpo_core.rewards.verifiers.numbers import Number

_MIXED_NUMBER = re.compile(r"(?<![\w.^}])(\d+) ?(\\frac\{\d+\}\{\d+\}|(?<= )\d+/\d+)")
# The parser would add `2(3)` up as a mixed number, and take the `n` of `n(2)` for a function.
_PRODUCT = re.compile(
    r"(?:(?<![\w^.])(?<![_^]\{)[\d.]+|\)) ?(?=\(|\\(?:frac|binom|lfloor|lceil|gcd|lcm|max|min))|\) ?(?=\d)"
    r"|(?<![\\A-Za-z_^])[a-ei-z](?=\()"
)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar|dot) ?\{(\d+)\}")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)\}?")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!sqrt|arc)[A-Za-z]{5}")


def is_same(
    answer: str, truth: str, number: Number | None = None, wanted_number: Number | None = None
) -> bool:
    """The numbers are those of the two texts, where a text is just a number."""
    # The parser drops a number's base and what dots stand for, and reads prose as a product of letters.
    bases = [_BASE.findall(text) for text in (answer, truth)]
    if any(bases):
        return bases[0] in (bases[1], []) and _BASE.sub("", answer) == _BASE.sub("", truth)
    if any(bool(re.search(mark, answer)) != bool(re.search(mark, truth)) for mark in (r"dots", "'", _WORD)):
        return False
    given, wanted = _parse(_exact(answer, number)), _parse(_exact(truth, wanted_number))
    if given is None or wanted is None:
        return False
    try:
        for decimal, other in ((number, wanted), (wanted_number, given)):
            if decimal and decimal.last_place and not decimal.is_percent and not other.free_symbols:
                exact = other.doit()
                value = Fraction(str(exact if exact.is_Rational else exact.evalf(250)))
                return decimal.matches(Number(value))
        return _verify(wanted, given) and not _differ(wanted, given)
    except Exception:  # SymPy raises all kinds on what a model writes.
        return False


def is_same_region(answer: tuple[list[str], bool], truth: tuple[list[str], bool]) -> bool | None:
    """Each is intervals or inequalities, and whether all must hold. None unless both are sets of reals."""
    import sympy

    try:
        regions, variables = [], set[Any]()
        for parts, all_hold in (answer, truth):
            parsed = [_parse(part) for part in parts]
            variables.update(*(one.free_symbols for one in parsed))
            sets = [one.doit() if isinstance(one, sympy.Set) else one.as_set() for one in parsed]
            are_exclusions = all(isinstance(one, sympy.Ne) for one in parsed)
            regions.append((sympy.Intersection if all_hold or are_exclusions else sympy.Union)(*sets))
        return regions[0].symmetric_difference(regions[1]).is_empty is True if len(variables) <= 1 else None
    except Exception:
        return None


def share_a_letter(answer: str, truth: str) -> bool:
    letters = [set(re.findall(r"(?<![\\A-Za-z{])[a-z](?![A-Za-z])", text)) for text in (answer, truth)]
    return bool(letters[0] & letters[1])


def warm_up() -> None:
    """The parser builds its tables as it meets each construct."""
    is_same(r"\frac{\sqrt{12}}{2} + (x+1)^2", r"\sqrt{3} + x^2 + 2x + 1")


def _exact(text: str, number: Number | None) -> str:
    """The parser reads `1e-9` as `e - 9`."""
    if number is None or number.is_percent:
        return text
    return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"


def _verify(wanted: Any, given: Any) -> bool:
    from math_verify import verify

    # The pool limits the time. Math-Verify's own alarm cannot stop C code, and it warns of going without.
    logging.getLogger("math_verify.grader").setLevel(logging.ERROR)
    return verify(wanted, given, allow_set_relation_comp=True, timeout_seconds=None)


def _differ(wanted: Any, given: Any) -> bool:
    """Math-Verify rounds tiny gaps to 0, takes an equation for its right side, and equates unsolvables."""
    import sympy

    if isinstance(wanted, sympy.Eq) != isinstance(given, sympy.Eq):
        return True
    if isinstance(wanted, sympy.Rel) and isinstance(given, sympy.Rel):
        if wanted.free_symbols != given.free_symbols:
            return True
        if not isinstance(wanted, sympy.Eq) or not isinstance(wanted.rhs, sympy.Expr):
            return False
        first, second = ((one.lhs - one.rhs).doit() for one in (wanted, given))
        return not sympy.simplify(first / second).is_number and not sympy.solve(first)
    if not (isinstance(wanted, sympy.Expr) and isinstance(given, sympy.Expr)) or wanted.is_Matrix:
        return False
    if wanted.has(sympy.UnevaluatedExpr) or given.has(sympy.UnevaluatedExpr) or wanted == given:
        return False  # These are percentages.
    gap = wanted.doit() - given.doit()
    return bool(gap.is_number and gap.is_finite and gap.equals(0) is False)


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """None unless the whole text parses. Decimals are exact, where Math-Verify would round to six places."""
    import sympy
    from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify.grader import should_treat_as_complex

    conversion = ConversionConfig(lowercase_symbols=False)
    latex = _MIXED_NUMBER.sub(r"(\1+\2)", _REPEATING.sub(_as_fraction, latex))
    latex = re.sub(r"(?<![\\A-Za-z])(pi|sqrt|sin|cos|tan|log|ln)(?![A-Za-z])", r"\\\1", latex)
    latex = re.sub(r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", latex).replace("**", "^")
    latex = latex.replace("<=", r"\le ").replace(">=", r"\ge ").replace(" != ", r" \ne ")
    latex = _PRODUCT.sub(r"\g<0>\\cdot ", re.sub(r"\\log_(\d)", r"\\log_{\1}", latex))
    latex = re.sub(r"\\gamma(?! ?\()", r"\\text{gamma}", latex)
    if re.search(r"\d \d", latex):
        return None
    try:
        latex = normalize_latex(latex, NormalizationConfig(malformed_operators=True, boxed="none"))
        is_real = not should_treat_as_complex(re.sub(r"(?<=\d)i\b", " i", latex))
        parsed = latex2sympy(latex, is_real=is_real, normalization_config=None, conversion_config=conversion)
        # Whether a letter is real is guessed from each text alone, and must not tell two texts apart.
        exact = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
        exact |= {one: sympy.Symbol(one.name, real=True) for one in parsed.atoms(sympy.Symbol) if not is_real}
        exact |= {one: sympy.I for one in parsed.free_symbols if str(one) == "i"}
        with sympy.evaluate(not exact):
            return parsed.xreplace(exact) if exact else parsed
    except Exception:
        return None


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeating = decimal.groups()
    top = int(whole + fixed + repeating) - int(whole + fixed or 0)
    return rf"(\frac{{{top}}}{{{'9' * len(repeating)}{'0' * len(fixed)}}})"
