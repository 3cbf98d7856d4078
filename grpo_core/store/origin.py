"""A branch or a replay copies what it needs from its origin, and then stands on its own."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer, StepLog
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.record import Origin

logger = logging.getLogger("grpo")


def inherited_footers(origin: Origin) -> list[Footer]:
    """Of the source's steps that the new run trains on."""
    steps = [(RunFolder(origin.run).rollouts, step) for step in range(origin.kept_steps)]
    if replay := origin.replay:
        steps += [(_replayed_log(origin), step) for step in range(replay.first_step, replay.last_step + 1)]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda pair: pair[0].footer(pair[1]), steps))


def inherit(origin: Origin, folder: RunFolder) -> None:
    """Copies the kept steps, with their metrics, evaluations and last checkpoint. It may be repeated."""
    source, kept = RunFolder(origin.run), origin.kept_steps
    names = source.storage.files("code")  # of a custom loss
    if kept:
        logger.info("Taking the first %d steps of %s.", kept, source.url)
        names += [source.rollouts.name(step) for step in range(kept)]
        evaluations = source.evaluations
        names += [evaluations.name(version) for version in evaluations.steps() if version <= kept]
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
    log = _replayed_log(origin)
    try:
        table, footer = log.read(source_step)
    except FileNotFoundError:
        raise InputError(f"{log.url(source_step)}, which this run replays, is gone.") from None
    if RunFolder(origin.run).identity() != origin.identity:
        raise InputError(f"{origin.run} now holds another run than the one that this replays.")
    models = {run.require_record().model_fingerprint for run in (RunFolder(origin.run), folder)}
    if (
        len(models) > 1 and "routing" in table.column_names
    ):  # another model's experts mean nothing to this one
        nothing = pa.nulls(len(table), table["routing"].type)
        table = table.set_column(table.schema.get_field_index("routing"), "routing", nothing)
    settings = config.flat()
    changes = {name: settings[name] for name in (*origin.replay.changed, "run_name", "output_dir")}
    settings = footer.config.with_settings(changes).model_dump(mode="json")
    steps = pa.array([step] * len(table), table.schema.field("step").type)
    table = table.set_column(table.schema.get_field_index("step"), "step", steps)
    # The source's waits say nothing of this run.
    metrics = {name: value for name, value in footer.metrics.items() if not name.startswith("time/")}
    folder.rollouts.commit(step, table, replace(footer, settings=settings, metrics=metrics))


def _replayed_log(origin: Origin) -> StepLog:
    assert origin.replay
    source, rescored = RunFolder(origin.run), origin.replay.rescored
    return source.rescored(rescored) if rescored else source.rollouts
