"""Flags that belong to one command and are not settings, such as `--format`."""

import argparse
from itertools import pairwise
from typing import NoReturn

from grpo_core.common.errors import InputError

DRY_RUN = ("--dry_run", "--dry-run")


class Options(argparse.ArgumentParser):
    """No prefix stands for a flag, since `--step` might then take what was meant for a setting."""

    def __init__(self, command: str) -> None:
        super().__init__(f"grpo {command}", add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def with_dry_run_last(words: list[str]) -> list[str]:
    """It takes no value, so the subject may follow it."""
    for flag, value in pairwise(words):
        if flag in DRY_RUN and value.lower() in ("true", "false"):
            raise InputError(f"{flag} takes no value. Give it alone, or leave it out to start.")
    return [*words[1:], words[0]] if words and words[0] in DRY_RUN else words


def take_subject(words: list[str]) -> str | None:
    """Removes the first word, unless it is a flag."""
    return words.pop(0) if words and not words[0].startswith("-") else None
