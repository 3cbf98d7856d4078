"""From settings to conversations or pairs: read, mix, and tokenise into a cache that fills part by part."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.config.mixer import Source
from grpo_core.config.objectives import SupervisedConfig
from grpo_core.data.cache import UNREADABLE, cached, tokenizer_digest, whole_file
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.example_rows import ExampleTokeniser, Record, TokenisedRow
from grpo_core.data.example_set import (
    CHOSEN_FILE,
    ROWS_PER_PART,
    SCHEMA,
    CachedExamples,
    ExampleSet,
    part_file,
    read_part,
)
from grpo_core.data.mixture import task_key
from grpo_core.data.notes import check_share, named_rows, note_clauses
from grpo_core.data.sources import Table, open_source
from grpo_core.data.teacher_run import open_teacher_run
from grpo_core.data.templates import apply_template_settings, template_warnings
from grpo_core.store.examples import teacher_columns, with_columns

logger = logging.getLogger("grpo")

_STATUSES = {
    "cut": "cut the answer of {count:,} short, at {limit}",
    "too_long": "dropped {count:,} that {limit} is too short for",
    "no_answer": "dropped {count:,} with no assistant text to a prompt",
    "prompt_mismatch": "in {count:,}, the answer does not follow the cue that the template gives to answer",
    "no_reasoning": "in {count:,}, the template leaves out reasoning_content",
    "no_contrast": "dropped {count:,} whose sides are equal or share no prompt",
}


def load_examples(
    data: DataConfig,
    supervised: SupervisedConfig,
    tokenizer: Tokenizer,
    split: Literal["train", "eval"],
    room: int = 2**20,
) -> ExampleSet:
    """The training or held-out mixture, with the configured template put on `tokenizer`.

    `room` stands in for an unset `max_seq_length`.
    """
    given = supervised.max_seq_length
    limit = f"max_seq_length ({given})" if given else f"the model's context ({room})"
    if not (sources := data.sources(split)):
        return ExampleSet()
    apply_template_settings(tokenizer, data)
    for warning in template_warnings(tokenizer, data) if split == "train" else ():
        logger.warning(warning)
    tokeniser = ExampleTokeniser(data, supervised, tokenizer, given or room)
    columns = data.model_dump(include={"sft_messages_key", "prompt_key", "completion_key", "template_kwargs"})
    digest = tokenizer_digest(tokenizer)
    settings = [supervised.objective, given, given or room, digest, tokeniser.system_prompt, columns]

    # All are opened first, so that a wrong name is reported before minutes of tokenising.
    may_distil = supervised.spec.takes("supervised", "distill_weight")
    teachers = [open_teacher_run(source) if may_distil else None for source in sources]
    tables = [teacher or open_source(source) for source, teacher in zip(sources, teachers, strict=True)]
    parts, reports = [], []
    for source, table in zip(sources, tables, strict=True):
        key = [table.digest, source.split, source.amount, settings]
        parts.append(part := cached(key, CachedExamples, partial(_write_parts, source, table, tokeniser)))
        label = table.label + ", held out" * (split == "eval")
        rows = {status: named_rows(places, len(places)) for status, places in part.places.items()}
        if not given and (count := part.statuses["too_long"]):
            fault = f"are longer than {limit}: {rows['too_long']}."
            advice = f"Give --max_seq_length {room} to cut such conversations, and drop such pairs."
            check_share(label, count, sum(part.statuses.values()), fault, advice)
        odd = [
            f"{text.format(count=count, limit=limit)} ({rows[status]})"
            for status, text in _STATUSES.items()
            if (count := part.statuses[status])
        ]
        clauses = [f"{label}: {len(part):,} example(s)", *note_clauses(part.notes), *odd]
        reports.append("; ".join(clauses) + ".")
        logger.log(logging.WARNING if odd else logging.INFO, reports[-1])
    if not (examples := ExampleSet(parts)):
        kind = "training" if split == "train" else "held-out"
        raise InputError("\n".join([f"No {kind} examples are left.", *reports]))
    if split == "train" and not any(teachers) and supervised.distill_weight != 1:
        raise InputError("--distill_weight needs the folder of a `grpo distill` run in --dataset_mixer_list.")
    return examples


def _write_parts(source: Source, table: Table, tokeniser: ExampleTokeniser, folder: Path) -> None:
    """Keeps those that an interrupted run finished."""
    chosen = table.rows_to_tokenise(source)
    rows = (row for _, row in table.rows_at(chosen))
    for index, batch in enumerate(iter(lambda: list(itertools.islice(rows, ROWS_PER_PART)), [])):
        try:
            read_part(part_file(folder, index))
        except UNREADABLE:
            _write_part(part_file(folder, index), tokeniser.make(batch))
    with whole_file(folder / CHOSEN_FILE) as file:
        np.save(file, chosen)


def _write_part(path: Path, results: list[TokenisedRow]) -> None:
    records = [record for result in results for record in result.records]
    taught = teacher_columns([record.get("teacher") for record in records])
    table = with_columns(pa.Table.from_pylist(records, SCHEMA), taught)
    digest = hashlib.sha256()
    for name in ("prompt_tokens", "response_tokens", "loss_mask", "teacher_tokens", "teacher_logprobs"):
        digest.update(pc.list_value_length(table[name]).fill_null(0).to_numpy().tobytes())
        digest.update(pc.list_flatten(table[name], recursive=True).to_numpy().tobytes())
    kept = [[_tokens_of(record) for record in one.records] for one in results if one.records]
    notes = {
        "statuses": [one.status for one in results],
        "places": [(one.status, one.place) for one in results if one.status != "whole"],
        "notes": Counter(note for one in results for note in sorted(one.notes)),
        "keys": [task_key(b"".join(side.tobytes() for side in sides)) for sides in kept],
        "longest": max((len(side) for sides in kept for side in sides), default=0),
        "digest": digest.hexdigest(),
    }
    schema = SCHEMA.with_metadata({"notes": json.dumps(notes)})
    with whole_file(path) as file, pa.ipc.new_file(file, schema) as writer:
        writer.write_table(table)


def _tokens_of(record: Record) -> np.ndarray:
    return np.concatenate([record["prompt_tokens"], record["response_tokens"]])
