"""The ways that a setting's name and value may be spelt, in a recipe and on the command line."""

import difflib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from grpo_core.config.open_instruct import FOREIGN_NAMES, SHARED_NAMES, foreign_row
from grpo_core.config.run_config import RunConfig

_WHOLE_WITH_EXPONENT = re.compile(r"\d{1,9}(\.\d{1,9})?[eE]\+?\d{1,2}")


class Words(list[str]):
    """What follows a flag. Unlike a recipe's list, it may stand for one value, a bare switch or `none`."""


@dataclass(frozen=True)
class Given:
    """A setting as someone wrote it."""

    name: str
    value: Any
    where: str = ""
    """Such as a recipe's file and line; empty on the command line."""
    recipe: str = ""
    """The location of the recipe that it is from, if any."""


@dataclass(frozen=True)
class Setting:
    name: str
    section: str
    field: FieldInfo

    @property
    def types(self) -> tuple[Any, ...]:
        """The alternatives of the field's type."""
        annotation = self.field.annotation
        options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        return tuple(get_args(option)[0] if get_origin(option) is Annotated else option for option in options)

    def takes(self, kind: type) -> bool:
        return any((get_origin(option) or option) is kind for option in self.types)

    def read(self, value: Any) -> Any:
        """Put a value in the shape that the field validates. Raises ValueError with the reason."""
        if isinstance(value, Mapping):
            return value
        words = list(value) if isinstance(value, list | tuple) else [value]
        if value == [] and isinstance(value, Words) and self.takes(bool):
            return True
        lone = value[0] if isinstance(value, Words) and len(value) == 1 else value
        if str(lone).lower() in ("none", "null"):
            if self.takes(NoneType):
                return None
            if value is None or self.takes(list) or self.takes(dict):
                return self._read_words([])
        # `8 8` in a recipe is a list as on the command line, but the spaces in a stop string are its own.
        if isinstance(value, str) and self.takes(list) and self.name not in ("stop_strings", "tool_configs"):
            words = [*value.split()]
        # Numbers become text and pydantic reads them back, so `run_name: 7` and an amount of 1.0 both work.
        return self._read_words([str(word) if isinstance(word, int | float) else word for word in words])

    def _read_words(self, words: list[Any]) -> Any:
        if self.takes(list):
            return words
        if self.takes(dict):
            return _read_mapping(words)
        if not words:
            raise ValueError("needs a value")
        if len(words) > 1:
            raise ValueError(f"takes one value, but got {reprlib.repr(words)}")
        if self.takes(int) and _WHOLE_WITH_EXPONENT.fullmatch(str(words[0])):
            return f"{Decimal(words[0]):f}"
        return words[0]


def _read_mapping(words: list[Any]) -> Any:
    """One JSON object, or `key=value` words whose values are JSON where they parse as it."""
    if len(words) == 1 and str(words[0]).lstrip().startswith("{"):
        try:
            return json.loads(words[0])
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    mapping = {}
    for word in words:
        key, equals, text = str(word).partition("=")
        if not equals:
            raise ValueError(f"takes a JSON object or key=value words, but got {reprlib.repr(word)}")
        try:
            mapping[key] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except (ValueError, RecursionError):
            mapping[key] = text
    return mapping


@cache
def all_settings() -> dict[str, Setting]:
    return {
        name: Setting(name, section_name, field)
        for section_name, section in RunConfig.sections().items()
        for name, field in section.model_fields.items()
    }


def plain_name(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


# What a prefix may leave off a name: the rest of its last word, or an ending that adds no meaning.
_HARMLESS_ENDING = re.compile(r"[^_]+|_(name|dir|type|or_path|name_or_path)")
_FROM_OTHER_TRAINERS = {
    "lr": "did you mean --learning_rate?",
    "use_lora": "did you mean --use_peft?",
    "batch_size": "a step is --examples_per_step, or in GRPO --num_unique_prompts_rollout",
    "epochs": "did you mean --num_train_epochs?",
    "num_generations": "did you mean --num_samples_per_prompt_rollout?",
    "max_completion_length": "did you mean --response_length?",
    "max_length": "did you mean --response_length, or in SFT and DPO --max_seq_length?",
    "rollouts": "did you mean --num_samples_per_prompt_rollout?",
    "max_prompt_length": "did you mean --max_prompt_token_length?",
}


def full_name(spelling: str) -> str:
    """The setting or open-instruct flag that a spelling names. Raises ValueError with a suggestion."""
    name = plain_name(spelling)
    known = all_settings().keys() | FOREIGN_NAMES
    if name in known:
        return name
    if name in _FROM_OTHER_TRAINERS:
        raise ValueError(f"unknown flag; {_FROM_OTHER_TRAINERS[name]}")
    longer = sorted(candidate for candidate in known if name and candidate.startswith(name))
    theirs = [candidate for candidate in longer if candidate in SHARED_NAMES | FOREIGN_NAMES]
    if len(matches := theirs or longer) == 1:
        if matches[0] == "learning_rate" or _HARMLESS_ENDING.fullmatch(matches[0].removeprefix(name)):
            return matches[0]
        raise ValueError(f"unknown flag; did you mean --{matches[0]}?")
    if longer:
        raise ValueError(f"is ambiguous: it starts {', '.join(longer)}")
    if foreign_row(name):
        return name
    if re.search(r"(^|_)(token|api_key|password)$", name):
        raise ValueError("unknown flag; keys and tokens are read from the environment only")
    close = difflib.get_close_matches(name[:100], known, n=1) or sorted(
        (candidate for candidate in known if name in candidate.split("_")), key=len
    )
    raise ValueError(f"unknown flag; did you mean --{close[0]}?" if close else "unknown flag; see --help")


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
            advice = f"write --{near[1]}, with two hyphens, as a word of its own"
            mistakes.append(f"{reprlib.repr(word)}: {advice}")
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
