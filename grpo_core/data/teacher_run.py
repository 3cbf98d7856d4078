"""The folder that `grpo distill` writes, as a source of rows for SFT."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import TopTokens
from grpo_core.config.mixer import Source
from grpo_core.config.naming import json_hash
from grpo_core.data.rows import Row
from grpo_core.data.sources import Table
from grpo_core.store.examples import matrix_of
from grpo_core.store.folder import RunFolder
from grpo_core.store.storage import Storage


@dataclass(frozen=True, eq=False)
class TeacherLogprobs:
    """A teacher's K likeliest tokens at each of a conversation's T targets."""

    prompt_id: str
    targets_T: NDArray[np.int32]
    tokens_TK: NDArray[np.int32]
    logprobs_TK: NDArray[np.float32]

    def top_for(self, targets_T: NDArray[np.int32], vocabulary: int, where: str) -> TopTokens:
        """`targets_T` are the student's. Its prompts may be laid out otherwise, but not its answers."""
        if not np.array_equal(targets_T, self.targets_T[: len(targets_T)]):
            raise InputError(
                f"{where}: the teacher's answer has other tokens than the student's. They need the same "
                "tokenizer, and templates that write an answer alike: give both one --chat_template_name."
            )
        tokens_TK, logprobs_TK = self.tokens_TK[: len(targets_T)], self.logprobs_TK[: len(targets_T)]
        known_TK = tokens_TK < vocabulary  # a larger model often has more spare rows in its head
        return np.where(known_TK, tokens_TK, 0), np.where(known_TK, logprobs_TK, -np.inf)


def open_teacher_run(source: Source) -> Table | None:
    """None if the source is not a run's folder."""
    if source.name.startswith(("builtin:", "http:", "https:")) or not _has_record(source.name):
        return None
    folder = RunFolder(source.name)
    config, record = folder.stored_config(), folder.require_record()
    if not config.objective.is_teacher:
        raise InputError(
            f"{source.name} is a run, but not of `grpo distill`. To train on its best samples, write them "
            "to a file with `grpo export RUN --format sft`."
        )
    footers = folder.rollouts.footers()
    if len(footers) < config.sizes.steps:
        raise InputError(
            f"{source.name} has {len(footers)} of its {config.sizes.steps} steps. "
            "Finish it with `grpo resume`."
        )

    def rows() -> Iterator[Row]:
        for step in range(len(footers)):
            table, _ = folder.rollouts.read(step)
            for index in range(len(table)):
                yield Row(_values(table, index), folder.rollouts.url(step), f"row {index + 1}")

    identity = [record.start_time, record.model_fingerprint, record.data_fingerprint]
    identity += [config.run.seed, config.supervised.distill_top_k, len(footers)]
    digest = json_hash(identity)
    return Table(source.name, digest, rows, int(sum(footer.metrics["batch/examples"] for footer in footers)))


def _has_record(url: str) -> bool:
    try:
        return Storage(url, patience=0).exists("run.json")
    except Exception:  # then it is read as a file, which explains what is wrong
        return False


def _values(table: pa.Table, index: int) -> dict[str, Any]:
    cells = {name: table[name][index] for name in table.column_names}
    response_T, mask_T = (np.asarray(cells[name].values) for name in ("response_tokens", "loss_mask"))
    top = matrix_of(cells["teacher_tokens"]), matrix_of(cells["teacher_logprobs"])
    teacher = TeacherLogprobs(cells["prompt_id"].as_py(), response_T[mask_T], *top)
    return json.loads(cells["columns"].as_py()) | {"teacher": teacher}
