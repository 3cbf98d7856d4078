"""Spending less on groups that tie: `skip_tied_prompts` and `pilot_samples`."""

import asyncio
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agents import Theatre
from support.episodes import END, Stage, chat_tokenizer, outputs, own_folder  # noqa: F401
from support.groups import filtered
from support.sampling import PROMPTS, World

from grpo_core import RunConfig, RunError
from grpo_core.common.errors import TaskSolved
from grpo_core.common.rollouts import Prompt, Score, Slot
from grpo_core.data.order import PromptOrder, epoch_order
from grpo_core.engines.interface import Request
from grpo_core.sampling.pilot import start_with_pilot
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import SamplingRound
from grpo_core.sampling.skipping import RESTS, TieHistory
from grpo_core.store.log import Footer
from grpo_core.store.schema import to_groups

STEPS, SIZE = 12, len(PROMPTS)
FOURS = {"num_samples_per_prompt_rollout": 4, "total_episodes": 3 * 4 * STEPS}
SKIPPING = FOURS | {"skip_tied_prompts": True, "async_steps": 0}
PILOTS = FOURS | {"pilot_samples": 2, "active_sampling": True}
KINDS = {
    "differs": lambda index, version: index,
    "hard": lambda index, version: 0,
    "easy": lambda index, version: 10,
    "differs after the pilot": lambda index, version: index // 2,
    "is learnt": lambda index, version: index * (version > 3),
    "is mastered": lambda index, version: 10 if version > 3 else index,
}
kinds = st.lists(st.sampled_from(list(KINDS)), min_size=SIZE - 1, max_size=SIZE - 1)
ways = st.sampled_from([SKIPPING, SKIPPING | {"active_sampling": True}, PILOTS, SKIPPING | PILOTS])
crashes = st.lists(st.integers(0, STEPS), max_size=3)


def run(url, until, reward, kind=World, repeat=1, early=False, **options):
    async def go():
        return await kind(url, reward, **options).run(until, repeat, early)

    return asyncio.run(go())


def run_through_crashes(url, kinds, crashes, **options):
    class Changing(World):
        async def score(self, prompt, completions, memory, evolve):
            reward = KINDS[[*kinds, "differs"][prompt.tokens_P[0]]]
            return [Score(reward(i, one.policy_versions_T[0])) for i, one in enumerate(completions)]

    return [run(url, until, None, Changing, **options) for until in (*sorted(crashes), STEPS)][-1]


def stored_groups(world):
    log = world.folder.rollouts
    return [(step, one.group) for step in log.steps() for one in to_groups(log.read(step)[0])]


