"""Split command-line words into flags, as open-instruct's argument parser does."""

import re
import reprlib
from collections.abc import Sequence

from grpo_core.config.open_instruct import FOREIGN_NAMES
from grpo_core.config.settings import Given, Words, all_settings, plain_name

# A letter must follow the dashes, so that `-1` and a stop string of `---` are values.
_FLAG = re.compile(r"--([A-Za-z][^=\s]*)(?:=(.*))?", re.DOTALL)
# One hyphen, or the long dash that a word processor makes of two.
_MISTYPED_FLAG = re.compile(r"[-\N{EN DASH}\N{EM DASH}]{1,2}([\w-]+)([=\s].*)?", re.DOTALL)


def read_flags(words: Sequence[str], mistakes: list[str]) -> list[Given]:
    """Each flag with the words that follow it, in order."""
    flags: list[Given] = []
    values: list[str] | None = None
    for word in words:
        if flag := _FLAG.fullmatch(word):
            values = Words([] if flag[2] is None else [flag[2]])
            flags.append(Given(flag[1], values))
        elif (near := _MISTYPED_FLAG.fullmatch(word)) and plain_name(near[1]) in all_settings():
            mistakes.append(
                f"{reprlib.repr(word)}: write --{near[1]}, with two hyphens, as a word of its own"
            )
            values = []
        elif values is None:
            mistakes.append(f"{reprlib.repr(word)}: expected a --flag before this value")
            values = []
        else:
            values.append(word)
    return [_without_negation(flag) for flag in flags]


def _without_negation(flag: Given) -> Given:
    """A bare `--no_NAME` turns a switch off."""
    name = plain_name(flag.name)
    switch = all_settings().get(name.removeprefix("no_"))
    is_switch = switch.takes(bool) if switch else name.removeprefix("no_") in FOREIGN_NAMES
    if name.startswith("no_") and is_switch and not flag.value:
        return Given(name.removeprefix("no_"), ["false"])
    return flag
