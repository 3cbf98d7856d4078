"""Spending less on groups that tie: `skip_tied_prompts`."""

import asyncio
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.groups import filtered
from support.sampling import PROMPTS, World

from grpo_core import RunError
from grpo_core.common.errors import TaskSolved
from grpo_core.common.rollouts import Score, Slot
from grpo_core.data.order import PromptOrder, epoch_order
from grpo_core.sampling.skipping import RESTS, TieHistory
from grpo_core.store.log import Footer
from grpo_core.store.schema import to_groups

STEPS, SIZE = 12, len(PROMPTS)
FOURS = {"num_samples_per_prompt_rollout": 4, "total_episodes": 3 * 4 * STEPS}
SKIPPING = FOURS | {"skip_tied_prompts": True, "async_steps": 0}
KINDS = {
    "differs": lambda index, version: index,
    "hard": lambda index, version: 0,
    "easy": lambda index, version: 10,
    "is learnt": lambda index, version: index * (version > 3),
    "is mastered": lambda index, version: 10 if version > 3 else index,
}
kinds = st.lists(st.sampled_from(list(KINDS)), min_size=SIZE - 1, max_size=SIZE - 1)
ways = st.sampled_from([SKIPPING, SKIPPING | {"active_sampling": True}])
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
        assert len(group.scores) == 4
        ties[group.slot.position] += [(step, group.slot.epoch)] * (len(set(group.rewards_G)) == 1)
    for step, one in skips:  # so none is skipped for longer than this without being drawn
        assert any(at < step and 0 < one.epoch - epoch <= max(RESTS) for at, epoch in ties[one.position])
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


@pytest.mark.parametrize(("reward", "ending"), [(0, RunError), (10, TaskSolved)])
def test_a_run_ends_when_everything_ties(tmp_path, reward, ending):
    run(tmp_path, 4, lambda n, i: 10 * (i % 2) if n > 4 else reward, **SKIPPING)

    with pytest.raises(ending, match="solved" if reward else "same reward, mostly 0"):
        run(tmp_path, STEPS, lambda n, i: reward, **SKIPPING)


def test_a_task_does_not_pass_for_solved_while_its_hard_prompts_rest(tmp_path):
    options = SKIPPING | {
        "num_unique_prompts_rollout": SIZE,
        "total_episodes": 10**4,
        "max_resample_factor": 1,
    }
    run(tmp_path, 3, lambda n, i: 10 * (i % 2) * (n > 2), **options)

    with pytest.raises(RunError, match="mostly 10"):
        run(tmp_path, 4, lambda n, i: 10 * (n > 2), **options)
