"""Telling the user what became of a source's rows."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from grpo_core.common.errors import InputError

logger = logging.getLogger("grpo")

MAX_UNUSABLE_SHARE = 0.05
"""More than this points to a wrong column or setting, and not to a few bad rows."""
MAX_NAMED_ROWS = 10

NOTES = {
    "prefill": "end with a prefill",
    "templated": "are already templated",
    "special_text": "hold the text of a special token, which stays text",
    "as_system": "have a turn that the template would omit, which goes in as the system's",
    "template_kwargs": "have chat_template_kwargs",
    "system_column": "have a system prompt in a column",
    "reward_model": "take their ground truth from reward_model",
    "solution": "take their ground truth from solution",
    "accepted_forms": "have a list of accepted answers",
    "data_source": "take their verifier from data_source",
    "label": "have a dataset that is only a label",
}
"""Ways of reading a row that the user should know of, though nothing is wrong with it."""

_waived: ContextVar[set[str] | None] = ContextVar("waived", default=None)


@contextmanager
def waiving_new_rules() -> Iterator[None]:
    """For a run that began in format 1, which must resume though its files would now be refused."""
    token = _waived.set(set())
    try:
        yield
    finally:
        _waived.reset(token)


def waives_new_rules() -> bool:
    return _waived.get() is not None


def enforces(rule: str) -> bool:
    """Whether to refuse a row that breaks a rule which format 1 did not have."""
    if (waived := _waived.get()) is not None and rule not in waived:
        waived.add(rule)
        logger.warning(f"A new run would refuse these files, since {rule}. This one reads them as before.")
    return waived is None


def note_clauses(counts: Mapping[str, int]) -> list[str]:
    return [f"{counts[note]:,} {words}" for note, words in NOTES.items() if counts.get(note)]


def named_rows(places: Sequence[str], count: int, separator: str = ", ") -> str:
    """`places` are the first of `count` rows."""
    shown = list(places[:MAX_NAMED_ROWS])
    return separator.join(shown + [f"and {count - len(shown):,} more"] * (count > len(shown)))


def check_share(label: str, count: int, total: int, fault: str, advice: str) -> None:
    if count > MAX_UNUSABLE_SHARE * total:
        raise InputError(
            f"{label} is refused: {count:,} of its {total:,} rows, more than {MAX_UNUSABLE_SHARE:.0%}, "
            f"{fault}\n{advice}"
        )


def check_matchable(label: str, faults: Sequence[str], count: int, total: int) -> None:
    """`faults` are those of the first of `count` rows whose ground truth is blank or cannot be read."""
    rows = named_rows(faults, count, "\n  ")
    advice = "Mend or remove them, or check --verifier and --ground_truths_key."
    check_share(label, count, total, f"have a ground truth that no response could match:\n  {rows}", advice)
