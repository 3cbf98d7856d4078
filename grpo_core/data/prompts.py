"""From settings to prompts: read, mix, render, tokenise, cache and check."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal

import numpy as np

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import without_credentials
from grpo_core.config.data import DataConfig
from grpo_core.data.cache import cached, tokenizer_digest
from grpo_core.data.columns import map_row
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.notes import MAX_NAMED_ROWS, check_matchable, check_share, named_rows, note_clauses
from grpo_core.data.prompt_set import CachedSource, PromptSet, Summary
from grpo_core.data.rendering import Renderer
from grpo_core.data.sources import open_source
from grpo_core.data.templates import apply_template_settings, read_system_prompt, template_warnings
from grpo_core.data.tokenising import SourceWriter
from grpo_core.envs.toolbox import Toolbox

logger = logging.getLogger("grpo")

# These enter the cache's key by the content that they name, so moving a file costs nothing.
_KEYED_BY_CONTENT = {name for name in DataConfig.model_fields if name.startswith("dataset_mixer")}
_KEYED_BY_CONTENT |= {"chat_template_name", "system_prompt_override_file"}


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    split: Literal["train", "eval"],
    check: Callable[[str, str], None] | None = None,
    remap: Mapping[str, str] | None = None,
    toolbox: Toolbox | None = None,
    *,
    verifiers: Collection[str] | None = None,
    room: int = 2**20,
    has_begun: bool = False,
) -> PromptSet:
    """The training or held-out mixture, with the configured template put on `tokenizer`.

    `check(dataset, ground_truth)` raises `ValueError` for a ground truth that can never be scored.
    It sees cached prompts too, since verifiers change while data does not. `remap` and `verifiers` are as in
    `map_row`. `room` stands in for an unset `max_prompt_token_length`. A run that `has_begun` drops unusable
    rows however many they are, as its files can no longer be mended.
    """
    sources = config.sources(split)
    if not sources:
        if split == "eval":
            return PromptSet()
        raise InputError("There is nothing to train on. Give, say, --dataset_mixer_list train.jsonl 1.0")
    apply_template_settings(tokenizer, config)
    is_first_load = split == "train" or not config.dataset_mixer_list
    if is_first_load:
        for warning in template_warnings(tokenizer, config):
            logger.warning(warning)
    system_prompt, remap, toolbox = read_system_prompt(config), dict(remap or {}), toolbox or Toolbox()
    limit = config.max_prompt_token_length or room
    digest, options = tokenizer_digest(tokenizer), config.model_dump(exclude=_KEYED_BY_CONTENT)
    known = None if verifiers is None else sorted(verifiers)
    settings = [limit, known, digest, system_prompt, remap, toolbox.cache_key, options]

    read_row = partial(map_row, config=config, system_prompt=system_prompt, remap=remap, verifiers=verifiers)
    writer = SourceWriter(config, read_row, Renderer(tokenizer, config), toolbox, limit)
    is_given = bool(config.max_prompt_token_length)
    limit_text = f"max_prompt_token_length ({limit})" if is_given else f"there is room for ({limit})"

    parts, is_unmatchable, reports = [], [], []
    # All are opened first, so that a wrong name is reported before minutes of tokenising.
    for source, table in [(source, open_source(source)) for source in sources]:
        key = [table.digest, source.split, source.amount, settings]
        parts.append(part := cached(key, CachedSource, partial(writer.write, source, table)))
        label = without_credentials(table.label) + ", held out" * (split == "eval")
        unmatchable = _unmatchable(part, check) if check else {}
        if not has_begun:
            _check_usable(label, part.summary, unmatchable, None if is_given else limit)
        is_unmatchable.append(part.takes(unmatchable))
        kept = len(part) - int(is_unmatchable[-1].sum())
        if part.summary.num_rows:
            reports.append(_report(label, part.summary, kept, unmatchable, limit_text))
        else:
            reports.append(f"{label}: the amount {source.amount} takes no rows.")
        is_whole = kept and not (part.summary.dropped or unmatchable)
        logger.log(logging.INFO if is_whole else logging.WARNING, reports[-1])
    unknown = sorted({name for part in parts for name in part.summary.unknown_tools})
    if unknown and is_first_load:
        logger.warning(
            f"Rows name {', '.join(unknown)[:200]} in `tools`, but no tool is called that, so the model "
            "cannot use it. Add it with --tools, and name it with --tool_call_names."
        )
    prompts = PromptSet(parts).without(np.concatenate(is_unmatchable))
    if split == "train" and not prompts:
        raise InputError("\n".join(["No training prompts are left.", *reports]))
    return prompts


def _unmatchable(part: CachedSource, check: Callable[[str, str], None]) -> dict[int, str]:
    """By its index in the cache, each row that no response could be right for: where it is, and why."""
    found: dict[int, str] = {}
    for index, place, dataset, truth in part.ground_truths():
        try:
            check(dataset, truth)
        except ValueError as error:
            found.setdefault(index, f"{place}: {error}" if len(found) < MAX_NAMED_ROWS else "")
    return found


def _report(label: str, summary: Summary, kept: int, unmatchable: dict[int, str], limit: str) -> str:
    clauses = [f"{label}: {kept:,} prompt(s)", *note_clauses(summary.notes)]
    faults = {
        "too_long": f"longer than {limit}, of {summary.shortest_too_long or 0:,} tokens or more",
        "empty_prompt": "with an empty prompt",
        "empty_ground_truth": "with an empty ground truth",
    }
    clauses += [
        f"dropped {count:,} {faults[reason]} ({named_rows(summary.dropped_places[reason], count)})"
        for reason, count in summary.dropped.items()
    ]
    if not unmatchable:
        return "; ".join(clauses) + "."
    clauses.append(f"dropped {len(unmatchable):,} whose ground truth no response could match:\n  ")
    return "; ".join(clauses) + named_rows(list(unmatchable.values()), len(unmatchable), "\n  ")


def _check_usable(label: str, summary: Summary, unmatchable: dict[int, str], room: int | None) -> None:
    blank = [f"{place}: it is blank" for place in summary.dropped_places.get("empty_ground_truth", ())]
    count = len(unmatchable) + summary.dropped.get("empty_ground_truth", 0)
    check_matchable(label, [*filter(None, unmatchable.values()), *blank], count, summary.num_rows)
    if room and (count := summary.dropped.get("too_long", 0)):
        rows = named_rows(summary.dropped_places["too_long"], count)
        fault = f"are longer than the {room:,} tokens that there is room for before the response: {rows}."
        advice = f"Lower --response_length, or give --max_prompt_token_length {room} to drop them."
        check_share(label, count, summary.num_rows, fault, advice)
