"""Reads a judge's reply. One with no grade raises ValueError: it is not a grade of 0."""

import json
import re
from contextlib import suppress
from typing import Any

_OBJECT_START = re.compile(r'\{\s*"')
_MAX_TRIES = 200


def last_object(reply: str, *keys: str) -> dict[str, Any] | None:
    """The last outermost JSON object with one of `keys`, among any prose or fences. Keys are lower-cased."""
    found, position = None, 0
    for _ in range(_MAX_TRIES):
        if not (start := _OBJECT_START.search(reply, position)):
            break
        try:
            value, position = json.JSONDecoder(strict=False).raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            position = start.end()
            continue
        value = {key.lower(): item for key, item in value.items()}
        found = value if value.keys() & keys else found
    return found


def read_score(reply: str, top: int) -> float:
    """The reply's `score`, from 0 to `top`, as a share of `top`."""
    # LaTeX or quotes in the reasoning can break the JSON. The score is asked for last.
    own = json.dumps({"score": whole["score"]}) if (whole := _graded_object(reply)) else reply
    grades = re.findall(r'(?<!\\)["\']score["\']\s*:\s*["\']?(-?\d+(?:\.\d+)?)', own, re.IGNORECASE)
    if not grades or not 0 <= float(grades[-1]) <= top:
        raise ValueError(f"no score from 0 to {top}")
    return float(grades[-1]) / top


def _graded_object(reply: str) -> dict[str, Any] | None:
    """Of a reply that opens with sound JSON. A score that its reasoning quotes is then no grade."""
    text = reply.strip().removeprefix("```json").strip("`\n ")
    with suppress(ValueError, RecursionError):
        if isinstance(json.JSONDecoder(strict=False).raw_decode(text)[0], dict):
            return last_object(text, "score")
    return None


def read_decision(reply: str) -> float:
    if not (decisions := re.findall(r"final decision\W{0,8}(yes|no)\b", reply, re.IGNORECASE)):
        raise ValueError("no final decision")
    return float(decisions[-1].lower() == "yes")
