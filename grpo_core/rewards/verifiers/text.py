"""Verifiers that compare text: exact, normalised, or by word overlap."""

import json
import re
import string
from collections import Counter

_NUMBER = re.compile(r"[-+]?(?:\d*\.\d+|\d+)")
_FINISH_SPAN = re.compile(r"<finish>(.*?)</finish>", re.IGNORECASE | re.DOTALL)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def gsm8k(response: str, truth: str) -> float:
    """Compares text, as open-instruct does: `18.0` is not `18`."""
    text = re.sub(r"(?<=\d),(?=\d)", "", response)
    numbers = _NUMBER.findall(text)
    return float((numbers[-1] if numbers else text).lower() == truth.lower())


def flan(response: str, truth: str) -> float:
    return _same(response.rpartition("The answer is: ")[2], truth)


def string_matcher(response: str, truth: str) -> float:
    if "<answer>" not in response or "</answer>" not in response:
        return 0.0
    return _same(response.rpartition("<answer>")[2].partition("</answer>")[0], truth)


def string_f1(response: str, truths: list[str]) -> float:
    return max(_f1(answer_part(response), truth) for truth in truths)


def puzzle(response: str, truth: str) -> float:
    return _same(answer_part(response), truth)


def re_search(response: str, truths: list[str]) -> float:
    first = _FINISH_SPAN.search(response)
    if not first or not first[1].strip():
        return 0.0
    return max(_same(first[1], truth) for truth in truths)


def re_search_f1(response: str, truths: list[str]) -> float:
    """A wrong answer earns 0.1 for its tags. One of the two tags is enough."""
    if "<finish>" not in response and "</finish>" not in response:
        return 0.0
    last = response.rpartition("<finish>")[2].partition("</finish>")[0]
    if not last.strip():
        return 0.0
    return max(_f1(last, truth) for truth in truths) or 0.1


def answer_part(response: str) -> str:
    """What is left without the reasoning and the answer tags."""
    text = response.replace("<|assistant|>", "").rpartition("</think>")[2]
    return text.replace("<answer>", "").replace("</answer>", "").strip()


def read_alternatives(ground_truth: str) -> list[str]:
    """A JSON list holds several right answers. Any other text is the only one."""
    try:
        answers = json.loads(ground_truth, parse_int=str, parse_float=str)
    except ValueError:
        return [ground_truth]
    if answers == []:
        raise ValueError("the list of right answers is empty")
    return [str(answer) for answer in answers] if isinstance(answers, list) else [ground_truth]


def _normal_words(text: str) -> list[str]:
    """SQuAD's normalisation."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _same(answer: str, truth: str) -> float:
    return float(_normal_words(answer) == _normal_words(truth))


def _f1(answer: str, truth: str) -> float:
    given, wanted = Counter(_normal_words(answer)), Counter(_normal_words(truth))
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0
