"""Settings for prompts."""

import json
import os
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from grpo_core.config.mixer import Source, parse_amount, parse_split
from grpo_core.config.named_templates import NAMED_TEMPLATES, REWORDED_TEMPLATES
from grpo_core.config.section import Section

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
# Parameters of `apply_chat_template`, which would act on the call and never reach the template.
RESERVED_KWARGS = frozenset(
    {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages"}
    | {"max_length", "padding", "return_assistant_tokens_mask", "return_dict", "tokenize", "truncation"}
)


class DataConfig(Section):
    """Where prompts come from and how they are rendered."""

    dataset_mixer_list: list[str] = Field(default_factory=list)
    """Training sources (files, URLs or Hub ids), each then its amount: `1` all, `64` rows, or `1row`."""
    dataset_mixer_list_splits: list[str] = Field(default_factory=lambda: ["train"])
    """One split for all training sources, or one each. `train[:441]` takes a part, of a file too."""
    dataset_mixer_eval_list: list[str] = Field(default_factory=list)
    """Held-out sources, each followed by its amount."""
    dataset_mixer_eval_list_splits: list[str] = Field(default_factory=lambda: ["test"])
    """One split for all held-out sources, or one each."""
    sft_messages_key: str = Field("messages", min_length=1)
    """The column that holds a conversation: a list of `role` and `content`."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column that holds the user's text. Unset: `messages`, `prompt`, `question` or `problem`."""
    completion_key: str | None = Field(None, min_length=1)
    """In SFT, the answer's column. Unset: `completion`, `response`, `solution`, `answer` or `output`."""
    ground_truths_key: str = Field("ground_truth", min_length=1)
    """The column that holds the ground truth. Failing that: `reward_model`, `answer` or `solution`."""
    verifier: str | None = Field(None, min_length=1)
    """The verifier, such as `gsm8k`, of rows that name none in a `dataset` column."""
    dataset_column_is: Literal["verifier", "label"] | None = None
    """Whether `dataset` names a row's verifiers. Beside your own reward, a run may ask you to say."""
    max_prompt_token_length: int | None = Field(None, ge=1)
    """Longer prompts are dropped, never cut. Unset: the longest that leaves the model room to respond."""
    chat_template_name: str | None = Field(None, min_length=1)
    """A named template, such as `tulu` or `chatml`, or a Jinja file. Unset, the tokenizer's own is used."""
    # Not `chat_template_kwargs`: open-instruct's recipes shorten `--chat_template_name` to `--chat_template`.
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments of the chat template, as JSON: `{"enable_thinking": false}`."""
    system_prompt_override_file: str | None = Field(None, min_length=1)
    """A file whose text replaces, or becomes, the system message of every prompt."""
    add_bos: bool = False
    """Start every prompt with the BOS token, if the template does not already."""

    @field_validator("dataset_mixer_list", "dataset_mixer_eval_list", mode="before")
    @classmethod
    def _numbers_as_typed(cls, words: Any) -> Any:
        """YAML gives amounts as numbers, and the point in `1.0` must survive."""
        return [_as_typed(word) for word in words] if isinstance(words, list | tuple) else words

    @field_validator("dataset_mixer_list", "dataset_mixer_eval_list")
    @classmethod
    def _sources_alternate_with_amounts(cls, words: list[str]) -> list[str]:
        if len(words) % 2 or not all(name.strip() for name in words[::2]):
            raise ValueError("must alternate sources and amounts, as in `train.jsonl 1.0 extra.csv 500`")
        amounts = [parse_amount(amount) for amount in words[1::2]]
        if amounts and not any(amounts):
            raise ValueError("every amount is 0, which takes no rows; 1.0 takes them all")
        return words

    @field_validator("dataset_mixer_list_splits", "dataset_mixer_eval_list_splits", mode="before")
    @classmethod
    def _one_split_needs_no_list(cls, splits: Any) -> Any:
        return [splits] if isinstance(splits, str) else splits

    @field_validator("dataset_mixer_list_splits", "dataset_mixer_eval_list_splits")
    @classmethod
    def _one_split_or_one_each(cls, splits: list[str], info: ValidationInfo) -> list[str]:
        for split in splits:
            parse_split(split)
        mixer = str(info.field_name).removesuffix("_splits")
        num_sources = len(info.data.get(mixer, ())) // 2
        if not splits or (num_sources and len(splits) not in (1, num_sources)):
            raise ValueError(
                f"names {len(splits)} splits for {num_sources} source(s) in {mixer}: "
                "give one split for all, or one for each"
            )
        return splits

    @field_validator("template_kwargs", mode="before")
    @classmethod
    def _kwargs_may_be_json_text(cls, kwargs: Any) -> Any:
        try:
            return json.loads(kwargs) if isinstance(kwargs, str) else kwargs
        except (ValueError, RecursionError):
            raise ValueError("""must be a JSON object, such as '{"enable_thinking": false}'""") from None

    @field_validator("template_kwargs")
    @classmethod
    def _kwargs_reach_the_template(cls, kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(RESERVED_KWARGS & kwargs.keys()):
            raise ValueError(f"cannot set {', '.join(reserved)}: it takes only a template's own arguments")
        return kwargs

    def sources(self, split: Literal["train", "eval"]) -> list[Source]:
        words, splits = self.dataset_mixer_list, self.dataset_mixer_list_splits
        if split == "eval":
            words, splits = self.dataset_mixer_eval_list, self.dataset_mixer_eval_list_splits
        pairs = zip(words[::2], words[1::2], strict=True)
        return [Source(name, amount, splits[i % len(splits)]) for i, (name, amount) in enumerate(pairs)]

    @property
    def template_file(self) -> str | None:
        """`chat_template_name`, if it is a path and not a name."""
        name = self.chat_template_name
        return name if name and ("/" in name or name.lower().endswith(_TEMPLATE_SUFFIXES)) else None

    @property
    def names_no_template(self) -> bool:
        """Whether `chat_template_name` is given, but is neither a file nor a known name."""
        name = self.chat_template_name
        return bool(name) and name not in NAMED_TEMPLATES and not self.template_file

    def warnings(self) -> list[str]:
        """Settings that are valid but may not be what was meant. Nothing is read to find them."""
        train, held_out = self.sources("train"), self.sources("eval")
        found = [
            f"{source.name}: the splits {source.split} and {other.split} share rows"
            f"{', as a file has no named splits' if source.is_file else ''}, and those that are held out "
            "will not be trained on. To choose the part that is held out, give "
            "--dataset_mixer_list_splits 'train[:-100]' and --dataset_mixer_eval_list_splits 'train[-100:]'."
            for source in train
            for other in held_out
            if source.overlaps(other)
        ]
        name = self.chat_template_name
        if name in REWORDED_TEMPLATES:
            found.append(
                f"The template {name} has the layout of open-instruct's but other English wording, so "
                "prompts are not token-identical. For exact wording, give chat_template_name a Jinja file."
            )
        return list(dict.fromkeys(found))

    def with_absolute_paths(self) -> Self:
        """A copy that means the same from any directory. Hub ids and URLs stay as they are."""
        changes: dict[str, Any] = {
            mixer: [word if i % 2 else _absolute(word) for i, word in enumerate(getattr(self, mixer))]
            for mixer in ("dataset_mixer_list", "dataset_mixer_eval_list")
        }
        if self.template_file:
            changes["chat_template_name"] = _absolute(self.template_file)
        if self.system_prompt_override_file:
            changes["system_prompt_override_file"] = _absolute(self.system_prompt_override_file)
        return self.model_copy(update=changes)


def amounts_as_text(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a flow's `overrides`, flat or nested. A browser would read the number `2.0` as `2`, two rows."""

    def converted(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return amounts_as_text(value) if name == "data" else value
        is_mixer = "dataset_mixer" in name.replace("-", "_") and isinstance(value, list | tuple)
        return [_as_typed(word) for word in value] if is_mixer else value

    return {name: converted(str(name), value) for name, value in settings.items()}


def _as_typed(word: Any) -> Any:
    if isinstance(word, float):
        digits = f"{Decimal(str(word)):f}"
        return f"{digits}.0" if digits.isdigit() else digits
    return str(word) if isinstance(word, int | os.PathLike) else word


def _absolute(path: str) -> str:
    local = os.path.expanduser(path)
    return os.path.abspath(local) if os.path.exists(local) else path
