"""The sampler keeps the engines ahead of training, and commits each step to the log."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_core.algorithm.filters import check_error_share, filter_group, groups_missing, is_mastered
from grpo_core.algorithm.metrics import batch_metrics
from grpo_core.algorithm.pass_at_k import is_correct
from grpo_core.common.errors import RunError, TaskSolved
from grpo_core.common.rollouts import FilteredGroup, Prompt, Status
from grpo_core.config import RunConfig
from grpo_core.data.order import PromptOrder
from grpo_core.data.prompt_set import PromptSet
from grpo_core.engines.interface import Request
from grpo_core.rewards.metrics import check_budget
from grpo_core.sampling.lookahead import Lookahead, can_wait
from grpo_core.sampling.producer import GroupProducer, PendingGroup
from grpo_core.sampling.skipping import TieHistory, skip_metrics
from grpo_core.store.log import Footer, StepLog, Tie
from grpo_core.store.schema import to_table

_MEAN = "unfiltered_scores"
SOLVED_SHARE = 0.95
"""Of the samples that a step has drawn in vain. It is under 1 because some rows of most data are wrong."""


@dataclass(frozen=True)
class SamplingRound:
    """One round of collecting groups for a step. Later rounds replace groups that the filters rejected."""

    step: int
    round: int


@dataclass(frozen=True, eq=False)
class _Admitted:
    group: PendingGroup
    turn: int
    """Its place in the `PromptOrder`."""
    deadline: int
    """The last step that may take it."""


class Sampler:
    """Steps take the oldest finished groups. None is thrown away, and none outlives `async_steps`.

    Every call may be repeated: it joins the work that the first began, and takes no new groups. A sampler
    that replaces a dead one starts the step afresh, at whatever round is asked of it.
    """

    def __init__(
        self,
        config: RunConfig,
        prompts: PromptSet | Sequence[Prompt],
        stop_token_ids: tuple[int, ...],
        producer: GroupProducer,
        log: StepLog,
        reward_hashes: Mapping[str, str] | None = None,
    ) -> None:
        self._config, self._prompts, self._stop_token_ids = config, prompts, stop_token_ids
        self._producer, self._log, self._reward_hashes = producer, log, dict(reward_hashes or {})
        commits = log.footers()
        self._mixture = f"{prompts.fingerprint if isinstance(prompts, PromptSet) else ''}/{config.run.seed}"
        self._order = PromptOrder.after(commits, len(prompts), config.run.seed, self._mixture)
        self._skips_ties = config.sampling.skip_tied_prompts  # if not, the history stays empty
        self._history = TieHistory(commits if self._skips_ties else (), self._mixture)
        self._step = len(commits)  # the one being filled
        self._cursor = self._order.cursor  # as last committed
        self._per_step = self._missing = config.sampling.num_unique_prompts_rollout
        self._in_order = config.engines.deterministic
        self._lookahead = Lookahead(self._per_step, config.sampling.async_steps, is_fixed=self._in_order)
        self._version: int | None = None  # that the engines serve
        self._admitted = self._step * self._per_step  # groups in the whole run, but for replacements
        self._queue: list[_Admitted] = []
        self._rounds: dict[int, asyncio.Task[list[_Admitted]]] = {}
        self._was_held = False
        self._lowest_mean = min((one.metrics.get(_MEAN, math.inf) for one in commits), default=math.inf)
        self._one_finished = asyncio.Event()
        self._memories = {key: text for commit in commits for key, text in commit.memories.items()}
        producer.dollars += sum(commit.metrics.get("cost/total", 0.0) for commit in commits)
        if self._step < config.sizes.steps:
            check_budget(self._producer.dollars, config.rewards)  # before a resume admits more
        self._idle_seconds = 0.0
        self._committing = asyncio.Lock()

    async def advance(self, version: int, queued_samples: int = 0, blocked_samples: int = 0) -> None:
        """The engines now serve `version`. Admits as many more prompts as `Lookahead` allows."""
        if self._version is not None and version > self._version:
            taken = [one for task in self._rounds.values() if task.done() for one in task.result()]
            scored = sum(one.group.scored.done() for one in (*taken, *self._queue))
            size = self._config.sampling.num_samples_per_prompt_rollout
            self._lookahead.adjust(
                scored + (self._step - version) * self._per_step,
                math.ceil(queued_samples / size),
                math.ceil(blocked_samples / size),
                self._was_held,
            )
        self._version = max(version, self._version or 0)
        wanted = version * self._per_step + self._lookahead.groups
        count = max(min(wanted, self._config.sizes.steps * self._per_step) - self._admitted, 0)
        self._admit(count)
        self._admitted += count

    def _admit(self, count: int) -> None:
        sampling = self._config.sampling
        assert self._version is not None
        for _ in range(count):
            if (following := self._history.next_prompt(self._order)) is None:
                return
            turn, slot = following
            prompt = self._prompts[slot.position]
            request = Request(
                prompt.tokens_P,
                samples=sampling.num_samples_per_prompt_rollout,
                max_tokens=self._config.sizes.response_length,
                temperature=sampling.temperature,
                stop_token_ids=self._stop_token_ids,
                stop_strings=tuple(sampling.stop_strings),
                seed=(self._config.run.seed, slot.epoch, slot.position, 0),
            )
            memory = self._memories.get(prompt.prompt_id)
            group = self._producer.start(slot, prompt, request, memory, evolve=True)
            group.generated.add_done_callback(lambda _: self._one_finished.set())
            self._queue.append(_Admitted(group, turn, self._version + sampling.async_steps))

    async def generate(self, sampling_round: SamplingRound) -> None:
        await _all([admitted.group.generated for admitted in await self._take(sampling_round)])

    async def _take(self, sampling_round: SamplingRound) -> list[_Admitted]:
        if sampling_round.step < self._step:
            return []
        if sampling_round.step > self._step or sampling_round.step >= self._admitted // self._per_step:
            raise RunError(f"{sampling_round} was asked for out of turn.")
        if sampling_round.round not in self._rounds:
            if not self._rounds:
                check_budget(self._producer.dollars, self._config.rewards)
                self._idle_seconds = self._producer.take_idle_seconds()
            else:
                self._admit(self._missing)  # to make up for what this round takes from later steps
            if len(self._queue) < self._missing:
                return []  # Every prompt has been retired, which `filter` reports.
            self._rounds[sampling_round.round] = asyncio.create_task(self._take_finished(self._missing))
        return await asyncio.shield(self._rounds[sampling_round.round])

    async def _take_finished(self, count: int) -> list[_Admitted]:
        """Taking the first in the queue always meets the deadlines, so this ends once they have finished."""
        was_held = False
        while True:
            taken = [one for one in self._queue if self._in_order or one.group.generated.done()][:count]
            rest = [one for one in self._queue if one not in taken]
            if len(taken) == count:
                if can_wait([one.deadline for one in rest], self._step + 1, self._per_step):
                    self._queue, self._was_held = rest, was_held
                    return taken
                was_held = True
            self._one_finished.clear()
            await self._one_finished.wait()

    async def score(self, sampling_round: SamplingRound) -> None:
        await _all([admitted.group.scored for admitted in await self._take(sampling_round)])

    async def filter(self, sampling_round: SamplingRound) -> int:
        """Commits the step if enough groups survive. Otherwise returns how many more it needs.

        Raises TaskSolved if no more will, because the policy gets the prompts right.
        """
        async with self._committing:
            if sampling_round.step < self._step:
                return 0
            await self.score(sampling_round)
            if sampling_round.round not in self._rounds:
                raise TaskSolved("The task is solved: no_resampling_pass_rate has retired every prompt.")
            rounds = [
                task.result() for number, task in self._rounds.items() if number <= sampling_round.round
            ]
            taken = list(itertools.chain(*rounds))
            groups = [filter_group(one.group.scored.result(), self._config.filters) for one in taken]
            missing = groups_missing(groups, self._per_step, self._config.filters)
            cursor = max(self._cursor, *(one.turn + 1 for one in taken))
            skips = self._history.skips_before(cursor)
            self._check_progress(groups, list(skips.values()), missing)
            if missing:
                self._missing = missing
            else:
                await self._commit(groups, skips, cursor)
            return missing

    def _check_progress(self, groups: Sequence[FilteredGroup], skips: Sequence[Tie], missing: int) -> None:
        filters = self._config.filters
        check_error_share([one.group for one in groups], f"step {self._step}", filters)
        most = filters.max_resample_factor * self._per_step
        if not missing or len(groups) < most:
            return
        rewards_N = np.concatenate([one.group.rewards_G for one in groups])
        full_N = np.concatenate([one.group.full_scores_G(self._config.rewards.full_score) for one in groups])
        # A skipped prompt counts as it last did, or a task could pass for solved while its hard ones rest.
        size = len(rewards_N) // len(groups)
        rewards_N = np.append(rewards_N, np.repeat([tie.reward for tie in skips], size))
        full_N = np.append(full_N, np.repeat([tie.full_score for tie in skips], size))
        share = is_correct(rewards_N, full_N).sum() / max(np.isfinite(rewards_N).sum(), 1)  # of those scored
        # A function that pays 1 to 5 reaches the full score even at its lowest, hence the second test.
        if share >= SOLVED_SHARE and np.nanmean(rewards_N) > self._lowest_mean:
            counted = "samples, drawn or skipped," if skips else "samples"
            raise TaskSolved(
                f"The task is solved: {math.floor(100 * share)}% of the last {len(rewards_N):,} {counted} "
                "earned the full reward, which leaves nothing to learn from."
            )
        episodes = self._step * self._config.sizes.samples_per_step
        advice = f" To finish here, resume with --total_episodes {episodes}." if self._step else ""
        raise RunError(
            f"Step {self._step} is still {missing} short after {_explain_rejections(groups)}{advice}"
        )

    async def _commit(self, groups: Sequence[FilteredGroup], skips: Mapping[int, Tie], cursor: int) -> None:
        config, step = self._config, self._step
        full_score = config.rewards.full_score
        retired = [g.group.slot.position for g in groups if is_mastered(g.group, full_score, config.filters)]
        metrics = batch_metrics(groups, step, config.sizes, config.rewards) | {
            "batch/no_resampled_prompts": len(retired),
            "time/generation_waiting_for_trainer": self._idle_seconds,
        }
        if self._skips_ties:
            metrics |= skip_metrics(metrics[_MEAN], len(groups), list(skips.values()))
        memories = {g.group.prompt.prompt_id: memory for g in groups if (memory := g.group.scores[0].memory)}
        settings = config.model_dump(mode="json")
        untaken = [*(one.turn for one in self._queue), *self._order.deferred]
        footer = Footer(
            settings,
            metrics,
            cursor,
            retired,
            self._reward_hashes,
            memories,
            self._mixture,
            len(self._prompts),
            deferred=[turn for turn in untaken if turn < cursor],
            skipped=list(skips),
            ties=self._history.changes((g.group for g in groups), full_score) if self._skips_ties else [],
        )
        table = await asyncio.to_thread(to_table, step, groups, len(self._prompts))  # a row for each sample
        await asyncio.to_thread(self._log.commit, step, table, footer)
        self._order.retire(retired)
        self._history.learn(footer)
        self._memories |= memories
        self._lowest_mean = min(self._lowest_mean, metrics[_MEAN])
        self._step, self._cursor, self._rounds, self._missing = step + 1, cursor, {}, self._per_step


async def _all(tasks: Sequence[asyncio.Task]) -> None:
    """A caller that gives up must not cancel the work, which a repeated call will join."""
    await asyncio.shield(asyncio.gather(*tasks))


def _explain_rejections(groups: Sequence[FilteredGroup]) -> str:
    rejected = [group for group in groups if not group.survives]
    reasons = Counter(status for group in rejected for status in group.statuses)
    match reasons.most_common(1)[0][0]:
        case Status.ZERO_STD:
            rewards = Counter(score.reward for one in rejected for score in one.group.scores)
            cause = (
                f"their samples all had the same reward, mostly {rewards.most_common(1)[0][0]}. The task may "
                "be too hard or too easy, response_length too short, or the verifier wrong for the data"
            )
        case Status.TRUNCATED:
            cause = "their samples all hit response_length, and mask_truncated_completions leaves those out"
        case _:
            cause = "their samples could not be scored"
    return f"sampling {len(groups)} groups (max_resample_factor). {len(rejected)} were rejected: {cause}."
