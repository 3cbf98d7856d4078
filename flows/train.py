"""The training flow.

generate -> score -> filter -> train -> sync_weights -> checkpoint
   ^                   |                     |
   +----- too few -----+                  evaluate
"""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from grpo_core.common.errors import RunStopped, TaskSolved
from grpo_core.config import RunConfig
from grpo_core.run.branching import plan_training
from grpo_core.store.record import Origin
from grpo_flows.base import logged_under_a_worker, run_flow
from grpo_flows.form import ConfigForm
from grpo_tasks.checkpoint import checkpoint
from grpo_tasks.evaluate import evaluate
from grpo_tasks.export import export
from grpo_tasks.filter import filter_groups
from grpo_tasks.generate import generate
from grpo_tasks.load_batch import load_batch
from grpo_tasks.prepare import prepare
from grpo_tasks.push import push_to_hub
from grpo_tasks.reference import cache_references
from grpo_tasks.report import ending_with_report
from grpo_tasks.score import score
from grpo_tasks.support.alerts import Alerts
from grpo_tasks.support.flow_run import watched_flow_run
from grpo_tasks.support.page import run_page
from grpo_tasks.support.run import Batch, Run, Weights, start_run
from grpo_tasks.support.stopping import Stop
from grpo_tasks.sync_weights import sync_weights
from grpo_tasks.traces import save_traces
from grpo_tasks.train import train_on

logger = logging.getLogger("grpo")


@run_flow("grpo-train")
def train(
    recipe: str | None = None,
    overrides: dict[str, Any] | None = None,
    config: ConfigForm | None = None,
    from_run: str | None = None,
    step: int | None = None,
) -> str:
    """Train a model with GRPO, or resume the run of the same name. Returns the run's folder.

    Args:
        recipe: A shipped recipe, such as `quickstart`, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe: `{"learning_rate": 1e-6}`.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
        from_run: The path or URL of a run to branch from. Its settings take the place of `config`.
        step: How many of that run's steps to keep. Unset: all.
    """
    return run_to_the_end(*plan_training(recipe, overrides, config, from_run, step))


def run_to_the_end(config: RunConfig, origin: Origin | None = None) -> str:
    """The one loop, which every objective shares. Raises RunStopped if it is asked to stop."""
    alerts, stop = Alerts(config), Stop()
    with (
        watched_flow_run(config.tracking.alert_block, stop),
        alerts.of_the_outcome(),
        logged_under_a_worker(config),
    ):
        setup = prepare(config, origin)
        with run_page(setup):
            if not setup.is_finished:
                with ending_with_report(setup), start_run(setup, alerts, stop) as run:
                    run_steps(run)
        if setup.objective.trains and setup.config.tracking.push_to_hub:
            push_to_hub(setup)
    return setup.folder.url


def run_steps(run: Run) -> None:
    """From the last checkpoint to the end."""
    trains = run.objective.trains  # An evaluation and a teacher's run do not.
    cache_references(run)
    weights = publish(run, Weights(run.workers.learners.version))
    run.metrics.begin()
    run.stop.steps_have_begun = True
    try:
        for batch in batches(run, weights.version):
            weights = learn(run, batch) if trains else weights
            end_step(run, batch, weights)
    except TaskSolved as how:
        finish_early(run, weights, str(how))
    if trains:
        export(run, weights)


def learn(run: Run, batch: Batch) -> Weights:
    weights = publish(run, train_on(run, batch))
    if run.config.tracking.save_traces:
        save_traces(run, batch)
    if run.needs_checkpoint(weights):
        checkpoint(run, weights)
    return weights


def finish_early(run: Run, weights: Weights, how: str) -> None:
    """These weights are final after all, so they get what follows a last step."""
    logger.info("%s The run finishes after %d of its %d steps.", how, weights.version, run.setup.total_steps)
    run.solved = how
    publish(run, weights)
    if run.needs_checkpoint(weights):
        checkpoint(run, weights)


def end_step(run: Run, batch: Batch, weights: Weights) -> None:
    """Record the step. If a stop has been asked for, and this is not the last step, stop here."""
    metrics = run.metrics.end_step()
    if batch.step >= run.setup.stored_steps:
        run.stop.ask_callback(batch.step, metrics)
    if run.stop.reason and batch.step + 1 < run.setup.total_steps:
        if run.saves_checkpoints:
            checkpoint(run, weights, wait=True)
        raise RunStopped(run.stop.reason)


def batches(run: Run, first: int) -> Iterator[Batch]:
    """Steps that are already stored come first, and need no generating."""
    yield from map(Batch, range(first, run.setup.stored_steps))
    new_steps = range(run.setup.stored_steps, run.setup.total_steps)
    # Unless training is synchronous, the next step is collected and committed while this one trains.
    each = run.map_one_ahead if run.config.sampling.async_steps else map
    source = collect if run.objective.generates else load_batch
    yield from each(partial(source, run), new_steps)


def collect(run: Run, step: int) -> Batch:
    """Sample groups until enough survive the filters. The last `filter_groups` commits the step."""
    batch = Batch(step, missing=run.config.sampling.num_unique_prompts_rollout)
    while batch.missing:
        batch = filter_groups(run, score(run, generate(run, batch)))
    if batch.solved:
        raise TaskSolved(batch.solved)
    return batch


def publish(run: Run, weights: Weights) -> Weights:
    """Sync, evaluate and export, as due."""
    if run.needs_sync(weights):
        weights = sync_weights(run, weights)
    if run.needs_evaluation(weights):
        evaluate(run, weights)
    if run.needs_export(weights):
        export(run, weights)
    return weights
