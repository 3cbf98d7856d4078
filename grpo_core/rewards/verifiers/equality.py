"""Whether two maths answers are the same.

Math-Verify judges expressions. It would also take `BDAC` for a product, `6:30` for a quotient, a pair for a
set and any trailing words for a unit, so an answer's outer form is settled here first.
"""

import re
from collections.abc import Sequence

from grpo_core.rewards.verifiers import symbolic
from grpo_core.rewards.verifiers.numbers import CURRENCY, Number, leading_number, plain_spelling
from grpo_core.rewards.verifiers.stated import OPTION_LETTER, unwrapped
from grpo_core.rewards.verifiers.units import split_unit

_MAX_CHARS, _MAX_ITEMS = 2000, 64
_TEXT = re.compile(
    r"\\(?:text(?:rm|normal|bf|it|sf|tt)?|mbox|math(?:rm|bf|it|sf|tt)|bm|boldsymbol|underline) ?\{([^{}]*)\}"
)
_LAYOUT = re.compile(
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])\.?|(?<!\\)\\[()\[\]]|(?<!\\)\$"
)
_UNICODE = {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "÷": "/"}
_UNICODE |= {"\N{UNION}": r"\cup ", "·": r"\cdot ", "∈": r"\in ", "∅": r"\emptyset ", "≈": r"\approx "}
_SEPARATOR = re.compile(r"(?:[,;] ?)?(?:\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|[,;]")
_OPENING, _CLOSING = ("(", "[", "{", r"\langle", r"\begin"), (")", "]", "}", r"\rangle", r"\end")
_DEPTH = dict.fromkeys(_OPENING, 1) | dict.fromkeys(_CLOSING, -1)
_BRACKET = re.compile("|".join(map(re.escape, _DEPTH)))
_OPTION = re.compile(r"(?:(?i:option|choice) )?(?:\(([A-J])\)|([A-J])(?:[).:]|$))[.:]? ?(.*)")
_NAME = re.compile(r"(?:[A-Za-z\\ +/:|{}']|_\{?\w+\}?|\([\w, ]*\)|\^\{-1\})+")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix|array)\}(?:\{[lcr]+\})?(.*?)\\end\{\w+\} ?[)\]]?")


def is_same(answer: str, truth: str) -> bool:
    answer, truth = _tidy(answer), _tidy(truth)
    if not answer or len(answer) > max(_MAX_CHARS, 2 * len(truth)):
        return False
    return _same_option(answer, truth) or _same(answer, truth)


