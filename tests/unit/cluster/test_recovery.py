"""The rules of recovery, with no Ray."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_core import RunError
from grpo_core.cluster.health import FailureTracker, Heartbeat
from grpo_core.common.errors import ProcessLost
from grpo_core.common.rollouts import Completion
from grpo_core.engines.interface import Engine, EngineSpec, Request
from grpo_core.sampling.load_balancer import LoadBalancer, StickyClient

GAP = "debug/vllm_vs_local_logprob_diff_mean"


@pytest.mark.parametrize("timeout", [1, 10, 120])
def test_a_pulse_is_gone_after_a_whole_timeout_of_silence_and_not_before(timeout):
    pulse = Heartbeat(timeout)
    nearly = [False] * (round(timeout / pulse.interval) - 1)
    assert not any(pulse.is_gone(answered) for answered in [*nearly, True, *nearly])
    assert pulse.is_gone(answered=False)


def test_only_a_second_loss_of_one_part_in_one_step_stops_the_run():
    failures = FailureTracker()
    for part, step in [("engine 0", 4), ("engine 1", 4), ("the learner", 4), ("the learner", 5)]:
        failures.add(part, "learner", step, "It died.")
    with pytest.raises(RunError, match=r"(?s)Step 5 has lost the learner twice.*died.*hung.*--use_peft"):
        failures.add("the learner", "learner", 5, "It hung.")


@given(st.integers(0, 999), st.integers(1, 3), st.integers(0, 4))
def test_only_a_dead_workers_unfinished_calls_are_made_again(seed, workers, deaths):
    async def go():
        rng, balancer, dead, finished = random.Random(seed), LoadBalancer(share=workers), set(), Counter()

        async def some_time():
            for _ in range(rng.randrange(10)):
                await asyncio.sleep(0)

        def worker(name):
            async def call(job):
                await some_time()
                if name in dead:
                    raise ProcessLost
                finished[job] += 1
                return name

            return call

        async def group(index):
            with closing(StickyClient(balancer)) as seat:
                return [await seat((index, turn)) for turn in range(3)]

        for name in range(workers):
            balancer.add(worker(name))
        groups = asyncio.gather(*map(group, range(6)))
        for name in range(deaths):
            await some_time()
            dead.add(name)
            await some_time()
            balancer.add(worker(workers + name))
        for names in await groups:
            assert set(names) - {names[-1]} <= dead, "a group moves only when its worker dies"
        assert finished == {(index, turn): 1 for index in range(6) for turn in range(3)}

    asyncio.run(go())


def test_the_first_engine_to_come_back_takes_only_its_share_and_any_evaluation():
    async def go():
        balancer, taken, finish = LoadBalancer(share=2), [], asyncio.Event()

        async def join(name):
            async def call(job):
                taken.append((name, job))
                await finish.wait()

            balancer.add(call)
            await asyncio.sleep(0.001)

        async def group(job):
            with closing(StickyClient(balancer, urgent=job.startswith("eval"))) as seat:
                await seat(job)

        groups = [asyncio.create_task(group(job)) for job in "abcde"]
        await join("first")
        groups.append(asyncio.create_task(group("eval")))
        await asyncio.sleep(0.001)
        await join("second")
        assert taken == [("first", "a"), ("first", "b"), ("first", "eval"), ("second", "c"), ("second", "d")]
        finish.set()
        await asyncio.gather(*groups)
        assert taken[-1][1] == "e"

    asyncio.run(go())


class Waiting(Engine):
    """Samples nothing until it is told to."""

    receive = check = close = _pause = _resume = _sleep = _wake = None
    _running_tokens = _mark_running = _read = None

    def __init__(self, deterministic=False, max_samples=4):
        spec = EngineSpec("", "", 64, max_samples, deterministic=deterministic)
        super().__init__(spec, 1000, shares_prompts=True)
        self.go, self.running = asyncio.Event(), 0

    async def _sample(self, request, index):
        self.running += 1
        await self.go.wait()
        return Completion(request.prompt_P, np.zeros(1), np.zeros(1), "stop")


@pytest.mark.parametrize("turns", range(7))
def test_abandoned_requests_give_their_room_back_whenever_they_are_dropped(turns):
    async def go():
        engine, request = Waiting(), Request(np.zeros(1, np.int32), samples=2, max_tokens=5)
        orphans = asyncio.gather(*(engine.generate(request) for _ in range(4)), return_exceptions=True)
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        await engine.abandon()
        assert all(isinstance(result, asyncio.CancelledError) for result in await orphans)
        await asyncio.sleep(0.001)
        assert (engine._queue._tokens, engine._queue._samples) == (0, 0)

    asyncio.run(go())


def test_requests_that_were_queued_before_any_had_ended_take_only_the_room_of_a_usual_response():
    async def go():
        engine, request = Waiting(max_samples=512), Request(np.zeros(1, np.int32), samples=2, max_tokens=400)
        groups = asyncio.gather(*(engine.generate(request) for _ in range(300)))
        engine.go.set()
        while engine.running < 300:
            await asyncio.sleep(0)
        engine.go.clear()
        await asyncio.sleep(0.001)
        assert engine._queue._samples > 20  # at `max_tokens` each, two would fill the cache
        engine.go.set()
        await groups

    asyncio.run(go())


@pytest.mark.parametrize(("deterministic", "together"), [(False, 4), (True, 2)])
def test_a_deterministic_engine_serves_one_group_at_a_time(deterministic, together):
    async def go():
        engine, request = Waiting(deterministic), Request(np.zeros(1, np.int32), samples=2, max_tokens=5)
        groups = asyncio.gather(engine.generate(request), engine.generate(request))
        await asyncio.sleep(0.001)
        assert engine.running == together
        engine.go.set()
        await groups

    asyncio.run(go())


@pytest.mark.slow
@pytest.mark.parametrize(("then", "status"), [("time.sleep(60)", 1), ("actor.ping(60); time.sleep(1)", 0)])
def test_an_actor_exits_if_its_first_ping_never_comes(then, status):
    start = "import time; from grpo_core.cluster import shell; shell.FIRST_PING_SECONDS = 0.5"
    code = f"{start}; actor = shell.HeartbeatActor(); {then}"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (ended.returncode, ended.stderr) == (status, b"")
