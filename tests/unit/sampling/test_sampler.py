"""The life of a step, without Ray: admission, resampling, the commit and the order."""

import asyncio
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sampling import PROMPTS, World

from grpo_core import RunError
from grpo_core.common.errors import TaskSolved
from grpo_core.common.rollouts import Score
from grpo_core.engines.request_queue import RequestQueue
from grpo_core.sampling.evaluation import evaluate
from grpo_core.sampling.sampler import SamplingRound


def run(url, until, repeat=1, early=False, **options):
    async def go():
        return await World(url, **options).run(until, repeat, early)

    return asyncio.run(go())


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.integers(0, 3),
    st.booleans(),
    st.sets(st.integers(0, 9), max_size=7),
    st.lists(st.integers(0, 8), max_size=3),
    st.integers(1, 2),
    st.integers(0, 99),
)
def test_across_crashes_each_prompt_has_one_turn_an_epoch_and_none_is_stale(
    lag, active, tied, crashes, repeat, seed
):
    options = {"async_steps": lag, "active_sampling": active, "seed": seed}
    with tempfile.TemporaryDirectory() as url:
        for until in (*sorted(crashes), 8):
            world = run(
                url,
                until,
                repeat,
                early=lag > 0 and seed % 2,
                reward=lambda n, i: 0 if n in tied else i,
                **options,
            )
        rows, last = world.rows(), world.folder.rollouts.footer(7)

    groups = [row for row in rows if row["sample_idx"] == 0]
    assert len(groups) == last.cursor - len(last.deferred)  # so every other turn before the cursor is stored
    assert len({(group["epoch"], group["prompt_id"]) for group in groups}) == len(groups)
    assert all((row["status"] == "zero_std") == (row["position"] in tied) for row in rows)
    assert all(0 <= row["step"] - row["policy_versions"][0] <= lag for row in rows)
    survivors = Counter(group["step"] for group in groups if group["status"] == "trained")
    assert sorted(survivors) == list(range(8))
    assert set(survivors.values()) <= ({3} if active else {1, 2, 3})


@pytest.mark.parametrize("lag", [0, 2, 20])
def test_no_group_is_thrown_away_and_the_engines_share_them(tmp_path, lag):
    async def go():
        world = World(tmp_path, async_steps=lag, engines=3)
        await world.run(1, repeat=2)
        assert Counter(engine for engine, _ in world.requests) == dict.fromkeys(range(3), min(lag + 1, 2))
        await world.run(8, repeat=2)
        assert len(world.requests) == len(world.rows()) / 2 == 8 * 3

    asyncio.run(go())


class Straggling(World):
    """The first group that it is asked for ends only when it is let go."""

    def engine(self, index):
        generate, self.let_go = super().engine(index), asyncio.Event()

        async def slow_at_first(request):
            is_first, completions = not self.requests, await generate(request)
            return completions if not is_first or await self.let_go.wait() else None

        return slow_at_first


@pytest.mark.parametrize(("settings", "passed"), [({"async_steps": 3}, 3), ({"deterministic": True}, 0)])
def test_steps_pass_a_slow_group_until_the_last_that_may_take_it(tmp_path, settings, passed):
    async def go():
        world = Straggling(tmp_path, **settings)
        running = asyncio.create_task(world.run(passed + 1))
        while len(world.folder.rollouts.steps()) < passed:
            await asyncio.sleep(0.01)
        assert (await asyncio.wait([running], timeout=0.2))[1] and len(world.rows()) == 6 * passed
        world.let_go.set()
        slow = int(world.requests[0][1].prompt_P[0])
        return [row["step"] for row in (await running).rows() if (row["epoch"], row["position"]) == (0, slow)]

    assert asyncio.run(go()) == [passed] * 2


