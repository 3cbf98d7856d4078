"""Reads the input of `grpo score`: rows as in training data, each with a `response`."""

import copy
import functools
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.data import DataConfig
from grpo_core.config.lookups import own_reward_verifiers
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.run_config import ModelConfig
from grpo_core.data.columns import RowReader
from grpo_core.data.readers import read_rows
from grpo_core.data.rendering import Renderer, with_row_kwargs
from grpo_core.data.rows import Row, fold_name
from grpo_core.data.templates import apply_template_settings, read_system_prompt
from grpo_core.rewards.sample import TextSample
from grpo_core.rewards.scorer import check_ground_truth
from grpo_core.rewards.tags import keeping_tags, left_open
from grpo_core.rewards.verifiers.catalogue import VERIFIERS

_RESPONSE_COLUMNS = frozenset(map(fold_name, ("response", "num_response_tokens", "finish_reason")))
# 1200, 1200.0 or 1.2E+03, but not 1.000, which some locales mean as a thousand.
_COUNT = re.compile(r"\d+(\.0|(\.\d+)?[eE]\+?\d+)?")


def read_groups(file: str, config: RunConfig) -> list[list[TextSample]]:
    """Adjacent rows that differ only in their response form a group."""
    samples, system_prompt = [], read_system_prompt(config.data)
    for row in read_rows(file):
        try:
            sample = _sample(row, config, system_prompt)
            samples.append(_with_length(sample, row, config.rewards, config.model))
        except ValueError as error:
            raise InputError(f"{row.where}: {error}") from error
    groups = itertools.groupby(samples, lambda sample: (sample.datasets, sample.ground_truths, sample.row))
    return [list(group) for _, group in groups]


def _sample(row: Row, config: RunConfig, system_prompt: str | None) -> TextSample:
    if row.find("response") is None:
        raise ValueError(f"it has no 'response' among the columns {', '.join(map(repr, row.values))[:300]}")
    if isinstance(response := row.get("response"), list | dict):
        raise ValueError(f"'response' must be text, not {response!r:.60}")
    finish_reason = str(row.get("finish_reason") or "").strip().lower() or "stop"

    values = {name: value for name, value in row.values.items() if fold_name(name) not in _RESPONSE_COLUMNS}
    remap, verifiers = config.rewards.remap, own_reward_verifiers(config)
    task = replace(row, values=values)
    reader = RowReader(task, config.data, remap, verifiers)
    example = reader.example(reader.conversation(system_prompt) if reader.has_prompt else [])
    for dataset, truth in zip(example.datasets, example.ground_truths, strict=True):
        check_ground_truth(config.rewards, dataset, truth)
    text = "" if response is None else str(response)
    columns = json.loads(example.columns)
    sample = TextSample(text, example.datasets, example.ground_truths, columns, finish_reason=finish_reason)
    if config.model.model_name_or_path and (special := _special_tokens(config.model)):
        sample = replace(sample, response=special.sub("", text))
    opened = left_open(_prompt_text(sample, row, config.model, config.data), sample.prefill)
    return replace(sample, own_text=opened + sample.response)


def _prompt_text(sample: TextSample, row: Row, model: ModelConfig, data: DataConfig) -> str:
    """As far as the flags tell. Its end may open the thinking that the response has to close."""
    if renderer := _renderer(model, data.model_dump_json()):
        messages = sample.messages or [{"role": "user", "content": "?"}]
        return renderer.prompt(messages, with_row_kwargs(data, row), ()).text
    return sample.prefill or sample.prompt


@functools.cache
def _renderer(model: ModelConfig, data_json: str) -> Renderer | None:
    """The data's settings come as JSON, since they cannot be hashed."""
    data = DataConfig.model_validate_json(data_json)
    if not data.chat_template_name and not (model.model_name_or_path and _tokenizer(model).chat_template):
        return None
    apply_template_settings(tokenizer := copy.deepcopy(_tokenizer(model)), data)
    return Renderer(tokenizer, data)


@functools.cache
def _special_tokens(model: ModelConfig) -> re.Pattern[str] | None:
    """Those that training drops before it scores."""
    added = keeping_tags(_tokenizer(model).backend_tokenizer).get_added_tokens_decoder().values()
    texts = [re.escape(token.content) for token in added if token.special]
    return re.compile("|".join(texts)) if texts else None


def _with_length(sample: TextSample, row: Row, rewards: RewardConfig, model: ModelConfig) -> TextSample:
    verifiers = [VERIFIERS.get(rewards.verifier_for(name)) for name in sample.datasets]
    needed = any(verifier and verifier.counts_tokens for verifier in verifiers)
    stated = row.get("num_response_tokens")
    if model.model_name_or_path and (rewards.reward_functions or (needed and stated in (None, ""))):
        tokens = _tokenizer(model).encode(str(row.get("response") or ""), add_special_tokens=False)
        sample = replace(sample, response_tokens=tokens, num_response_tokens=len(tokens))
    if stated not in (None, ""):
        if not _COUNT.fullmatch(str(stated).strip()) or not float(stated).is_integer():
            raise ValueError(f"num_response_tokens must be a whole number, not {stated!r:.40}")
        return replace(sample, num_response_tokens=int(float(stated)))
    if needed and sample.response_tokens is None:
        raise ValueError("a length verifier needs a num_response_tokens column, or --model_name_or_path")
    return sample


@functools.cache
def _tokenizer(model: ModelConfig) -> Any:
    """With no model, an empty one, which can still render a template."""
    from tokenizers import Tokenizer, models  # These are slow to import, and rarely needed.
    from transformers import PreTrainedTokenizerFast

    from grpo_core.models.source import ModelSource

    if not model.model_name_or_path:
        empty = Tokenizer(models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=empty, bos_token="<s>", eos_token="</s>")
    name = str(Path(model.model_name_or_path).expanduser())
    return ModelSource(name, model.model_revision, model.trust_remote_code).tokenizer()
