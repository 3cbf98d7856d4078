"""What a trainer returns: a run's model, metrics, rollouts and report."""

import logging
import os
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from grpo_core.analysis.reader import RunReader
from grpo_core.analysis.report import write_report
from grpo_core.store.folder import RunFolder, export_name
from grpo_core.store.storage import Storage
from grpo_flows.api.notebook import Report

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger("grpo")


class TrainedRun:
    """The run at a path or URL, whether it has finished, has stopped or is still going."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self._folder = RunFolder(os.fspath(folder))
        self._folder.require_record()
        self.folder: str = self._folder.url

    def __repr__(self) -> str:
        return f"TrainedRun({self.folder!r})"

    @property
    def metrics(self) -> "DataFrame":
        """A row for each step, and a column for each metric."""
        return self.query("SELECT * EXCLUDE (run) FROM metrics ORDER BY step").set_index("step")

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> "DataFrame":
        """SQL over the tables `rollouts`, `eval` and `metrics`. `parameters` fill its `?` marks."""
        return RunReader(self.folder).query(sql, parameters).to_pandas()

    def report(self) -> Report:
        """Writes report.html afresh."""
        return Report(write_report(self.folder))

    def load(self, **options: Any) -> tuple[Any, Any]:
        """The newest weights, as a transformers model and tokenizer. `options` go to `from_pretrained`."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        storage, name = self._folder.storage, self._newest_export()
        trust = {"trust_remote_code": options.pop("trust_remote_code", False)}
        with TemporaryDirectory(prefix="grpo-model-") as scratch:
            for file in () if storage.is_local else storage.files(name):
                Storage(scratch).copy(storage, file)
            path = f"{self.folder if storage.is_local else scratch}/{name}"
            model = AutoModelForCausalLM.from_pretrained(path, **trust, **options)
            return model, AutoTokenizer.from_pretrained(path, **trust)

    def _newest_export(self) -> str:
        """A run that stopped early has only checkpoints, so its newest is exported."""
        from grpo_flows.cli.export import export_checkpoint

        folder = self._folder
        version, model_steps = folder.checkpoints.latest() or 0, folder.require_record().model_steps or 0
        if model_steps >= version and folder.storage.exists("model/config.json"):
            name, version = "model", model_steps
        elif not folder.storage.exists(f"{(name := export_name(version))}/config.json"):
            export_checkpoint(self.folder, None, "float32", is_adapter=False, overwrite=False)
        if version < (stored := len(folder.rollouts.steps())):
            logger.warning(f"These are the weights after {version} steps. The run has stored {stored}.")
        return name
