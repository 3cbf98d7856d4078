"""Scores a run's rollouts again, under other rewards or filters, into `rescored/NAME`."""

import hashlib
import itertools
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from grpo_core.analysis.reader import RunReader
from grpo_core.analysis.step_scorer import SCORING_SECTIONS, RescoreJob, ScoredStep
from grpo_core.analysis.stored_run import StoredRun, open_run
from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.config.naming import NOT_LEARNING
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.settings import all_settings
from grpo_core.rewards.metrics import check_budget
from grpo_core.rewards.scorer import ScorerSpec, check_ground_truth, prepare_scoring
from grpo_core.run.stored_code import check_stored_settings, remember_as_own
from grpo_core.store.given import with_given_in

logger = logging.getLogger("grpo")

# These decide which prompts are drawn, which is over.
_DRAWING = ("active_sampling", "no_resampling_pass_rate", "max_resample_factor")
_PROGRESS_SECONDS = 10
_UNFINISHED = "rescored/{}/unfinished"

OnDone = Callable[[ScoredStep], None]
ScoreSteps = Callable[[RescoreJob, Sequence[int], OnDone], None]


def rescore_with(
    score_steps: ScoreSteps, url: str, settings: Sequence[str] | dict[str, Any], name: str | None
) -> str:
    """`settings`, as flags or by name, are laid over the run's own. Returns the name of the result.

    Only a rescore that was interrupted is continued. A reward may read files or services that have changed
    since, so after a finished one all is scored again, under a new name.
    """
    run = open_run(url)
    run.folder.require_sampled("score")
    if not run.steps:
        raise InputError(f"{run.folder.url} has no rollouts to score.")
    if name is not None and not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
        raise InputError(f"--name {name[:100]!r} should be a letter or digit, then also any of _.+=-")
    config = _config(run, settings)
    scoring = _scoring(run, config)
    identity = _identity(config, scoring.hashes)
    # Another release may have repaired a built-in verifier.
    digest = hashlib.sha256(json.dumps([identity, version("grpo-flow")]).encode()).hexdigest()[:8]
    numbered = itertools.chain([digest], (f"{digest}-{number}" for number in itertools.count(2)))
    name = name or next(one for one in numbered if not _is_finished(run, one))
    if _is_finished(run, name):
        raise InputError(
            f"The rescore {name} is already stored. Choose another --name, or delete rescored/{name}."
        )

    log = run.folder.rescored(name)
    if done := log.steps():
        footer = log.footer(done[0])
        if _identity(footer.config, footer.reward_hashes) != identity:
            raise InputError(f"The rescore {name} has other settings or reward code. Choose another --name.")
    if steps := sorted(set(run.steps) - set(done)):
        logger.info("Scoring %d of %d steps into rescored/%s.", len(steps), len(run.steps), name)
        spent = sum(log.footer(step).metrics.get("cost/total", 0.0) for step in done)
        on_done = _progress(len(steps), spent, config.rewards)
        job = RescoreJob(run.folder, name, config, scoring, _memory_steps(run))
        run.folder.storage.write(_UNFINISHED.format(name), b"")
        score_steps(job, steps, on_done)
    run.folder.storage.remove(_UNFINISHED.format(name))
    return name


def _is_finished(run: StoredRun, name: str) -> bool:
    return bool(run.folder.rescored(name).steps()) and not run.folder.storage.exists(_UNFINISHED.format(name))


def _config(run: StoredRun, settings: Sequence[str] | dict[str, Any]) -> RunConfig:
    # The machines that trained the run are not the ones at hand.
    here = {"ray_address": None, "num_reward_workers": None} | run.folder.permissions()
    base = with_given_in(run.folder.url, run.config).with_settings(here)
    flags, overrides = ((), settings) if isinstance(settings, dict) else (settings, None)
    config = load_config(None, flags, overrides=overrides, base=base)
    before = base.flat()
    for name, value in config.flat().items():
        matters = all_settings()[name].section in (*SCORING_SECTIONS, "cluster") and name not in _DRAWING
        if value != before[name] and not matters and name != "trust_remote_code":
            hint = " To change a verifier, pass --remap_verifier OLD=NEW." if name == "verifier" else ""
            raise InputError(f"--{name} changes nothing about stored rollouts' rewards.{hint}")
    check_stored_settings(config, base, run.folder)
    remember_as_own(config, ())  # for a replay of the result
    return config.model_copy(update={"rewards": config.rewards.with_absolute_paths()})


def _scoring(run: StoredRun, config: RunConfig) -> ScorerSpec:
    """Checks that every stored row can be scored."""
    tokenizer, datasets = run.require_tokenizer(), set[str]()
    sql = "SELECT dataset, ground_truth, min(step) step, count(tool_info) episodes FROM rollouts GROUP BY ALL"
    has_episodes = False
    for batch in RunReader(run.folder.url).batches(sql):
        for row in batch.to_pylist():
            datasets.update(row["dataset"] or [""])
            has_episodes |= bool(row["episodes"])
            for dataset, truth in zip(row["dataset"], row["ground_truth"], strict=True):
                try:
                    check_ground_truth(config.rewards, dataset, truth)
                except ValueError as error:
                    raise InputError(f"{run.log.url(row['step'])}, a row of {dataset}: {error}") from error
    for name in sorted(config.rewards.remap.keys() - run.config.rewards.remap.keys() - datasets):
        logger.warning("--remap_verifier changes nothing for %s: no stored row has that verifier.", name)
    return prepare_scoring(config.rewards, datasets, tokenizer.to_str(), environment_rewards=has_episodes)


def _memory_steps(run: StoredRun) -> dict[str, list[int]]:
    found = defaultdict(list)
    with ThreadPoolExecutor(16) as pool:
        changed = pool.map(lambda step: list(run.log.footer(step).memories), run.steps)
        for step, prompt_ids in zip(run.steps, changed, strict=True):
            for prompt_id in prompt_ids:
                found[prompt_id].append(step)
    return dict(found)


def _identity(config: RunConfig, hashes: dict[str, str]) -> str:
    """All that decides the result. Reward functions count by their code, wherever their files lie."""
    ignored = {*NOT_LEARNING, *_DRAWING, "reward_functions"} - {"verifier_timeout", "reward_function_timeout"}
    sections = [getattr(config, name) for name in SCORING_SECTIONS]
    chosen = [one.model_dump(mode="json", exclude=ignored, exclude_defaults=True) for one in sections]
    return json.dumps([chosen, list(hashes.items())], sort_keys=True)


def _progress(total: int, spent: float, rewards: RewardConfig) -> OnDone:
    """What to do after each step. Its error stops the rescore once the judges' budget is spent."""
    done, shown_at = 0, time.monotonic()
    check_budget(spent, rewards)

    def on_done(step: ScoredStep) -> None:
        nonlocal done, shown_at, spent
        done, spent = done + 1, spent + step.dollars
        for warning in step.warnings:
            logger.warning(warning)
        if done < total:
            check_budget(spent, rewards)
        if time.monotonic() - shown_at > _PROGRESS_SECONDS:
            shown_at = time.monotonic()
            logger.info("Scored %d of %d steps.", done, total)

    return on_done
