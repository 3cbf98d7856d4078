"""A run's folder, and `run.json`, the record of how the run was set up."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.naming import json_hash, run_url
from grpo_core.store.checkpoints import Checkpoints
from grpo_core.store.given import with_given_in
from grpo_core.store.log import StepLog
from grpo_core.store.migrations import FOOTER_FIELDS, FORMAT_VERSION, migrated
from grpo_core.store.record import RunRecord
from grpo_core.store.storage import Storage
from grpo_core.store.trust import is_remembered, remember

LOG_FILE = "train.log"
MODEL_CONFIGS = ("generation_config.json", "config.json")  # of the starting model; kept in tokenizer/
_PERMISSIONS = ("trust_remote_code", "allow_unsandboxed_code")


def export_name(version: int) -> str:
    return f"exports/{version:06d}"


def _nearby_run(path: Path) -> str:
    """A hint for one who gave the folder of runs, or only the name that `grpo ls` shows."""
    if inside := sorted(path.glob("*/run.json")):
        return f" Give one of the runs inside it, such as {inside[0].parent}."
    listed = path.parent / RunConfig().run.output_dir / path.name
    return f" Did you mean {listed}?" if (listed / "run.json").exists() else ""


class RunFolder:
    def __init__(self, place: str | Storage) -> None:
        self.storage = Storage(place) if isinstance(place, str) else place
        self.url = self.storage.url
        self.rollouts = StepLog(self.storage, "rollouts")
        self.evaluations = StepLog(self.storage, "eval")
        self.checkpoints = Checkpoints(self.storage)

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        return cls(run_url(config))

    def rescored(self, name: str) -> StepLog:
        """The rollouts again, under other rewards."""
        return StepLog(self.storage, f"rescored/{name}")

    def read_record(self) -> RunRecord | None:
        """None for a run that has not started."""
        path = self.storage.url_of("run.json")
        if not self.storage.exists("run.json"):
            return None
        try:
            stored = json.loads(self.storage.read("run.json"))
            if (version := int(stored["format_version"])) <= FORMAT_VERSION:
                return RunRecord.model_validate(migrated(stored))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not the record of a grpo-flow run: {error!r}") from error
        raise InputError(f"{path} has format {version}; this release reads {FORMAT_VERSION}. Upgrade it.")

    def require_record(self) -> RunRecord:
        if (record := self.read_record()) is None:
            hint = _nearby_run(Path(self.url)) if self.storage.is_local else ""
            raise InputError(f"{self.url} is not a run: it has no run.json.{hint}")
        return record

    def identity(self, log: StepLog | None = None) -> str:
        """Tells a run that has stored a step, or the `log` of a rescore, from any other, wherever it lies."""
        footer = asdict((log or self.rollouts).footer(0))
        first = [self.require_record().start_time, {name: footer[name] for name in FOOTER_FIELDS}]
        return json_hash(first)[:16]

    def require_sampled(self, purpose: str) -> None:
        objective = self.require_record().config.objective
        if not objective.samples:
            raise InputError(
                f"{self.url} is a run of `grpo {objective.name}`. It has no rollouts to {purpose}."
            )

    def write_record(self, record: RunRecord) -> None:
        """No URL keeps its password or signature."""
        fields = {"format_version": record.format_version} | record.model_dump(
            mode="json", exclude_unset=True
        )
        text = json.dumps(in_strings(fields), indent=2, ensure_ascii=False)
        self.storage.write("run.json", f"{text}\n".encode())

    def update_record(self, **fields: Any) -> None:
        self.write_record(self.require_record().updated(**fields))

    def stored_config(self) -> RunConfig:
        """The run's settings, pointed at where the folder is now, since it may have been moved."""
        output_dir, _, run_name = self.url.rpartition("/")
        config = with_given_in(self.url, self.require_record().config)
        try:
            return config.with_settings(
                {"output_dir": output_dir or "/", "run_name": run_name} | self.permissions()
            )
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"Rename {self.url}, since its name {problem}") from None

    def config_to_resume(self) -> RunConfig:
        """As `stored_config`, but a limit that followed the data is unset, so that it does so again."""
        return self.stored_config().with_settings(dict.fromkeys(self.require_record().unset))

    def permissions(self) -> dict[str, bool]:
        """To lay over stored settings. What another user allowed their run is not allowed here."""
        return {} if is_remembered(self._as_set_up()) else dict.fromkeys(_PERMISSIONS, False)

    def remember_permissions(self) -> None:
        """Once this user has written the record."""
        settings = self.require_record().config.flat()
        if any(settings[name] for name in _PERMISSIONS):
            remember(self._as_set_up())

    def _as_set_up(self) -> list[Any]:
        record = self.require_record()
        return [record.start_time, record.settings]


def set_model_aside(folder: RunFolder, version: int) -> None:
    """Copies `model/` to `exports/`, if it holds another policy version than the one about to be written."""
    earlier, storage = folder.require_record().model_steps or version, folder.storage
    name = export_name(earlier)
    if earlier == version or not storage.exists("model/config.json") or storage.exists(f"{name}/config.json"):
        return
    model, kept = Storage(storage.url_of("model")), Storage(storage.url_of(name))
    files = [path.removeprefix("model/") for path in storage.files("model")]
    for file in sorted(files, key=lambda file: file == "config.json"):  # last, as it marks a whole folder
        storage.check_fence()
        kept.copy(model, file)
