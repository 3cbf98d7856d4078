"""Verifiers of plain text: compared whole, by the words that overlap, or by its length in tokens."""

import math
import re
import unicodedata
from collections import Counter

from grpo_core.rewards.tags import spans
from grpo_core.rewards.verifiers.stated import OPTION_LETTER, RETRACTION, Reply, without_html_styles

_LABEL = re.compile(r"(?:the (?:final |correct )?answer is\b|\banswer\**:)[*: ]*", re.IGNORECASE)
_REASON = re.compile(r",? because |\. (?=(?:The|This|It) (?!.*\b(?:or|also|could|might)\b))")
_WRAPPER = re.compile(r"\\(?:boxed|text(?:bf|rm|it)?|math(?:bf|rm))\s*\{|\\[()\[\]]")
_TOKEN = re.compile(
    r"""(?P<number>(?:(?<![\w)])-[$€£]?|^\+)?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)*)
    | (?P<word>(?:[^\W\d_]|[\u0300-\u036f\u0900-\u0963\u0980-\u0eff])+
        (?:['.-][^\W\d_]+)*(?:\+\+|[+\#](?!\w))?)
    | [<>=+^≤≥≠] | (?<=\d)[/*](?=\d) | (?<=\d\ )[-/*](?=\ \d)""",
    re.VERBOSE,
)
_OPTION = re.compile(r"(?i:option|choice) \(?(?P<named>[A-J])\)?\.?|\(?(?P<letter>[A-J])[).:] (?P<text>.+)")
_ANOTHER_OPTION = re.compile(rf"{OPTION_LETTER}|\b(?:or|maybe)\b")
# The letter of `Vitamin D` or `point A` is part of a name.
_LETTERED_NAME = re.compile(
    r"\b(?!(?i:and|also|even|else|option|choice|maybe|perhaps|possibly)\b)[A-Za-z]{3,} [A-J]\b(?![):]|\. )"
)
# Before a lone letter, a comma or `or`, an `A` is one of the options.
_ARTICLE = re.compile(r"(?<![\w'-])(?:(?:an|the) +(?=\W?\w)|a +(?!(?:or|and)\b)(?=\w\w))")


def flan(reply: Reply, truths: list[str]) -> float:
    reply = reply.narrowed()
    *earlier, answer = _LABEL.split(reply.text)
    line, newline, _ = answer.strip().partition("\n")
    readings = [] if reply.is_cut_off else [answer]
    if earlier and (newline or not reply.is_cut_off) and not RETRACTION.search(answer):
        readings += [line, _REASON.split(line)[0]]
    return max((_same(reading, truths) for reading in readings), default=0.0)


def string_matcher(reply: Reply, truths: list[str]) -> float:
    found = spans(reply.text, "answer")
    return _same(found[-1], truths) if found else 0.0


def string_f1(reply: Reply, truths: list[str]) -> float:
    return _best_f1(_whole_answer(reply), truths)


def puzzle(reply: Reply, truths: list[str]) -> float:
    return _same(_whole_answer(reply), truths)


def re_search(reply: Reply, truths: list[str]) -> float:
    """A search finishes once, so a response that finishes again may not change its answer."""
    return min((_same(span, truths) for span in spans(reply.text, "finish")), default=0.0)


def re_search_f1(reply: Reply, truths: list[str]) -> float:
    """A wrong answer earns 0.1 for its tags. Unless the response was cut off, one of the two is enough."""
    last, closed, _ = reply.text.rpartition("<finish>")[2].partition("</finish>")
    if not last.strip() or not (closed or ("<finish>" in reply.text and not reply.is_cut_off)):
        return 0.0
    return _best_f1(last, truths) or 0.1


def _whole_answer(reply: Reply) -> str:
    return "" if (narrowed := reply.narrowed()).is_cut_off else narrowed.text


def _normal_words(text: str) -> list[str]:
    """In lower case, without articles or punctuation, but for what a number or a formula needs."""
    text = unicodedata.normalize("NFKC", _WRAPPER.sub(" ", text)).casefold()
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    words = [_spelling(token) for token in _TOKEN.finditer(_ARTICLE.sub("", text))]
    # An answer may be all punctuation, as when brackets are to be closed.
    return words if any(map(str.isalnum, "".join(words))) else list("".join(text.split()))


def _spelling(token: re.Match[str]) -> str:
    if token["word"]:
        return re.sub(r"['.-]", "", token[0])
    number = re.sub(r"[,+$€£]", "", token[0])
    return re.sub(r"(?<!\d)\.", "0.", number).rstrip("0").rstrip(".") if number.count(".") == 1 else number


def _same(answer: str, truths: list[str]) -> float:
    """An option may come with its text, as in `(B) Paris`, if no other is named."""
    if not any("</" in truth for truth in truths):
        answer = without_html_styles(answer)
    if label := _LABEL.match(answer):
        answer = answer[label.end() :]
    option = _OPTION.fullmatch(answer.strip("* \n"))
    if option and not _ANOTHER_OPTION.search(_LETTERED_NAME.sub("", option["text"] or "")):
        letter = (option["named"] or option["letter"]).casefold()
        if [letter] in map(_normal_words, truths):
            return 1.0
    return float(bool(words := _normal_words(answer)) and words in map(_normal_words, truths))


def _best_f1(answer: str, truths: list[str]) -> float:
    given = Counter(_normal_words(answer))
    wanted = [Counter(_normal_words(truth)) for truth in truths]
    return max(2 * (given & one).total() / max(given.total() + one.total(), 1) for one in wanted)


def max_length(num_tokens: int, target: float, scale: int) -> float:
    """This and the next fall below 0 beyond `scale` tokens off."""
    return 1 - abs(num_tokens - target) / scale


def up_to_max_length(num_tokens: int, target: float, scale: int) -> float:
    return 1 - max(num_tokens - target, 0) / scale


def read_target(ground_truth: str) -> float:
    try:
        target = float(ground_truth)
    except ValueError:
        target = math.nan
    if not 0 <= target < math.inf:
        raise ValueError(f"expected a number of tokens, not {ground_truth[:40]!r}")
    return target