@pytest.mark.slow
@settings(max_examples=12)
@given(ways, kinds, crashes, st.integers(0, 3), st.integers(1, 2), st.integers(0, 99))
def test_each_turn_is_stored_or_recorded_as_skipped_and_every_prompt_comes_back(
    way, kinds, crashes, lag, repeat, seed
):
    options = way | {"async_steps": lag, "seed": seed, "repeat": repeat, "early": lag > 0 and seed % 2}
    with tempfile.TemporaryDirectory() as url:
        world = run_through_crashes(url, kinds, crashes, **options)
        groups, footers = stored_groups(world), world.folder.rollouts.footers()

    def slot(turn):
        return Slot(turn // SIZE, epoch_order(SIZE, seed, turn // SIZE)[turn % SIZE])

    skips = [(step, slot(turn)) for step, footer in enumerate(footers) for turn in footer.skipped]
    turns = [*(one.slot for _, one in groups), *(one for _, one in skips), *map(slot, footers[-1].deferred)]
    assert Counter(turns) == Counter(map(slot, range(footers[-1].cursor)))
    assert sum(footer.metrics.get("batch/skipped_prompts", 0) for footer in footers) == len(skips)
    ties = defaultdict(list)
    for step, group in groups:
        assert 0 <= step - group.oldest_version <= lag
        is_stopped = "pilot_samples" in way and group.rewards_G[0] == group.rewards_G[1]
        assert len(group.scores) == (2 if is_stopped else 4)
        ties[group.slot.position] += [(step, group.slot.epoch)] * (len(set(group.rewards_G)) == 1)
    for step, one in skips:  # so none is skipped for longer than this without being drawn
        assert any(at < step and 0 < one.epoch - epoch <= max(RESTS) for at, epoch in ties[one.position])
    stopped = sum(len(group.scores) == 2 for _, group in groups)
    assert sum(footer.metrics.get("batch/tied_pilots", 0) for footer in footers) == stopped
    if not crashes:
        assert sum(request.samples for _, request in world.requests) == sum(len(g.scores) for _, g in groups)


@pytest.mark.slow
@settings(max_examples=5)
@given(ways, kinds, crashes.filter(bool))
def test_a_synchronous_run_makes_the_same_choices_however_it_is_interrupted(way, kinds, crashes):
    def choices(crashes):
        with tempfile.TemporaryDirectory() as url:
            world = run_through_crashes(
                url, kinds, crashes, **way | {"async_steps": 0, "deterministic": True}
            )
            groups = [(step, group.slot, list(group.rewards_G)) for step, group in stored_groups(world)]
            footers = world.folder.rollouts.footers()
        return groups, [
            (one.cursor, one.skipped, one.ties, one.metrics["unfiltered_scores"]) for one in footers
        ]

    assert choices(crashes) == choices([])


def test_rests_grow_while_a_prompt_ties_and_start_afresh_once_it_has_differed():
    history, order, epochs = TieHistory((), ""), PromptOrder(1, seed=0), []
    for rewards in [*[[0, 0]] * 4, [0, 1], [1, 1], [0, 1], [0, 1]]:
        _, slot = history.next_prompt(order)
        epochs.append(slot.epoch)
        history.learn(Footer({}, {}, ties=history.changes([replace(filtered(rewards).group, slot=slot)], 1)))
    assert epochs == [0, 2, 6, 14, 22, 23, 25, 26]


def test_the_history_is_of_one_mixture_and_leaves_out_groups_that_could_not_be_scored(tmp_path):
    rewards = {0: [0, 0, 0, 0], 1: [0, None, None, None], 2: [3, 3, None, None]}
    world = run(tmp_path, 4, lambda n, i: rewards.get(n, range(4))[i], **SKIPPING, max_error_share=1)
    footers = world.folder.rollouts.footers()

    assert {tie.position: tie.reward for footer in footers for tie in footer.ties} == {0: 0, 2: 3}
    ((_, group),) = [pair for pair in stored_groups(world) if pair[1].slot == Slot(0, 0)]
    histories = (TieHistory(footers, mixture) for mixture in (footers[0].mixture, "another"))
    assert [history.changes([group], 10)[0].streak for history in histories] == [2, 1]


def test_without_the_setting_nothing_is_skipped_even_after_it_was_on(tmp_path):
    run(tmp_path, 3, lambda n, i: i * (n > 4), **SKIPPING)
    world = run(tmp_path, 8, lambda n, i: i * (n > 4), **SKIPPING | {"skip_tied_prompts": False})

    later = world.folder.rollouts.footers()[3:]
    assert not any(one.skipped or one.ties or "batch/skipped_prompts" in one.metrics for one in later)


def test_the_mean_reward_does_not_fall_when_solved_prompts_are_skipped(tmp_path):
    options = SKIPPING | {"num_unique_prompts_rollout": SIZE, "total_episodes": 10**4}
    footers = run(
        tmp_path, 2, lambda n, i: 10 if n < 5 else 10 * (i == 0), **options
    ).folder.rollouts.footers()

    first, second = (footer.metrics for footer in footers)
    assert (first["unfiltered_scores"], first["batch/skipped_prompts"]) == (6.25, 0)
    drawn, skipped = second["batch/drawn_scores"], second["batch/skipped_prompts"]
    assert skipped == 5 and drawn < 6.25
    assert second["unfiltered_scores"] == pytest.approx((SIZE * drawn + 5 * 10) / (SIZE + 5))


def test_the_mean_reward_gives_a_stopped_pilot_the_weight_of_a_whole_group(tmp_path):
    world = run(tmp_path, 1, lambda n, i: 10 if n < 5 else 10 * (i % 2), **PILOTS)

    means = [group.rewards_G.mean() for _, group in stored_groups(world)]
    assert len(set(means)) == 2
    assert world.folder.rollouts.footer(0).metrics["unfiltered_scores"] == pytest.approx(np.mean(means))


@pytest.mark.parametrize("way", [SKIPPING, SKIPPING | PILOTS], ids=["skipping", "both"])
@pytest.mark.parametrize(("reward", "ending"), [(0, RunError), (10, TaskSolved)])
def test_a_run_ends_when_everything_ties(tmp_path, way, reward, ending):
    run(tmp_path, 4, lambda n, i: 10 * (i % 2) if n > 4 else reward, **way)

    with pytest.raises(ending, match="solved" if reward else "same reward, mostly 0"):
        run(tmp_path, STEPS, lambda n, i: reward, **way)


def test_a_task_does_not_pass_for_solved_while_its_hard_prompts_rest(tmp_path):
    options = SKIPPING | {
        "num_unique_prompts_rollout": SIZE,
        "total_episodes": 10**4,
        "max_resample_factor": 1,
    }
    run(tmp_path, 3, lambda n, i: 10 * (i % 2) * (n > 2), **options)

    with pytest.raises(RunError, match="mostly 10"):
        run(tmp_path, 4, lambda n, i: 10 * (n > 2), **options)


def test_a_finished_group_is_judged_as_a_whole_and_both_scorings_are_paid_for(tmp_path):
    class Ranking(World):
        async def score(self, prompt, completions, memory, evolve):
            count = len(completions)
            return [Score(i / count, {"cost/judge": 1.0}, memory=f"{memory} {count}") for i in range(count)]

    world = run(tmp_path, 1, None, Ranking, **PILOTS, async_steps=0)

    footer = world.folder.rollouts.footer(0)
    assert [row["reward"] for row in world.rows()] == [0, 0.25, 0.5, 0.75] * 3
    assert footer.metrics["cost/total"] == world.producer.dollars == 3 * (2 + 4)
    assert set(footer.memories.values()) == {"None 4"}
    seeds = [(*request.seed, i) for _, request in world.requests for i in range(request.samples)]
    assert len(set(seeds)) == len(seeds) == 3 * 4


def test_a_pilot_that_could_not_be_scored_is_no_tie(tmp_path):
    world = run(tmp_path, 1, lambda n, i: [None, 0, 0, 1][i], **PILOTS)
    assert [row["status"] for row in world.rows()] == ["error", "trained", "trained", "trained"] * 3


def test_a_failure_in_the_rest_of_a_group_reaches_the_step(tmp_path):
    class Failing(World):
        def engine(self, index):
            generate = super().engine(index)

            async def only_pilots(request):
                if request.urgent:
                    raise RunError("the engine refused")
                return await generate(request)

            return only_pilots

    async def go():
        world = Failing(tmp_path, **PILOTS)
        await world.sampler.advance(0)
        await asyncio.wait_for(world.sampler.generate(SamplingRound(0, 0)), 60)

    with pytest.raises(RunError, match="the engine refused"):
        asyncio.run(go())


async def piloted(rollout, generate, prompt, request):
    async def score(prompt, completions, memory, evolve):
        return [Score(float(index)) for index in range(len(completions))]

    producer = GroupProducer([generate], score, rollout=rollout, groups_per_engine=1)
    return await start_with_pilot(producer, 2, Slot(0, 0), prompt, request, None).scored


def test_each_episode_with_tools_has_seeds_of_its_own():
    stage, seeds = Stage("def echo(text: str): return text", tools=["mine.py:echo"]), []

    async def generate(request):
        seeds.extend((*request.seed, index) for index in range(request.samples))
        text = "<echo>x</echo>" if len(request.prompt_P) == len(stage.prompts[0].tokens_P) else END
        return await stage.policy(*[[text]] * request.samples)(replace(request, seed=(7,)))

    group = stage.run(lambda runner: piloted(runner.rollout, generate, stage.prompts[0], stage.request(5)))

    assert list(map(outputs, group.completions)) == [["x"]] * 5
    assert len(set(seeds)) == len(seeds) == 2 * 5


@pytest.mark.slow
@pytest.mark.long
def test_an_agent_plays_the_pilot_and_the_rest(tmp_path):
    code = "async def greet(row, client):\n    return len((await ask(client, user('hi'))).content)"
    prompt = Prompt("id", np.empty(0, np.int32), (), ())
    with closing(Theatre(tmp_path, code, chat_tokenizer(), "greet")) as theatre:
        request = Request(prompt.tokens_P, 5, 20, stop_token_ids=(theatre.tokenizer.eos_token_id,))
        group = theatre.run(piloted(theatre.runner.rollout, theatre.saying("abc"), prompt, request))
    assert [one.agent.reward for one in group.completions] == [3] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pilot_samples": 1}, "greater than or equal to 2"),
        ({"pilot_samples": 4}, "pilot_samples must be fewer than num_samples_per_prompt_rollout"),
        ({"active_sampling": False}, "pilot_samples needs active_sampling"),
    ],
)
def test_pilots_that_could_not_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        RunConfig().with_settings(PILOTS | options)
