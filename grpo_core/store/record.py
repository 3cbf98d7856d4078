"""`run.json`: how a run was set up, and how far it has got."""

from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, JsonValue

from grpo_core.config import RunConfig
from grpo_core.store.migrations import FORMAT_VERSION, read_settings


@dataclass(frozen=True)
class Replay:
    """The steps of the source that take the place of generation."""

    first_step: int
    last_step: int
    rescored: str | None
    changed: tuple[str, ...]
    """Settings in which the new run's value holds. In the others, each step keeps its own."""
    of_traces: bool = False
    """The samples were imported, so lack policy versions and rejected groups."""


@dataclass(frozen=True)
class Origin:
    run: str
    """The source's URL."""
    identity: str
    """The source's, which a move does not change."""
    kept_steps: int
    """The new run's log begins with so many of the source's steps, unchanged."""
    replay: Replay | None = None

    def total_steps(self, config: RunConfig) -> int:
        if self.replay:
            return self.kept_steps + self.replay.last_step + 1 - self.replay.first_step
        return config.sizes.steps

    def in_words(self) -> str:
        source = self.run.rpartition("/")[2]
        if not (replay := self.replay):
            return f"branches from {source} after {self.kept_steps} steps"
        rewards = f", with the rewards of {replay.rescored}" if replay.rescored else ""
        return f"replays steps {replay.first_step} to {replay.last_step} of {source}{rewards}"

    def starts_like(self, other: Self | None) -> bool:
        """A replay may be taken further, and the source may have moved."""

        def start(origin: Origin) -> object:
            replayed = origin.replay and (origin.replay.first_step, origin.replay.rescored)
            return origin.identity, origin.kept_steps, replayed

        return other is not None and start(self) == start(other)

    def with_changed(self, names: set[str]) -> Self:
        if not self.replay:
            return self
        changed = tuple(sorted({*self.replay.changed, *names}))
        return replace(self, replay=replace(self.replay, changed=changed))


class ModelRecord(BaseModel):
    name: str
    revision: str | None = None
    base: "ModelRecord | None" = None
    """If it is an adapter that the run goes on training."""


class RunRecord(BaseModel):
    """In today's form, whichever format the file has. Imported traces leave most of it empty."""

    model_config = ConfigDict(extra="allow", frozen=True)

    format_version: int = FORMAT_VERSION
    """Of the file. It stays as it is until the run is resumed."""
    began_in_format: int | None = None
    start_time: JsonValue = None
    """In ISO 8601, or as imported traces give it."""
    git_commit: JsonValue = None
    versions: dict[str, str] = {}
    """Of the packages that last ran it."""

    settings: dict[str, Any] = {}
    """By section. `config` reads them."""
    unset: tuple[str, ...] = ()
    """The settings that were taken from the data."""
    had_credentials: tuple[str, ...] = ()
    """The settings whose URL lost a password or a signature on its way here."""

    model: ModelRecord | None = None
    model_fingerprint: str | None = None
    stop_token_ids: tuple[int, ...] = ()
    data_commits: dict[str, str] = {}
    """Of each source on the Hub, by its name."""
    data_fingerprint: str | None = None
    """Of the training rows as they were read."""
    rows_fingerprint: str | None = None
    """Of those that are trained on."""
    eval_fingerprint: str | None = None
    source_sizes: dict[str, list[int]] = {}
    """For `train` and `eval`: how many positions of the mixture each entry of the mixer list fills."""
    reward_hashes: dict[str, str] = {}
    tool_hashes: dict[str, str] = {}

    origin: Origin | None = None
    has_inherited: bool = False
    """Whether the steps that are kept from the origin have all been copied."""
    imported: dict[str, Any] | None = None
    """The trace files that the steps came from."""
    is_importing: bool = False
    model_steps: int | None = None
    """How many steps the weights in `model/` have trained."""
    solved: str | None = None
    """Why the run finished before its last step."""

    @property
    def config(self) -> RunConfig:
        return read_settings(self.settings)

    @property
    def holds_traces(self) -> bool:
        origin = self.origin
        return self.imported is not None or bool(origin and origin.replay and origin.replay.of_traces)

    def updated(self, **fields: Any) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | fields)
