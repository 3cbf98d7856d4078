"""The `gsm8k` verifier: the answer is one number."""

import re

from grpo_core.rewards.verifiers.numbers import NUMBER, Number, plain_spelling, read_number
from grpo_core.rewards.verifiers.stated import Reply, accepted_forms, final_answer, stated_answer

_TEXT_COMMAND = re.compile(r"\\(?:text|math)[a-z]* ?\{([^{}]*)\}")
# The 2 of `m^2`, `x_2` or `CO2`.
_IS_A_SUFFIX = re.compile(r"(?:[A-Za-z}]\^\{?|_\{?|(?<![\\A-Za-z])(?!Rs|USD)[A-Za-z]+)$")
_OPERAND_BEFORE = re.compile(
    r"(?:\d\$? ?(?:[-+*/^÷x]|\\times|\\cdot|\\div) ?[{($]?|\d[:,.]|\b[b-z] ?[+/] ?"
    r"|(?:\\(?:sqrt|frac|pm|log|ln|sin|cos|tan)|[√±]) ?[{(]?|\}\{)$"
)
_OPERAND_AFTER = re.compile(r"k\b|\?| ?(?:\^\{?-?\d|\\pi|π|\\sqrt|√|[-+] (?:[b-z]\b|\\sqrt)|and a half)")
_GUESS_BEFORE = re.compile(
    r"(?:\d\S*(?: [a-z]+)?,? \(?or(?: maybe| perhaps| possibly)?|between \S+ and"
    r"|(?:not|n't)(?: be)?|(?:^|is )(?:less|more|greater) than|^at (?:least|most)) [\\($]*$",
    re.IGNORECASE,
)
# What sets off the 16 of `He pays $64 for 16 glasses`.
_CIRCUMSTANCE = re.compile(
    r"\b(?:for|in|per|after|over|on|among|across|during|every|than|(?:each|all|out) of"
    r"|to (?!be|get|equal)[a-z]+)(?: all| the| these| those| his| her| their| a| next| first){0,3} [\\$]*$"
)
_NEW_CLAUSE = re.compile(r"[=:,]|\b(?:or|and|so|but|is|are|be|was|were|then|total)\b")
_OPEN_ENDED = re.compile(r"\bor (?:more|less|fewer|so)\b|^(?:not|\\(?:[lgn]eq?|[lg]t))\b|[<>≤≥≠]", re.I)


def gsm8k(reply: Reply, truths: list[Number]) -> float:
    stated = stated_answer(reply)
    text = plain_text(stated.text if stated.is_boxed else stated.text.removesuffix("!"))
    given = _marked_number(text) if stated.is_marked else _last_number(text)
    return float(given is not None and any(map(given.matches, truths)))


def read_numbers(ground_truth: str) -> list[Number]:
    numbers = []
    for form in accepted_forms(ground_truth):
        text = plain_text(final_answer(form))
        if re.fullmatch(r"\(\W?[\d.,]+\)|\W?[\d.,]+-", text):
            raise ValueError(f"its ground truth {text:.40} may be a negative number: put a minus sign first")
        found = _values(text)
        is_short = len(found) == 1 and len(text.split()) <= 6
        if is_short and _is_alone(text, found[0]) and (number := read_number(found[0])):
            numbers.append(number)
    if not numbers:
        raise ValueError(
            f"gsm8k needs one number, or a solution that ends in `#### 18`, not {ground_truth!r:.60}"
        )
    return numbers


def plain_text(text: str) -> str:
    return plain_spelling(_TEXT_COMMAND.sub(r" \1", text)).replace("\\$ ", "$").replace("Rs.", "Rs")


def _values(text: str) -> list[re.Match[str]]:
    found = NUMBER.finditer(text)
    return [one for one in found if one[0][0] in "$\\" or not _IS_A_SUFFIX.search(_before(text, one))]


def _before(text: str, number: re.Match[str]) -> str:
    return text[max(number.start() - 60, 0) : number.start()]


def _marked_number(text: str) -> Number | None:
    """Of `18`, `9 * 2 = 18` or `18 dollars in 3 days`. Of `8, 9` there is none."""
    text = re.sub(r"^([-+]) ", r"\1", text.rpartition("=")[2].strip())
    text = re.sub(r"(?<=\w) \((?!or\b|maybe|perhaps)[^()]*\)\W*$", "", text)  # A remark in brackets.
    text = re.sub(r"^(?=10\^)", r"1 \\times ", text)
    found = _values(text)
    if re.fullmatch(r"[-+\d.]+(?:!|[abcinxyz])", text):
        return None
    if not found or _OPEN_ENDED.search(text):
        return None
    if re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}", text[: found[0].start()]) and len(found) > 1:
        return _last_number(text)  # It is a sentence.
    between = text[found[0].end() : found[1].start()] if len(found) > 1 else " in "
    is_explained = re.search(r"\b(?:in|for|per|after|on|of|over|each|every|at|from)\b", between)
    is_guess = re.search(r"\b(?:or|maybe|perhaps)\b", between)
    return read_number(found[0]) if is_explained and not is_guess and _is_alone(text, found[0]) else None


def _last_number(text: str) -> Number | None:
    number = concluding_number(text)
    return number and read_number(number)


def concluding_number(text: str) -> re.Match[str] | None:
    """In the last sentence that has numbers: the one in bold, or else the last that is no circumstance."""
    if not (found := _values(text)):
        return None
    chosen = found[-1]
    start = max(text.rfind(mark, 0, chosen.start()) for mark in ("\n", ". ")) + 1
    bold = [one.span() for one in re.compile(r"\*\*[^*\n]*[^*:\n]\*\*(?!:)").finditer(text, start)]
    stressed = [one for one in found[-8:] if any(left < one.start() < right for left, right in bold)]
    is_revised = stressed and re.search(r"=|\b(?:or|so|but)\b", text[stressed[0].end() : chosen.start()])
    if len(stressed) == 1 and not is_revised:
        chosen = stressed[0]
    elif main := _before_circumstances(text, [one for one in found[-8:] if one.start() >= start]):
        chosen = main
    return chosen if _is_alone(text, chosen) else None


def _before_circumstances(text: str, numbers: list[re.Match[str]]) -> re.Match[str] | None:
    for number in reversed(numbers):
        if not _CIRCUMSTANCE.search(_before(text, number)):
            is_one_clause = not _NEW_CLAUSE.search(text, number.end(), numbers[-1].start())
            return number if is_one_clause and _is_alone(text, number) else None
    return None


def _is_alone(text: str, number: re.Match[str]) -> bool:
    """Not if it is only a part of an expression, a time or a choice of guesses."""
    before = _before(text, number).replace("**", "")
    if len(number[0]) > 2:  # Too long for the minutes of a time.
        before = before.removesuffix(":") + " " * before.endswith(":")
    is_operand = _OPERAND_BEFORE.search(before) or _OPERAND_AFTER.match(text, number.end())
    return not (is_operand or _GUESS_BEFORE.search(before))