def _tidy(text: str) -> str:
    text = plain_spelling(re.sub(r"\s+", " ", unwrapped(text))).translate(str.maketrans(_UNICODE))
    text = re.sub(r"√ ?(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"\\[dtc]frac", r"\\frac", _LAYOUT.sub("", text))
    text = re.sub(rf"{CURRENCY} ?|\^\{{?\\text\{{(?:st|nd|rd|th)\}}\}}?", "", text)
    text = re.sub(r"^\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\\mid|[|:])(.*)\\\}$", r"\1", text)
    text = re.sub(r"\\varnothing|\\\{ ?\\\}", r"\\emptyset", text).replace(r"\text{infinity}", r"\infty")
    # A text command around a whole answer, or around a part of a number, is only its font.
    text = _TEXT.sub(
        lambda m: m[1] if re.search(r"^[^A-Za-z]*$|^ ?\d|illion|thousand|percent", m[1]) else m[0], text
    )
    return unwrapped(re.sub(" +", " ", text))


def _same_option(answer: str, truth: str) -> bool:
    """`(C) 12` is both `C` and `12`. Where both sides name a letter, the letters decide."""
    given, wanted = (_OPTION.fullmatch(_words(text)) for text in (answer, truth))
    if given and re.search(r"^[,;/&]|\bor\b|\([A-J]\)|(?:^|\band )" + OPTION_LETTER, given[3]):
        return False
    if given and wanted:
        return (given[1] or given[2]) == (wanted[1] or wanted[2])
    if wanted and not wanted[3]:
        return _words(answer).strip("()") == (wanted[1] or wanted[2]).lower() and wanted[0] not in ("E", "I")
    if wanted and wanted[1]:
        return _same(answer, wanted[3])
    return given is not None and _same(given[3], truth)


def _same(answer: str, truth: str) -> bool:
    answer, truth = answer.strip(), truth.strip()
    if not answer or not truth:
        return False
    if _squeezed(answer) == _squeezed(truth):
        return True
    (value, unit), (wanted, wanted_unit) = split_unit(answer), split_unit(truth)
    numbers = _number(value), _number(wanted)
    if numbers[0] and numbers[1]:
        return numbers[0].matches(numbers[1]) and unit.allows(wanted_unit)
    for compare in (_same_words, _same_measures, _same_collection, _same_assignment):
        if (verdict := compare(answer, truth)) is not None:
            return verdict
    if (value, wanted) != (answer, truth):
        # The `m` of `2 m` is a variable if the other side has it too.
        if len(unit.words + wanted_unit.words) == 1 and symbolic.share_a_letter(answer, truth):
            return symbolic.is_same(answer, truth, *numbers)
        return unit.allows(wanted_unit) and _same(value, wanted)
    if ":" in answer or ":" in truth:
        return _same_ratio(answer, truth)
    are_inequalities = all(re.search(r"[<>]|\\[lg](?:eq?|t)(?![a-z]{2})", text) for text in (answer, truth))
    if are_inequalities and symbolic.is_same_region(_region(answer), _region(truth)):
        return True
    return symbolic.is_same(answer, truth, *numbers)


def _squeezed(text: str) -> str:
    """A space between digits stays: `5 1/4` is not `51/4`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", _words(text))


def _words(text: str) -> str:
    return re.sub(" +", " ", _TEXT.sub(r"\1", text)).strip()


def _number(text: str) -> Number | None:
    found = leading_number(text)
    return found[0] if found and not found[1].strip() else None


def _same_words(answer: str, truth: str) -> bool | None:
    """A run of letters is a word or a sequence, in which order counts. `xy` is a product."""
    texts = [_words(text).removesuffix(".") for text in (answer, truth)]
    if not all(re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*|[A-Z](?: [A-Z])+", text) for text in texts):
        return None
    if _SEPARATOR.search(" ".join(texts)) or any(re.fullmatch("pi|inf(inity)?", text) for text in texts):
        return None
    is_product = all(re.fullmatch("[a-z]{2}", text) and text != "no" for text in (answer, truth))
    if is_product:
        return sorted(answer) == sorted(truth)
    return len(texts[1]) > 1 and texts[0].replace(" ", "").casefold() == texts[1].replace(" ", "").casefold()


def _same_measures(answer: str, truth: str) -> bool | None:
    """`5 feet 2 inches`, which the parser would multiply out."""
    parts = [re.split(r"(?<=[a-z.]) ?(?=\d)", _words(text)) for text in (answer, truth)]
    for one in parts:
        if len(one) > 1 and all(_number(value) and unit.words for value, unit in map(split_unit, one)):
            return _in_order(*parts)
    return None


def _same_collection(answer: str, truth: str) -> bool | None:
    """Lists and sets match in any order; tuples, intervals and matrices only in their own."""
    (brackets, given), (wanted_brackets, wanted) = _items(answer), _items(truth)
    if len(given) == len(wanted) == 1 and not brackets and not wanted_brackets:
        return None
    if max(len(given), len(wanted)) > _MAX_ITEMS:
        return False
    if re.search(r"[<>]|\\(?:[lgn]eq?|[lg]t|cup|setminus|mathbb)(?![a-z]{2})", answer + " " + truth):
        regions = [_region(text) for text in (answer, truth)]
        if (verdict := symbolic.is_same_region(*regions)) is not None:
            return verdict
    names_a_set = (brackets and "=" in truth) or re.match(r"[a-z] ?\\in(?![a-z])", truth)
    may_be_named = (names_a_set and len(wanted) == 1) or (wanted_brackets and len(given) == 1)
    if may_be_named and (verdict := _same_assignment(answer, truth)) is not None:
        return verdict
    if max(answer.count(r"\begin"), truth.count(r"\begin")) and "" in (brackets, wanted_brackets):
        return symbolic.is_same(answer, truth)  # One side is a sum or a multiple of matrices.
    kinds = {brackets, wanted_brackets}
    if kinds <= {"", "{}"}:
        names = {_split_name(item)[0] for item in wanted}
        if len(names) == len(wanted) > 1 and not any(_split_name(item)[0] for item in given):
            return _in_order(given, wanted)  # `x = 1, y = 2` is not `2, 1`.
        if len(given) != len(wanted) and "{}" not in kinds and len(wanted) > 1:
            return False
        return _in_any_order(given, wanted)
    if kinds == {"", "()"}:
        bare = given if wanted_brackets else wanted
        names_in_order = [_split_name(item)[0] for item in bare]
        if all(names_in_order) and len(set(names_in_order)) == len(bare):
            bare.sort(key=lambda item: _split_name(item)[0])
        return "infty" not in truth and not re.search(r"\bor\b", answer) and _in_order(given, wanted)
    is_vector = kinds <= {"()", "<>", "column"} or (kinds <= {"()", "[]", "<>", "column"} and len(wanted) > 2)
    return (len(kinds) == 1 or is_vector) and _in_order(given, wanted)


def _in_order(given: Sequence[str], wanted: Sequence[str]) -> bool:
    return len(given) == len(wanted) and all(map(_same, given, wanted))


def _in_any_order(given: Sequence[str], wanted: Sequence[str]) -> bool:
    matches = []
    for item in given:
        matches.append([_same(item, other) for other in wanted])
        if not any(matches[-1]):
            return False
    if len(given) == len(wanted):  # A double root counts twice.
        return all(sum(row) == sum(other[row.index(True)] for other in matches) for row in matches)
    return all(map(any, zip(*matches, strict=True)))


def _items(text: str) -> tuple[str, list[str]]:
    """The kind of brackets around a text, if they hold a list, and its items."""
    if (matrix := _MATRIX.fullmatch(text)) and r"\begin" not in matrix[1]:
        rows = [row.split("&") for row in matrix[1].split("\\\\") if row.strip()]
        width = max(map(len, rows), default=0)
        return "column" if width == 1 else f"{width} columns", [cell.strip() for row in rows for cell in row]
    if _number(split_unit(text)[0]):
        return "", [text]
    pair = re.fullmatch(r"\(([a-z](?:, ?[a-z])+)\) ?= ?\((.*)\)", text)
    if pair and min(_depths(pair[2]), default=-1) >= 0:
        names, values = _split(pair[1]), _split(pair[2])
        if len(names) == len(values):
            return "", [f"{name}={value}" for name, value in zip(names, values, strict=True)]
    inside = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.+?)(\\?\}|[)\]]|\\rangle)", text)
    if inside and min(_depths(inside[2])) >= 0:
        kind = (inside[1] + inside[3]).replace(r"\langle", "<").replace(r"\rangle", ">").replace("\\", "")
        items = _split(inside[2])
        if kind == "{}":
            return kind, _with_both_signs(items)
        if len(items) > 1:
            return kind, items
    return "", _with_both_signs(_split(text))


def _depths(text: str) -> list[int]:
    """How many brackets are open after each character."""
    steps = {bracket.start(): _DEPTH[bracket[0]] for bracket in _BRACKET.finditer(text)}
    depth = 0
    return [depth := depth + steps.get(index, 0) for index in range(len(text))]


def _split(text: str) -> list[str]:
    # Where the list's own commas have spaces, or a group starts with 0, a comma is part of a number.
    is_spaced = re.search(r", |\band\b|\bor\b", text)
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))" if is_spaced else r"(?<=\d),(?=0\d\d(?!\d))", "", text)
    depths = _depths(text)
    cuts = [cut for cut in _SEPARATOR.finditer(text) if depths[cut.start()] == 0]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    items = [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]
    return [item for item in items if item] or [text]


def _with_both_signs(items: list[str]) -> list[str]:
    def signed(item: str) -> list[str]:
        if item.count(r"\pm") != 1 or re.search(r"\\pm[a-z]{2}|\\\{", item):
            return [item]
        return [re.sub(r"(^|[=(,] ?)\+ ?", r"\1", item.replace(r"\pm", sign)) for sign in "+-"]

    return [one for item in items for one in signed(item)]


def _region(text: str) -> tuple[list[str], bool]:
    """The parts of a set of numbers, and whether all of them must hold."""
    parts = [re.sub(r"^[a-z] ?\\in(?![a-z])", "", part) for part in _split(text)]
    return parts, bool(re.search(r"\band\b", text))


def _split_name(text: str) -> tuple[str, str]:
    """`x = 4` gives `x` and `4`. An equation that names nothing, such as `2x = 4`, has no name."""
    name, *values = re.split(r"(?<![<>!])=|\\in(?![a-z])|\\approx", text, maxsplit=1)
    if values and _NAME.fullmatch(name) and not re.search(r"\\(?:[lg]eq?|sin|cos|tan|log|ln|sqrt)\b", name):
        return _squeezed(name), values[0].strip()
    return "", text


def _same_assignment(answer: str, truth: str) -> bool | None:
    """A name may be left out, but not changed. In a chain such as `2 + 2 = 4`, every link must hold."""
    (name, value), (wanted_name, wanted) = _split_name(answer), _split_name(truth)
    if name and wanted_name and name != wanted_name:
        return symbolic.is_same(answer, truth)
    if (name and not wanted_name and "=" in truth) or (wanted_name and not name and "=" in answer):
        return None
    if len(links := re.split(r"(?<![<>!])=", value)) > 1 and "=" not in wanted:
        if len(set(re.findall(r"(?<![\\A-Za-z])[a-z](?![a-z])", links[0]))) > 1 and _number(wanted):
            del links[0]  # The question asked for the likes of `100a + b`.
        return all(_same(link.partition(r"\approx")[0], wanted) for link in links)
    if wanted_name and not name and "+" in wanted_name:
        return False
    if name or wanted_name:
        return _same(value, wanted.rpartition("=")[2])
    if r"\approx" in answer:
        return _same(answer.partition(r"\approx")[0] or answer.partition(r"\approx")[2], truth)
    return None


def _same_ratio(answer: str, truth: str) -> bool:
    """`3:4` is also a fraction, but a time of day is not, and neither is reduced."""
    if ":" in answer and ":" in truth:
        return _in_order(answer.split(":"), truth.split(":"))
    if any(re.fullmatch(r"\d\d?:[0-5]\d", text) or text.count(":") > 1 for text in (answer, truth)):
        return False
    return _same(*(re.sub(r"(.*):(.*)", r"\\frac{\1}{\2}", text) for text in (answer, truth)))
