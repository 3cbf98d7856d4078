"""Which rows of a source a run takes: first the split's slice, then the amount."""

import math
import os
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import InputError

MAX_PROMPTS_PER_SOURCE = 100_000_000
# open-instruct's, whatever the run's seed, so that an amount picks the same rows there and here.
_SAMPLING_SEED = 42
_AMOUNT = re.compile(r"\d{1,18}(rows?)?|(\d{1,18}\.\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d{1,18}%?)?:(-?\d{1,18}%?)?\])?")
HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(:(?P<name>.+))?")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One entry of a mixer list with its split, as the user typed them."""

    name: str
    amount: str
    split: str

    @property
    def is_file(self) -> bool:
        """Whether the name alone shows this to be a file."""
        return "://" in self.name or bool(_FILE_SUFFIX.search(self.name))

    @property
    def split_name(self) -> str:
        return parse_split(self.split)[0]

    @property
    def is_missing(self) -> bool:
        """Whether this can only be a local path, and nothing is there."""
        if "://" in self.name or self.name.startswith("builtin:"):
            return False
        is_path = self.is_file or not HUB_ID.fullmatch(self.name)
        return is_path and not os.path.exists(os.path.expanduser(self.name))

    def overlaps(self, other: "Source") -> bool:
        """Whether the two slices share rows, however many rows there are."""
        (split, *bounds), (other_split, *other_bounds) = parse_split(self.split), parse_split(other.split)
        if plain_path(self.name) != plain_path(other.name) or (split != other_split and not self.is_file):
            return False
        either_is_whole = not any(bounds) or not any(other_bounds)
        return either_is_whole or bounds[0] == other_bounds[0] or bounds[1] == other_bounds[1]

    def choose_rows(self, num_rows: int) -> NDArray[np.int64]:
        """Indices into the whole split, in mixture order: whole copies, then a sample of the remainder."""
        _, start, stop = parse_split(self.split)
        rows = np.arange(num_rows)[_row_index(start, num_rows) : _row_index(stop, num_rows)]
        if not len(rows):
            raise InputError(f"{self.name}: the split {self.split} holds none of its {num_rows:,} rows.")
        amount = parse_amount(self.amount)
        count = amount if isinstance(amount, int) else math.floor(amount * len(rows))
        if count > MAX_PROMPTS_PER_SOURCE:
            raise InputError(
                f"{self.name}: the amount {self.amount} makes {count:,} prompts, "
                f"and the limit is {MAX_PROMPTS_PER_SOURCE:,}. An amount with a point multiplies the rows."
            )
        copies, remainder = divmod(count, len(rows))
        sample = np.random.RandomState(_SAMPLING_SEED).choice(len(rows), remainder, replace=False)
        return np.concatenate([np.tile(rows, copies), rows[sample]])


def plain_path(name: str) -> str:
    """One spelling for `./a.csv` and `a.csv`. It reads no disk, so it is the same from any directory."""
    return name if "://" in name else os.path.normpath(os.path.expanduser(name))


def parse_amount(text: str) -> int | Fraction:
    """A count of rows, or with a point a factor. The factor is exact, so 0.29 of 100 rows is 29.

    `1` is the factor too, since nobody means one row by it. That count is written `1row`.
    """
    digits = text.strip().replace("_", "")
    if not _AMOUNT.fullmatch(digits):
        raise ValueError(
            f"{text!r} is not an amount: each source is followed by a count of rows (500) or a factor (1.0)"
        )
    return Fraction(digits) if "." in digits or digits == "1" else int(digits.rstrip("rows"))


def parse_split(text: str) -> tuple[str, str | None, str | None]:
    """The name and bounds in `train`, `train[:441]` or `train[90%:]`."""
    match = _SPLIT.fullmatch(text.replace(" ", ""))
    if not match:
        raise ValueError(f"{text!r} is not a split: write a name, or a part as in train[:441] or train[90%:]")
    name, start, stop = match.groups()
    if any(bound and bound.endswith("%") and abs(int(bound[:-1])) > 100 for bound in (start, stop)):
        raise ValueError(f"{text!r} goes past 100%")
    return name, start, stop


def _row_index(bound: str | None, num_rows: int) -> int | None:
    if bound is None:
        return None
    if bound.endswith("%"):
        percent = int(bound[:-1])
        index = round(percent * num_rows / 100)
        # Made positive here, because a negative share that rounds to 0 rows still means the end.
        return num_rows + index if percent < 0 else index
    return int(bound)
