"""The rewards that run in the pool. Each call has a time limit, and one that fails is repeated."""

import asyncio
import functools
import os
import signal
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from tenacity import retry_if_result

from grpo_core.common.retries import RetryPolicy
from grpo_core.common.slots import Backlog
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards import worker
from grpo_core.rewards.functions import RewardFunction
from grpo_core.rewards.pool import WorkerPool
from grpo_core.rewards.sample import Check, TextSample, Verdict

RETRIES = RetryPolicy((0.1, 1.0))
_BATCH_SIZE = 16
_WALL_TIME_FACTOR = 6
"""A verifier's limit by the clock, as a multiple of its CPU time."""


class WorkerRewards:
    def __init__(
        self,
        config: RewardConfig,
        verifiers: Collection[str],
        functions: Sequence[RewardFunction],
        retries: bool = True,
    ) -> None:
        self._config, self._retries = config, retries
        size = config.num_reward_workers or min(max((os.cpu_count() or 1) // 2, 2), 8)
        self._pool = WorkerPool(size, functools.partial(worker.warm_up, verifiers, functions))
        self.backlog = Backlog(size)
        self._batch: tuple[list[tuple], asyncio.Task[list[Verdict]]] | None = None
        """The arguments of `verify` that are not yet sent, and the task that will send them."""

    def start(self) -> None:
        self._pool.start()

    def close(self) -> None:
        self._pool.close()

    async def verdict(self, name: str, sample: TextSample, truth: str) -> Verdict:
        """Answers that arrive together share a trip to a worker, which takes far longer than checking one."""
        scale, is_cut_off = self._config.max_length_verifier_max_length, sample.finish_reason != "stop"
        if self._batch is None or len(self._batch[0]) == _BATCH_SIZE:
            jobs: list[tuple] = []
            self._batch = jobs, asyncio.create_task(self._verify(jobs))
        jobs, verdicts = self._batch
        index = len(jobs)
        jobs.append((name, sample.answer, truth, sample.num_response_tokens, scale, is_cut_off))
        return (await asyncio.shield(verdicts))[index]

    async def _verify(self, jobs: list[tuple]) -> list[Verdict]:
        """An answer that uses up its CPU time scores 0. A worker that gets no CPU is an outage."""
        self._batch = None
        seconds = self._config.verifier_timeout
        patience = _WALL_TIME_FACTOR * max(seconds, 1.0)
        frozen = Verdict(error=f"its worker was frozen, or starved of CPU, for {patience:g} s")

        def attempt(batch: list[tuple]) -> Awaitable[list[Verdict]]:
            return self._run([frozen] * len(batch), patience, worker.run_verifiers, seconds, batch)

        async def settle(job: tuple, verdict: Verdict) -> Verdict:
            # If a batch fails, any one of its answers may be the cause.
            is_unsettled = len(jobs) > 1 and (verdict.timed_out or verdict.error)
            return (await self._with_retries(lambda: attempt([job]), None if is_unsettled else [verdict]))[0]

        return await asyncio.gather(*map(settle, jobs, await attempt(jobs)))

    async def apply(self, function: RewardFunction, samples: list[TextSample]) -> list[Check]:
        seconds = self._config.reward_function_timeout
        # An async function is cancelled at the limit. It is killed, a little later, only if it blocks.
        hard_limit = seconds + 1 if function.is_async else seconds

        def attempt(batch: list[TextSample]) -> Awaitable[list[Verdict]]:
            late = [worker.overrun(seconds)] * len(batch)
            return self._run(late, hard_limit, worker.run_function, function.name, batch, seconds)

        async def retry(sample: TextSample, first: Verdict) -> Verdict:
            return (await self._with_retries(lambda: attempt([sample]), [first]))[0]

        if function.per_group:
            verdicts = await self._with_retries(lambda: attempt(samples))
        else:
            # The async calls of a group share a worker. Each sync call has its own turn, and time limit.
            batches = [samples] if function.is_async else [[sample] for sample in samples]
            firsts = [verdict for batch in await asyncio.gather(*map(attempt, batches)) for verdict in batch]
            verdicts = await asyncio.gather(*map(retry, samples, firsts))
        return [Check(function.name, verdict, function.weight, built_in=False) for verdict in verdicts]

    async def _run(self, late: list[Verdict], seconds: float, job: Callable, *args: Any) -> list[Verdict]:
        try:
            with self.backlog.counting(len(late)):
                return await self._pool.call(seconds, job, *args)
        except TimeoutError:
            return late
        except (OSError, RuntimeError) as error:
            if job is worker.run_verifiers and getattr(error, "exitcode", None) == -signal.SIGPROF:
                return [Verdict(timed_out=True)] * len(late)
            return [Verdict(error=f"its process died: {error}")] * len(late)

    async def _with_retries(
        self, attempt: Callable[[], Awaitable[list[Verdict]]], first: list[Verdict] | None = None
    ) -> list[Verdict]:
        """`first` is the result of an attempt already made. A failure is a verdict, not an exception."""
        made = [first or await attempt()]
        if not self._retries or not _has_error(made[0]):
            return made[0]

        async def next_attempt() -> list[Verdict]:
            return made.pop() if made else await attempt()

        return await RETRIES.call_async(
            next_attempt,
            retry=retry_if_result(_has_error),
            retry_error_callback=lambda state: state.outcome.result(),
        )


def _has_error(verdicts: list[Verdict]) -> bool:
    return any(verdict.error for verdict in verdicts)