def test_a_resume_deals_again_the_group_that_steps_had_passed(tmp_path):
    async def crash():
        return await Straggling(tmp_path).run(2)

    crashed = asyncio.run(crash())
    assert 0 in crashed.folder.rollouts.footer(1).deferred

    resumed = run(tmp_path, 8)

    assert resumed.requests[0][1].seed == crashed.requests[0][1].seed
    assert Counter(row["epoch"] for row in resumed.rows()[::2]) == {0: 10, 1: 10, 2: 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner_seconds", "queued", "blocked", "most"),
    [(0, 0, 0, range(13, 28)), (0, 0, 6, range(13, 28)), (0, 6, 0, [6]), (0, 0, 8, [6]), (0.05, 0, 0, [6])],
)
def test_generation_runs_further_ahead_only_while_the_learner_waits_for_engines_with_room(
    tmp_path, learner_seconds, queued, blocked, most
):
    class Slow(World):
        def engine(self, index):
            generate, turn = super().engine(index), asyncio.Lock()

            async def one_at_a_time(request):
                completions = await generate(request)
                async with turn:
                    return await asyncio.sleep(0.005 if learner_seconds else 0.05, completions)

            return one_at_a_time

    async def go():
        world, ahead = Slow(tmp_path), []
        for step in range(4):
            await world.sampler.advance(step, queued, blocked)
            await world.sampler.filter(SamplingRound(step, 0))
            ahead.append(len(world.requests) - 3 * step)
            await asyncio.sleep(learner_seconds)
        return max(ahead)

    assert asyncio.run(go()) in most


def test_the_seed_sets_the_order_and_each_epoch_has_its_own(tmp_path):
    def order(name, seed):
        return [row["position"] for row in run(tmp_path / name, 8, seed=seed).rows()[::2]]

    first = order("a", 1)
    assert first == order("b", 1) != order("c", 2)
    assert first[:10] != first[10:20]


def test_a_mastered_prompt_is_used_once_more_and_then_retired_even_after_a_resume(tmp_path):
    options = {"async_steps": 0, "no_resampling_pass_rate": 0.9}
    for until in (4, 8):
        world = run(tmp_path, until, reward=lambda n, i: 10 - i if n < 4 else i, **options)
    early = [row for row in world.rows() if row["position"] < 4]
    assert Counter((row["epoch"], row["status"]) for row in early) == {(0, "trained"): 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"reward": lambda n, i: 0.35, "max_resample_factor": 4},
            r"sampling 12 groups.*same reward, mostly 0.35",
        ),
        ({"reward": lambda n, i: 1, "active_sampling": True}, r"sampling 96 groups"),
        ({"reward": lambda n, i: None}, r"6 of 6 samples could not be scored.*the judge is down"),
        ({"reward": lambda n, i: 10}, r"Step 0 is still 3 short.*mostly 10"),
    ],
)
def test_a_run_that_cannot_fill_a_step_stops_and_says_why(tmp_path, options, message):
    with pytest.raises(RunError, match=message):
        run(tmp_path, 8, **options)


@pytest.mark.parametrize(
    ("before", "after", "ending", "message"),
    [
        (lambda n, i: 10 * i, lambda n, i: 10, TaskSolved, "100% of the last 192 samples"),
        (lambda n, i: 10 * i, lambda n, i: 10 if n or i else None, TaskSolved, "100%"),
        (lambda n, i: 10 * i, lambda n, i: 0, RunError, "mostly 0.*resume with --total_episodes 12"),
        (lambda n, i: 10 * i, lambda n, i: 10 * (n > 2), RunError, "mostly 10"),
        (lambda n, i: 10 + 40 * i, lambda n, i: 10, RunError, "mostly 10"),  # the lowest of 1 to 5
    ],
)
def test_a_run_whose_groups_all_tie_is_solved_only_at_the_top(tmp_path, before, after, ending, message):
    async def go():
        world = await World(tmp_path, before, async_steps=0).run(2)
        world.reward = after
        for one in (world, World(tmp_path, after, async_steps=0)):  # and again after a crash
            with pytest.raises(ending, match=message):
                await one.run(8)

    asyncio.run(go())


def test_a_run_that_has_retired_every_prompt_is_solved(tmp_path):
    with pytest.raises(TaskSolved, match="retired every prompt"):
        run(tmp_path, 8, reward=lambda n, i: 10 - i, no_resampling_pass_rate=0.5, async_steps=0)


