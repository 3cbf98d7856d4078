"""The plan behind grouped decoding: whatever the batch, its pieces cover each request's keys once."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_core.engines.vllm.decode_pieces import PIECE_UNIT, cut_pieces

BLOCK, WIDTH = 64, 16
# A group: its prompt's own blocks, and the further tokens of each of its samples.
GROUPS = st.lists(
    st.tuples(st.integers(0, 5), st.lists(st.integers(1, 300), min_size=1, max_size=12)),
    min_size=1,
    max_size=4,
)


def plan(groups, system_blocks=0, padding=0, shuffle=None, longest_run=8, about=1):
    fresh = itertools.count(1)
    system, requests = list(itertools.islice(fresh, system_blocks)), []
    for prompt_blocks, lengths in groups:
        prompt = system + list(itertools.islice(fresh, prompt_blocks))
        for length in lengths:
            blocks = prompt + list(itertools.islice(fresh, -(-length // BLOCK)))
            requests.append((blocks + [0] * (WIDTH - len(blocks)), len(prompt) * BLOCK + length))
    if shuffle:
        shuffle(requests)
    requests += [(requests[-1][0], 0)] * padding
    table, lengths = (torch.tensor(x).int() for x in zip(*requests, strict=True))
    return requests, *(part.tolist() for part in cut_pieces(table, lengths, BLOCK, longest_run, about))


def slots(blocks, start, end):
    return [(blocks[token // BLOCK], token % BLOCK) for token in range(start, end)]


@given(
    GROUPS,
    st.integers(0, 3),
    st.integers(0, 5),
    st.none() | st.randoms(use_true_random=False),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([1, 10, 1000]),
)
def test_each_query_sees_each_of_its_keys_exactly_once(groups, system, padding, random, longest_run, about):
    requests, work, parts = plan(groups, system, padding, random and random.shuffle, longest_run, about)

    for request, (place, first_of_prefix, in_prefix, first_of_rest, in_rest) in enumerate(parts):
        prefix, rest = work[first_of_prefix:][:in_prefix], work[first_of_rest:][:in_rest]
        assert all(first + place == request and place < served <= longest_run for first, served, *_ in prefix)
        assert all((first, served) == (request, 1) for first, served, *_ in rest)
        assert all(start < end for *_, start, end in prefix + rest)
        seen = [slots(requests[first][0], start, end) for first, _, start, end in prefix + rest]
        assert [*itertools.chain(*seen)] == slots(requests[request][0], 0, requests[request][1])
    read = sum(served * max(end - start, 0) for _, served, start, end in work)
    assert read == sum(length for _, length in requests)


def test_groups_that_share_a_system_prompt_each_keep_their_whole_prompt():
    _, work, _ = plan([(5, [3, 9, 1]), (2, [7, 7]), (4, [2])], system_blocks=1)
    assert work[:3] == [[0, 3, 0, 6 * BLOCK], [3, 2, 0, 3 * BLOCK], [0, 1, 6 * BLOCK, 6 * BLOCK + 3]]


def test_a_lone_long_sample_is_cut_up_to_fill_the_gpu():
    _, work, _ = plan([(10, [BLOCK * 2])], about=1000)
    assert [end - start for *_, start, end in work if start < end] == [PIECE_UNIT] * 6
