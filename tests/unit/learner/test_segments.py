"""Episodes of several segments: what is computed once, and what each token weighs."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import learning, tiny

from grpo_core.algorithm.loss import LossInputs, grpo_loss
from grpo_core.common.rollouts import Sample
from grpo_core.config.algorithm import LossConfig
from grpo_core.learner.attention import Visibility
from grpo_core.learner.packing import collate, pack, row_length
from grpo_core.learner.rows import quickest_rows
from grpo_core.objectives import grpo_update


def segment(prompt, response, segment_idx=0):
    tokens = np.array(response, np.int32)
    logprobs, mask = np.full(len(tokens), -3, np.float32), np.ones(len(tokens), bool)
    return Sample(0, np.array(prompt, np.int32), tokens, logprobs, mask, 1.0, segment_idx=segment_idx)


def rewritten_history(opening, seed, turns=4):
    """Each turn's reasoning is dropped from the next one's prompt, so each is a segment."""
    random, history, segments = np.random.default_rng(seed), [*opening], []
    for turn in range(turns):
        thought, answer = random.integers(3, 20, 8).tolist(), [20 + seed, *random.integers(3, 40, 9)]
        segments.append(segment(history, thought + answer[:2], turn))
        history = history + answer
    return segments


def tokens_in(rows):
    return sum(map(row_length, rows))


FEW_TOKENS = st.lists(st.integers(1, 2), min_size=1, max_size=8)


@given(
    st.lists(st.tuples(FEW_TOKENS, FEW_TOKENS), min_size=1, max_size=10),
    st.integers(15, 60),
    st.sampled_from([len, tokens_in]),
)
def test_each_target_is_predicted_from_just_its_own_context(pairs, capacity, cost):
    seen = []
    for row in pack([segment(*pair) for pair in pairs], capacity, share_prompts=True, cost=cost):
        assert row_length(row) <= capacity
        packed = collate(row, row_length(row))
        sees_SS = Visibility.of(packed, None).dense()
        for predictor, target in zip(packed.predictors_T, packed.targets_T, strict=True):
            visible_S = sees_SS[predictor]
            assert packed.positions_S[visible_S].tolist() == list(range(visible_S.sum()))
            seen.append([*packed.tokens_S[visible_S].tolist(), int(target)])

    expected = [prompt + response[: end + 1] for prompt, response in pairs for end in range(len(response))]
    assert sorted(seen) == sorted(expected)


def test_an_episodes_history_is_computed_once_however_many_segments_share_it():
    opening = [1, 2, 3]
    samples = [one for seed in range(3) for one in rewritten_history(opening, seed)]

    (row,) = pack(samples, 1000, share_prompts=True)

    history, responses = 3 * 10, 4 * 9
    assert row_length(row) <= 3 * (len(opening) + history + responses)


def test_a_long_opening_is_computed_once_for_the_group():
    samples = [one for seed in range(3) for one in rewritten_history([5] * 200, seed, turns=2)]
    (row,) = pack(samples, 1000, share_prompts=True)
    assert row_length(row) < 2 * 200


@pytest.mark.parametrize("denominator", ["token", "sample"])
@pytest.mark.parametrize("loss_fn", ["dapo", "cispo", "gspo", "rloo", "custom"])
def test_on_policy_a_loss_has_the_same_gradient_however_an_episode_is_cut(loss_fn, denominator):
    def custom(sample):
        return -sample.advantage * sample.new_logprobs / sample.episode_tokens

    def gradient(sample_T):
        new_T = torch.linspace(-3, -1, 7, requires_grad=True)
        advantages_T, lengths_T = torch.tensor([2.0] * 5 + [-1.0] * 2), torch.tensor([5] * 5 + [2] * 2)
        old_T = new_T.detach()
        inputs = LossInputs(new_T, old_T, old_T, None, advantages_T, torch.tensor(sample_T), lengths_T)
        config = LossConfig(loss_fn=loss_fn.replace("custom", "dapo"), loss_denominator=denominator)
        grpo_loss(inputs, 2, config, custom if loss_fn == "custom" else None).value.backward()
        return new_T.grad

    torch.testing.assert_close(gradient([0, 1, 1, 1, 2, 3, 3]), gradient([0, 0, 0, 0, 0, 1, 1]))


@pytest.mark.usefixtures("one_rank")
def test_segments_behind_a_shared_prefix_keep_their_sliding_window(model_folder):
    samples = [
        replace(one, advantage=seed - 0.5) for seed in (0, 1) for one in rewritten_history([1, 2], seed)
    ]
    got, _ = learning.gradient(state := learning.state(model_folder("olmo3-sliding")), samples)
    expected = learning.plain_gradient(tiny.model("olmo3-sliding"), samples, state.config)
    assert learning.relative_error(got, expected) < 1e-5


@pytest.mark.usefixtures("one_rank")
def test_an_episode_is_never_split_between_minibatches(model_folder, monkeypatch):
    sizes = []

    def counted(state, samples, capacity):
        sizes.append(len(samples))
        return quickest_rows(state, samples, capacity)

    monkeypatch.setattr(grpo_update, "quickest_rows", counted)
    samples = [*rewritten_history([1], 0, turns=5), *rewritten_history([1], 1, turns=1)]
    learning.gradient(learning.state(model_folder("llama"), num_mini_batches=2), samples)
    assert sizes == [5, 1]


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("group", "ranks", "rows", "prompts"),
    [
        ((1024, [256] * 16), 1, 8, 16),  # splitting would save two rows, and repeat four long prompts
        ((64, [320] * 16), 1, 6, 21),  # short ones are worth repeating
        ((1024, [256] * 16), 6, 6, 20),  # or four ranks would wait for the other two
    ],
)
def test_groups_are_split_between_rows_only_where_that_is_quicker(model_folder, group, ranks, rows, prompts):
    state = learning.state(model_folder("llama"))
    with patch("torch.distributed.get_world_size", return_value=ranks):
        chosen = quickest_rows(state, tiny.samples(*[group] * 16), 14_848)
    assert (len(chosen), sum(map(len, chosen))) == (rows, prompts)
