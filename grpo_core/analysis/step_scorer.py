"""Scores one stored step again and writes the result. It runs in the driver, or in an actor on any node."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from grpo_core.algorithm.filters import check_error_share, filter_group
from grpo_core.algorithm.metrics import batch_metrics
from grpo_core.analysis.stored_run import tool_tokens
from grpo_core.common.rollouts import FilteredGroup, Group, Status
from grpo_core.config import RunConfig
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.composition import AGENT_REWARD
from grpo_core.rewards.metrics import cost_metrics
from grpo_core.rewards.scorer import Scorer, ScorerSpec
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.schema import SCHEMA, to_groups, to_table

SCORING_SECTIONS = ("rewards", "filters")
STEPS_IN_FLIGHT = 2  # so that one is scored while the other is read or written
_GROUPS_IN_FLIGHT = 64
_SCORED_COLUMNS = {"reward", "reward_parts", "full_score", "reward_notes", "error", "scoring_seconds"}
_SCORED_COLUMNS |= {"advantage", "status"}


@dataclass(frozen=True)
class RescoreJob:
    folder: RunFolder
    name: str
    config: RunConfig
    scoring: ScorerSpec
    memory_steps: dict[str, list[int]]
    """By `prompt_id`: the steps whose footers changed the rewards' memory of it, such as its rubrics."""


@dataclass(frozen=True)
class ScoredStep:
    warnings: list[str]
    """About the rewards, and not given before."""
    dollars: float


class StepScorer:
    def __init__(self, job: RescoreJob, cores: int) -> None:
        workers = job.scoring.config.num_reward_workers or cores
        rewards = job.scoring.config.model_copy(update={"num_reward_workers": workers})
        self._job, self._scorer = job, Scorer(replace(job.scoring, config=rewards))
        self._slots = asyncio.Semaphore(max(_GROUPS_IN_FLIGHT, workers))

    async def rescore(self, step: int) -> ScoredStep:
        job = self._job
        table, footer = await asyncio.to_thread(job.folder.rollouts.read, step)
        before = footer.config
        stored = [one.group for one in to_groups(table)]
        groups = await asyncio.gather(*(self._score(group, step, before.rewards, footer) for group in stored))
        check_error_share(groups, f"step {step}", job.config.filters)
        filtered = [filter_group(group, job.config.filters) for group in groups]

        # The other sections may have changed during the run, and a replay needs each step's own.
        config = before.model_copy(update={name: getattr(job.config, name) for name in SCORING_SECTIONS})
        footer = replace(
            footer,
            settings=config.model_dump(mode="json"),
            metrics=_metrics(filtered, footer.sampled_for(step), config),
            reward_hashes=job.scoring.hashes,
        )
        log = job.folder.rescored(job.name)
        await asyncio.to_thread(log.commit, step, _with_scores(table, step, filtered), footer)
        return ScoredStep(self._scorer.take_warnings(), footer.metrics.get("cost/total", 0.0))

    def close(self) -> None:
        self._scorer.close()

    async def _score(self, group: Group, step: int, before: RewardConfig, footer: Footer) -> Group:
        # A reward's error starts with its name, and is tried again. Any other broke the episode itself.
        rewards = [*map(before.verifier_for, group.prompt.datasets), *footer.reward_hashes, AGENT_REWARD]
        prefixes = tuple(f"{name}: " for name in rewards)
        completions = [
            replace(
                one,
                loss_mask_T=None
                if one.loss_mask_T is None
                else ~tool_tokens(one.loss_mask_T, one.logprobs_T),
                error=score.error if score.error and not score.error.startswith(prefixes) else None,
            )
            for one, score in zip(group.completions, group.scores, strict=True)
        ]
        async with self._slots:
            memory = await self._memory(group.prompt.prompt_id, step)
            started = time.monotonic()
            scores = await self._scorer.score(group.prompt, completions, memory, evolve=False)
        return replace(group, scores=tuple(scores), scoring_seconds=time.monotonic() - started)

    async def _memory(self, prompt_id: str, step: int) -> str | None:
        """As the run had it before this step. A new one would force steps to be scored one by one."""
        if earlier := [at for at in self._job.memory_steps.get(prompt_id, ()) if at < step]:
            return (await asyncio.to_thread(self._job.folder.rollouts.footer, earlier[-1])).memories[
                prompt_id
            ]
        return None


def _metrics(filtered: Sequence[FilteredGroup], step: int, config: RunConfig) -> dict[str, float]:
    """Unlike a live step, this one may have no group left, and then has only the metrics of all drawn."""
    if any(one.survives for one in filtered):
        return batch_metrics(filtered, step, config.sizes, config.rewards)
    statuses = [status for one in filtered for status in one.statuses]
    rewards = np.concatenate([one.group.rewards_G for one in filtered])
    oldest = float(np.nanmean([one.group.oldest_version for one in filtered]))
    return cost_metrics(score for one in filtered for score in one.group.scores) | {
        "unfiltered_scores": float("nan" if np.isnan(rewards).all() else np.nanmean(rewards)),
        "real_batch_size_ratio": 0.0,
        "model_step_mean": oldest,
        "num_steps_off_policy": step - oldest,
        "batch/generated_tokens": float(sum(c.sampled_tokens for g in filtered for c in g.group.completions)),
        "batch/filtered_prompts": float(len(filtered)),
        "batch/filtered_prompts_pct": 100.0,
        "batch/error_rate": statuses.count(Status.ERROR) / len(statuses),
    }


def _with_scores(table: pa.Table, step: int, filtered: Sequence[FilteredGroup]) -> pa.Table:
    """The stored table is kept wherever it has a column that scoring does not decide."""
    scored = to_table(step, filtered, epoch_size=0)
    kept = set(table.column_names) - _SCORED_COLUMNS
    return pa.table({name: (table if name in kept else scored)[name] for name in SCHEMA.names}, SCHEMA)
