"""Where a branch or a replay comes from. It copies what it needs, and then stands on its own."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer, StepLog
from grpo_core.store.metrics import MetricsTable

logger = logging.getLogger("grpo")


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

    @classmethod
    def of(cls, record: dict[str, Any] | None) -> Self | None:
        if not (fields := (record or {}).get("origin")):
            return None
        replay = fields["replay"] and Replay(
            **fields["replay"] | {"changed": tuple(fields["replay"]["changed"])}
        )
        return cls(fields["run"], fields["identity"], fields["kept_steps"], replay)

    @property
    def source(self) -> RunFolder:
        return RunFolder(self.run)

    @property
    def replayed_log(self) -> StepLog:
        assert self.replay
        return self.source.rescored(self.replay.rescored) if self.replay.rescored else self.source.rollouts

    def footers(self) -> list[Footer]:
        """Of the source's steps that the new run trains on."""
        steps = [(self.source.rollouts, step) for step in range(self.kept_steps)]
        if replay := self.replay:
            steps += [(self.replayed_log, step) for step in range(replay.first_step, replay.last_step + 1)]
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda pair: pair[0].footer(pair[1]), steps))

    def total_steps(self, config: RunConfig) -> int:
        if self.replay:
            return self.kept_steps + self.replay.last_step + 1 - self.replay.first_step
        return config.num_training_steps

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
        return replace(
            self, replay=replace(self.replay, changed=tuple(sorted({*self.replay.changed, *names})))
        )


def holds_traces(record: dict[str, Any]) -> bool:
    origin = Origin.of(record)
    return "imported" in record or bool(origin and origin.replay and origin.replay.of_traces)


def inherit(origin: Origin, folder: RunFolder) -> None:
    """Copies the kept steps, with their metrics, evaluations and last checkpoint. It may be repeated."""
    source, kept = origin.source, origin.kept_steps
    names = source.storage.files("code")  # of a custom loss
    if kept:
        logger.info("Taking the first %d steps of %s.", kept, source.url)
        names += [source.rollouts.name(step) for step in range(kept)]
        names += [
            source.evaluations.name(version) for version in source.evaluations.steps() if version <= kept
        ]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: folder.storage.copy(source.storage, name), names))
    if not kept:
        return

    table = MetricsTable(source.storage)
    rows = {step: table.row(step) for step in range(kept)}
    rows[kept] = {name: value for name, value in table.row(kept).items() if name.startswith("eval/")}
    MetricsTable(folder.storage).record_all({step: row for step, row in rows.items() if row})
    if version := source.checkpoints.latest(at_most=kept):
        try:
            folder.checkpoints.copy_from(source.checkpoints, version)
        except FileNotFoundError:  # a live source has just pruned it; the log alone gives the same weights
            folder.checkpoints.discard(version)


def copy_replayed_step(origin: Origin, folder: RunFolder, config: RunConfig, step: int) -> None:
    """Commits `step` of a replay: the source's samples, with the settings to train on them."""
    assert origin.replay
    if step in folder.rollouts:
        return
    source_step = origin.replay.first_step + step - origin.kept_steps
    try:
        table, footer = origin.replayed_log.read(source_step)
    except FileNotFoundError:
        raise InputError(
            f"{origin.replayed_log.url(source_step)}, which this run replays, is gone."
        ) from None
    if origin.source.identity() != origin.identity:
        raise InputError(f"{origin.run} now holds another run than the one that this replays.")
    leaves = config.leaves()
    changes = {name: leaves[name] for name in (*origin.replay.changed, "run_name", "output_dir")}
    settings = RunConfig.model_validate(footer.settings).with_leaves(changes).model_dump(mode="json")
    steps = pa.array([step] * len(table), table.schema.field("step").type)
    table = table.set_column(table.schema.get_field_index("step"), "step", steps)
    # The source's waits say nothing of this run.
    metrics = {name: value for name, value in footer.metrics.items() if not name.startswith("time/")}
    folder.rollouts.commit(step, table, replace(footer, settings=settings, metrics=metrics))
