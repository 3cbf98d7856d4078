"""Rubrics: reading a row's own, grading by one, and writing new ones from a group of responses."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from grpo_core.rewards.judges.question import Question, last_object
from grpo_core.rewards.tags import spans

_GRADE = """\
You compare a response with one criterion. Say how far the response does what the criterion describes, \
whether that is a merit or a fault, and consider nothing else: 0 for not at all, 1 for in part, 2 for fully.

Reply with this JSON and nothing else: {"score": 0, 1 or 2}"""

_WRITE = """\
You improve the criteria by which responses to a question are graded. Read the responses, and find what \
separates the better from the worse that the current criteria miss. Write at most {count} new criteria, the \
most telling first. A positive one describes a merit, and a negative one describes a fault. Each must be \
about one thing, be specific to this question, and be checkable on any single response. Leave out what all \
the responses share, and the opposite of any other criterion. Either list may be empty.

Reply with this JSON and nothing else:
{{"positive_rubrics": [{{"title": "...", "description": "..."}}], \
"negative_rubrics": [{{"title": "...", "description": "..."}}]}}"""


@dataclass(frozen=True)
class Rubric:
    description: str
    weight: float = 1.0
    title: str = ""


def read_rubrics(ground_truth: str) -> tuple[str, tuple[Rubric, ...]]:
    """A row's query, which may be empty, and its own rubrics."""
    try:
        truth = json.loads(ground_truth)
        if isinstance(truth, list):  # The column of a row with one verifier may be a list of one.
            (truth,) = (json.loads(item) if isinstance(item, str) else item for item in truth)
        rubrics = tuple(_rubric(item, item.get("weight")) for item in truth["rubrics"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        form = '{"query": "...", "rubrics": [{"description": "...", "weight": 1}]}'
        raise ValueError(f"rubric needs JSON like {form}, not {ground_truth!r:.80}") from None
    if not any(rubric.weight for rubric in rubrics):
        raise ValueError("rubric needs at least one rubric with a weight other than 0")
    return str(truth.get("query") or ""), rubrics


def grading_question(query: str, response: str, rubric: Rubric) -> Question:
    texts = {"question": query, "response": _report(response), "criterion": rubric.description}
    return Question(_GRADE, texts)


def weighted_score(rubrics: Sequence[Rubric], shares: Sequence[float]) -> float:
    """From -1 to 1. Each share is a grade out of its maximum."""
    total = sum(rubric.weight * share for rubric, share in zip(rubrics, shares, strict=True))
    return total / sum(abs(rubric.weight) for rubric in rubrics)


def writing_question(query: str, responses: Sequence[str], current: Sequence[Rubric], count: int) -> Question:
    listed = "\n".join(f"{'fault' if one.weight < 0 else 'merit'}: {one.description}" for one in current)
    shown = {f"response{number}": _report(text) for number, text in enumerate(responses, 1)}
    return Question(_WRITE.format(count=count), {"question": query, "criteria": listed, **shown})


def read_new_rubrics(reply: str) -> list[Rubric]:
    """Merits and faults take turns, so that keeping only the first few favours neither."""
    weights = {"positive_rubrics": 1.0, "negative_rubrics": -1.0}
    try:
        lists: Any = last_object(reply, *weights)
        both = [[_rubric(item, weight) for item in lists.get(key) or []] for key, weight in weights.items()]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("no positive_rubrics or negative_rubrics, each with a description") from None
    return [rubric for pair in itertools.zip_longest(*both) for rubric in pair if rubric]


def evolved(own: Sequence[Rubric], newest_first: Sequence[Rubric], most: int) -> list[Rubric]:
    """The newest `most`. No description counts twice, nor one that the row has as its `own`."""
    kept = {rubric.description.casefold(): rubric for rubric in own}
    fixed = len(kept)
    for rubric in newest_first:
        kept.setdefault(rubric.description.casefold(), rubric)
    return list(kept.values())[fixed:][:most]


def remember(active: Sequence[Rubric]) -> str:
    return json.dumps({"rubrics": [asdict(rubric) for rubric in active]})


def recall(memory: str | None) -> list[Rubric]:
    return [Rubric(**item) for item in json.loads(memory or "{}").get("rubrics", [])]


def _rubric(item: Any, weight: Any) -> Rubric:
    description, weight = item["description"].strip(), float(1 if weight is None else weight)
    if not description or not math.isfinite(weight):
        raise ValueError
    return Rubric(description, weight, str(item.get("title") or ""))


def _report(answer: str) -> str:
    """The answer spans, which leave out an agent's calls to tools. With none, the whole text."""
    return "\n\n".join(spans(answer, "answer")) or answer.strip()
