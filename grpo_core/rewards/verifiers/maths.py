"""The `math` and `strict_math` verifiers."""

import re

from grpo_core.rewards.verifiers.equality import is_same
from grpo_core.rewards.verifiers.stated import Reply, last_maths, stated_answer, unwrapped
from grpo_core.rewards.verifiers.truths import accepted_forms, final_answer

_FINAL_SENTENCE = re.compile(r"Final Answer: The final answer is")
_CONCLUSION = re.compile(
    r"(?:\b(?:is|are|be|equals?|gets?|gives?|obtain|has|have|of)\b:?|=) ?(?=[-*\d\\(\u2212])"
)
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}\b")
_MISSING = re.compile(r"nan|null|n/a|<na>", re.IGNORECASE)


def math(reply: Reply, truths: list[str]) -> float:
    stated = stated_answer(reply)
    if not (text := stated.text.strip()):
        return 0.0
    # Both readings are of one answer: all of the text, or the value that its words lead up to.
    value = last_maths(text) or _concluding_value(text) or (stated.is_marked and _lone_number(text))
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
    sentence = re.split(r"\n|(?<=[.!?]) (?=[A-Z])", text)[-1]
    conclusions = list(_CONCLUSION.finditer(sentence))
    if not conclusions or not _WORD.search(lead := text[: len(text) - len(sentence) + conclusions[-1].end()]):
        return None
    is_guess = re.search(r"\d.*\b(?:or|and)\b(?: \S+){0,3} ?=? ?$|\\text", lead[-60:])
    return None if is_guess else sentence[conclusions[-1].end() :].replace("**", "")


def _lone_number(text: str) -> str | None:
    """The `3 hours` of `Jane started 3 hours ago`."""
    sentence = re.fullmatch(r"((?:[A-Za-z']+ ){2,})(\$?-?\d[\d,./]*%?(?: [a-z]+)*)\.?", text)
    is_hedged = sentence and re.search(r"\b(?:not|than|least|most|over|under|or)\b|n't", sentence[1])
    return sentence[2] if sentence and not is_hedged else None
