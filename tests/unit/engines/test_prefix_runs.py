"""The plan behind grouped decoding: whatever the batch, prefix and suffix cover each request's keys once."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_core.engines.vllm.prefix_runs import MAX_RUN, find_prefix_runs

BLOCK, WIDTH = 4, 16
# A group: its prompt's own blocks, and the further tokens of each of its samples.
GROUPS = st.lists(
    st.tuples(st.integers(0, 5), st.lists(st.integers(1, 20), min_size=1, max_size=40)),
    min_size=1,
    max_size=4,
)


def plan(groups, system_blocks=0, padding=0, shuffle=None):
    fresh = itertools.count(1)
    system, requests = list(itertools.islice(fresh, system_blocks)), []
    for prompt_blocks, lengths in groups:
        prompt = system + list(itertools.islice(fresh, prompt_blocks))
        for length in lengths:
            blocks = prompt + list(itertools.islice(fresh, -(-length // BLOCK)))
            requests.append((blocks + [0] * (WIDTH - len(blocks)), len(prompt) * BLOCK + length))
    if shuffle:
        shuffle(requests)
    table, lengths = (
        torch.tensor(x).int() for x in zip(*requests, *[(requests[-1][0], 0)] * padding, strict=True)
    )
    starts = torch.arange(len(table) + 1).clamp(max=len(requests)).int()
    return requests, find_prefix_runs(table, lengths, starts, BLOCK)


def slots(blocks, length):
    return [(int(blocks[token // BLOCK]), token % BLOCK) for token in range(length)]


@given(GROUPS, st.integers(0, 3), st.integers(0, 5), st.none() | st.randoms(use_true_random=False))
def test_each_query_sees_each_of_its_keys_exactly_once(groups, system_blocks, padding, random):
    requests, runs = plan(groups, system_blocks, padding, random and random.shuffle)

    spans = list(itertools.pairwise(runs.query_starts.tolist()))
    assert [query for span in spans for query in range(*span)] == list(range(len(requests)))
    assert max(end - start for start, end in spans) <= MAX_RUN
    assert {part.dtype for part in runs} == {torch.int32}
    for run, span in enumerate(spans):
        for query in range(*span):
            prefix = slots(runs.prefix_table_BW[run], runs.prefix_lengths_B[run])
            suffix = slots(runs.suffix_table_BW[query], runs.suffix_lengths_B[query])
            assert suffix
            assert prefix + suffix == slots(*requests[query])


def test_groups_that_share_a_system_prompt_each_keep_their_whole_prompt():
    _, runs = plan([(5, [3, 9, 1]), (2, [7, 7]), (4, [2])], system_blocks=1)
    assert runs.query_starts.tolist() == [0, 3, 5, 6, 6, 6, 6]
    assert runs.prefix_lengths_B[:3].tolist() == [6 * BLOCK, 3 * BLOCK, 0]
