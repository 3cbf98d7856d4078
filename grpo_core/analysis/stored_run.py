"""A run as analysis sees it: the steps that were there when it was opened, and the means to decode them."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer

from grpo_core.analysis.gaps import TELLING_METRICS, gaps_in, sentence
from grpo_core.common.errors import GrpoError, InputError
from grpo_core.config import RunConfig
from grpo_core.rewards.tags import keeping_tags
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import StepLog
from grpo_core.store.metrics import read_metrics_files
from grpo_core.store.record import RunRecord

Split = Literal["training", "held-out"]


@dataclass(frozen=True)
class StoredRun:
    name: str
    folder: RunFolder
    log: StepLog
    """`rollouts/`, or the result of a rescore."""
    steps: list[int]
    rescore_name: str | None = None

    def log_of(self, split: Split) -> StepLog:
        return self.log if split == "training" else self.folder.evaluations

    @cached_property
    def record(self) -> RunRecord:
        return self.folder.require_record()

    @cached_property
    def config(self) -> RunConfig:
        if self.rescore_name:
            return self.log.footer(self.steps[-1]).config
        # Not `stored_config`, since a copy of the folder may have a name that no run could.
        return self.record.config

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """An import may have none."""
        if not self.folder.storage.exists("tokenizer/tokenizer.json"):
            return None
        return keeping_tags(Tokenizer.from_buffer(self.folder.storage.read("tokenizer/tokenizer.json")))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.folder.url} has no tokenizer/tokenizer.json, so its tokens cannot be read as text. "
                "If it holds imported traces, import them again with --model_name_or_path."
            )
        return self.tokenizer

    def text_of(self, tokens: list[int], skip_special: bool = True) -> str:
        """The ids themselves, if there is no tokenizer."""
        return self.tokenizer.decode(tokens, skip_special) if self.tokenizer else " ".join(map(str, tokens))

    def metrics(self, is_wanted: Callable[[str], bool] = bool) -> pa.Table:
        """A rescore has only its footers', which are read whole."""
        if self.rescore_name:
            rows = [{"step": step, **self.log.footer(step).metrics} for step in self.steps]
            return pa.Table.from_struct_array(pa.array(rows))
        tables = [table for table in read_metrics_files(self.folder.storage, is_wanted).values() if table]
        no_rows = pa.table({"step": pa.array([], pa.int32())})
        return pa.concat_tables([no_rows, *tables], promote_options="default")


def open_run(url: str | os.PathLike, rescored: str | None = None) -> StoredRun:
    runs = open_runs([url])
    return rescores_of(runs, rescored)[0] if rescored else runs[0]


def open_runs(urls: Sequence[str | os.PathLike]) -> list[StoredRun]:
    """Each is named for its folder, or by its whole URL where two folders have one name."""
    folders = {folder.url: folder for folder in (_checked_folder(os.fspath(url)) for url in urls)}
    names = {url: url.rpartition("/")[2] for url in folders}
    counts = Counter(names.values())
    return [
        StoredRun(names[url] if counts[names[url]] == 1 else url, one, one.rollouts, one.rollouts.steps())
        for url, one in folders.items()
    ]


def rescores_of(runs: Sequence[StoredRun], name: str) -> list[StoredRun]:
    """Of those runs that have one of this name."""
    known = {run.name: run.folder.storage.names("rescored") for run in runs}
    logs = [(run, run.folder.rescored(name)) for run in runs if name in known[run.name]]
    found = [replace(run, log=log, steps=log.steps(), rescore_name=name) for run, log in logs if log.steps()]
    if not found:
        others = ", ".join(sorted(set().union(*known.values()) - {name})) or "none"
        raise InputError(f"--rescored {name}: no rescore has that name. Those stored: {others}.")
    return found


def tool_tokens(loss_mask_T: NDArray[np.bool_], logprobs_T: NDArray[np.float32]) -> NDArray[np.bool_]:
    """What the policy did not write. An import also masks the policy's tokens whose logprobs it lacks."""
    return ~loss_mask_T & ~np.isnan(logprobs_T)


def spans(flags_T: NDArray[np.bool_]) -> list[list[int]]:
    """The start and end of each stretch of true values."""
    return np.flatnonzero(np.diff(flags_T, prepend=False, append=False)).reshape(-1, 2).tolist()


def _checked_folder(url: str) -> RunFolder:
    folder = RunFolder(url)
    try:
        folder.require_record()
    except GrpoError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"Cannot read {folder.url}: {error}") from error
    return folder


def gaps_of(run: StoredRun) -> dict[str, str]:
    """A sentence for each table that has lost files, by the table's name."""
    folder = run.folder
    if run.rescore_name:
        lacking = sorted(set(folder.rollouts.steps()) - set(run.log.steps()))
        return {"rescored": sentence(list(map(run.log.name, lacking)))} if lacking else {}
    metrics = read_metrics_files(folder.storage, lambda name: name in TELLING_METRICS)
    saved = [folder.require_record().model_steps or 0, *folder.checkpoints.versions()]
    names = {log.name(step) for log in (folder.rollouts, folder.evaluations) for step in log.steps()}
    return gaps_in(folder, saved, metrics, names | set(metrics))