def test_a_sample_that_could_not_be_scored_is_stored_as_an_error_and_not_as_zero(tmp_path):
    options = {"reward": lambda n, i: [None, 4, 8][i], "num_samples_per_prompt_rollout": 3}
    rows = run(tmp_path / "a", 1, **options).rows()[:3]
    assert [(r["status"], r["reward"], r["advantage"]) for r in rows] == [
        ("error", None, 0),
        ("trained", 4, -2),
        ("trained", 8, 2),
    ]
    with pytest.raises(RunError, match="max_error_share"):
        run(tmp_path / "b", 1, max_error_share=0.3, **options)


def test_the_driver_that_loses_the_race_for_a_step_stops(tmp_path):
    async def go():
        loser = World(tmp_path)
        await World(tmp_path).run(1)
        await loser.sampler.advance(0)
        await loser.sampler.filter(SamplingRound(0, 0))

    with pytest.raises(RunError, match="Another driver"):
        asyncio.run(go())


def test_an_evaluation_is_urgent_has_its_own_limits_and_is_not_run_twice(tmp_path):
    async def go():
        leaves = {"eval_pass_at_k": 4, "eval_top_p": 0.5, "eval_response_length": 999}
        world = World(tmp_path, reward=lambda n, i: 10 * (i < n), **leaves)
        rounds = [
            await evaluate(world.producer, PROMPTS, 0, (), world.config, world.folder.evaluations)
            for _ in "ab"
        ]
        assert rounds[0] == rounds[1]
        assert (rounds[0]["eval/pass_at_1"], rounds[0]["eval/pass_at_4"]) == (0.75, 0.9)
        assert [(r.urgent, r.top_p, r.max_tokens) for _, r in world.requests] == [(True, 0.5, 999)] * 10

    asyncio.run(go())


def test_an_evaluation_that_cannot_be_scored_fails_with_the_reason(tmp_path):
    async def go():
        world = World(tmp_path, reward=lambda n, i: None)
        await evaluate(world.producer, PROMPTS, 0, (), world.config, world.folder.evaluations)

    with pytest.raises(RunError, match="the judge is down"):
        asyncio.run(go())


def test_the_gate_admits_what_fits_with_urgent_requests_first():
    async def go():
        gate, entered = RequestQueue(max_tokens=100, max_samples=8), []

        async def enter(name, tokens, *needs):
            await gate.enter(lambda: tokens, *needs)
            entered.append(name)

        needs = {"huge": (500, 1, False), "a": (60, 1, False), "b": (60, 1, False), "eval": (30, 7, True)}
        tasks = [asyncio.create_task(enter(name, *need)) for name, need in needs.items()]
        for leaving, expected in [
            ((0, 0), ["huge"]),
            ((500, 1), ["eval", "a"]),
            ((30, 7), []),
            ((60, 1), ["b"]),
        ]:
            gate.leave(*leaving)
            await asyncio.sleep(0)
            assert entered == expected
            entered.clear()
        await asyncio.gather(*tasks)

    asyncio.run(go())


def test_a_sampler_that_takes_over_in_mid_step_starts_it_afresh(tmp_path):
    options = {"active_sampling": True, "reward": lambda n, i: i * (n % 2), "async_steps": 0}

    async def go():
        world = World(tmp_path / "crashed", **options)
        await world.sampler.advance(0)
        number = 5  # the flow's count of rounds runs on
        while await world.sampler.filter(SamplingRound(0, number)):
            number += 1
        return world

    def groups(world):
        return [(row["group_id"], row["status"]) for row in world.rows()]

    assert groups(asyncio.run(go())) == groups(run(tmp_path / "calm", 1, **options))


def test_what_the_rewards_remember_and_what_they_cost_survives_a_resume(tmp_path):
    class Remembering(World):
        async def score(self, prompt, completions, memory, evolve):
            times = int(memory or 0)
            return [Score(times, {"cost/judge": 1.0}, memory=str(times + evolve)), Score(-1)]

    async def go(until, **leaves):
        return await Remembering(tmp_path, async_steps=0, **leaves).run(until)

    asyncio.run(go(3))
    with pytest.raises(RunError, match=r"cost \$15\.0+, and --llm_judge_budget is \$14"):
        asyncio.run(go(8, llm_judge_budget=14))
    rows = asyncio.run(go(8)).rows()[::2]
    assert [row["reward"] for row in rows] == [row["epoch"] for row in rows]
