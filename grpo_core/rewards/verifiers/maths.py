"""The `math` and `strict_math` verifiers."""

import re

from grpo_core.rewards.verifiers.equality import is_same
from grpo_core.rewards.verifiers.gsm8k import concluding_number, plain_text
from grpo_core.rewards.verifiers.stated import (
    Reply,
    accepted_forms,
    final_answer,
    last_maths,
    stated_answer,
    unwrapped,
)
from grpo_core.rewards.verifiers.units import QUALIFIERS

_FINAL_SENTENCE = re.compile(r"Final Answer: The final answer is")
_CONCLUSION = re.compile(
    r"(?:\b(?:is|it's|are|(?<![o']t )be|(?:equal|get|give)s?|obtain|has|have|of)\b:?|=) ?(?=[-*\d\\(\u2212])"
)
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}\b")
_PLAIN_SENTENCE = re.compile(
    r"(?:[A-Za-z']{2,}[,:]? [A-Za-z']{2,}[,:]?|Answer:|about|approximately)"
    r"(?: \**(?:[A-Za-z']{2,}|a|\\?\$?-?\d(?:[\d,./]*\d)?%?)\**)+[.!]?"
)
_HEDGE = re.compile(r"\b(?:but|if|cannot|under|below|above|except|twice|times|squared?|cubed?)\b|n't|\d \d")
_MISSING = re.compile(r"nan|null|n/a|<na>", re.IGNORECASE)


def math(reply: Reply, truths: list[str]) -> float:
    stated = stated_answer(reply)
    if not (text := stated.text.strip()):
        return 0.0
    # Both readings are of one answer: all of the text, or the value that its words lead up to.
    value = last_maths(text) or _number_in_words(text) or _concluding_value(text)
    readings = [text, value] if value else [text]
    return float(any(is_same(reading, truth) for reading in readings for truth in truths))


def strict_math(reply: Reply, truths: list[str]) -> float:
    """The answer is in Minerva's closing sentence, or is all that the response says."""
    text = reply.narrowed().text
    if sentences := list(_FINAL_SENTENCE.finditer(text)):
        return math(Reply(text[sentences[-1].start() :], reply.narrowed().is_cut_off), truths)
    if re.fullmatch(r"\\boxed\{.*\}", unwrapped(text), re.DOTALL):
        return math(reply, truths)
    return float(not reply.narrowed().is_cut_off and any(is_same(text, truth) for truth in truths))


def read_answers(ground_truth: str) -> list[str]:
    answers = [final_answer(form) for form in accepted_forms(ground_truth, lists_numbers=False)]
    if usable := [answer for answer in answers if not _flaw(answer)]:
        return usable
    raise ValueError(f"its ground truth {_flaw(answers[0])}: {ground_truth!r:.60}")


def _flaw(answer: str) -> str | None:
    if not answer or _MISSING.fullmatch(answer):
        return "holds no answer"
    if re.match(r"""\[?\s*\{\s*["']\w+["']\s*:""", answer):
        return "is an object, not an answer"
    prose = re.sub(r"\\(?:text\w*|mbox|begin|end) ?\{[^{}]*\}", "", answer)
    words = [word for word in _WORD.findall(prose) if word not in ("and", "or")]
    is_sentence = len(words) >= 3 and re.match(r"[A-Z][a-z]* [a-z$\d]", prose) and re.search(r"\d", prose)
    if is_sentence or len(words) >= 12:
        return r"is prose with no \boxed{} answer"
    return None


def _concluding_value(text: str) -> str | None:
    """The 84 of `So the total is 84.`, where that ends the text."""
    sentence = _last_sentence(text)
    conclusions = list(_CONCLUSION.finditer(sentence))
    if not conclusions or not _WORD.search(lead := text[: len(text) - len(sentence) + conclusions[-1].end()]):
        return None
    is_guess = re.search(r"\d.*\b(?:or|and)\b(?: \S+){0,3} ?=? ?$|\\text", lead[-60:])
    return None if is_guess else sentence[conclusions[-1].end() :].replace("**", "")


def _number_in_words(text: str) -> str | None:
    """The `3 hours` of `Jane started 3 hours ago`, where the last sentence is only words and numbers."""
    sentence = plain_text(_last_sentence(text)).strip()
    if not _PLAIN_SENTENCE.fullmatch(sentence) or QUALIFIERS.search(sentence) or _HEDGE.search(sentence):
        return None
    if not (number := concluding_number(sentence)):
        return None
    return number[0] + re.split(r" (?:[a-z]{1,2}|for|per)\b(?= )|[^ A-Za-z/]", sentence[number.end() :])[0]


def _last_sentence(text: str) -> str:
    return re.split(r"\n|(?<=[.!?]) (?=[A-Z])", text)[-1]
