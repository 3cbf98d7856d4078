"""The OLMo-core policy against transformers, and the parts of its fast path."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.policies import load, packed_logprobs
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_core.learner import head
from grpo_core.learner.attention import Visibility
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import check_round_trip, gather_weights
from grpo_core.learner.packing import collate, pack, row_length, rows_of_rank
from grpo_core.models.source import ModelSource

pytestmark = pytest.mark.slow

SAMPLES = tiny.samples((9, [1, 14, 5]), (2, [20, 3]), (1, [8]))
GROUPS = st.lists(
    st.tuples(st.integers(1, 150), st.lists(st.integers(1, 200), min_size=1, max_size=5)),
    min_size=1,
    max_size=5,
)


def gap_to_transformers(policy, variant, **packing):
    model = tiny.model(variant)
    expected = torch.cat([tiny.logprobs(model, s.prompt_P, s.response_T, 0.7) for s in SAMPLES])
    assert expected.std() > 2, "flat logits would hide any bug"
    return (torch.cat(packed_logprobs(policy, SAMPLES, **packing)) - expected).abs().max()


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logprobs_equal_transformers(model_folder, variant):
    policy = load(model_folder(variant))
    assert gap_to_transformers(policy, variant, share=True, padding=5) < 1e-4
    assert gap_to_transformers(policy, variant, share=False) < 1e-4


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_weights_come_back_bit_for_bit(model_folder, variant):
    check_round_trip(ModelSource(model_folder(variant)))
    weights = dict(gather_weights(load(model_folder(variant)), torch.float32))
    torch.testing.assert_close(weights, dict(tiny.model(variant).named_parameters()), rtol=0, atol=0)


def test_the_comparison_notices_one_wrong_layer_or_a_lost_window(model_folder):
    policy = load(model_folder("olmo3-sliding"))
    policy.blocks["1"].attention.k_norm.weight.data.fill_(1)
    assert gap_to_transformers(policy, "olmo3-sliding") > 0.05

    policy = load(model_folder("olmo3-sliding"))
    policy.windows["sliding_attention"] += 1
    assert gap_to_transformers(policy, "olmo3-sliding") > 0.05


@pytest.mark.parametrize("share", [True, False])
def test_samples_in_a_row_do_not_see_each_other(model_folder, share):
    policy = load(model_folder("llama"))
    a, sibling, stranger = tiny.samples((5, [12, 6]), (4, [7]))
    changed = replace(a, response_T=a.response_T[::-1].copy())

    before = packed_logprobs(policy, [a, sibling, stranger], share)[1:]
    torch.testing.assert_close(packed_logprobs(policy, [changed, sibling, stranger], share)[1:], before)
    alone = [packed_logprobs(policy, [sample])[0] for sample in (sibling, stranger)]
    torch.testing.assert_close(alone, before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "llama-tied"])
def test_eos_that_is_also_the_pad_token_gets_transformers_logprob_and_gradient(model_folder, variant):
    policy, model = load(model_folder(variant)), tiny.model(variant)
    (sample,) = tiny.samples((4, [3]))
    sample.prompt_P[1] = sample.response_T[-1] = tiny.EOS

    (logprobs,) = packed_logprobs(policy, [sample], padding=3)
    logprobs[-1].backward()

    expected = tiny.logprobs(model, sample.prompt_P, sample.response_T, 0.7)
    expected[-1].backward()
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    embeddings = policy.embeddings.weight.grad, model.get_input_embeddings().weight.grad
    torch.testing.assert_close(*embeddings, atol=1e-3, rtol=1e-3)
    assert policy.lm_head.w_out.weight.grad[tiny.EOS].norm() > 0


@given(GROUPS, st.integers(350, 900), st.booleans(), st.integers(1, 4))
def test_packing_places_every_sample_once_and_gives_ranks_equal_turns(groups, capacity, share, world_size):
    samples = tiny.samples(*groups)
    rows = pack(samples, capacity, share)
    by_rank = [rows_of_rank(rows, rank, world_size) for rank in range(world_size)]

    blocks = [block for own in by_rank for row in own for block in row]
    assert sorted(id(sample) for block in blocks for sample in block) == sorted(map(id, samples))
    assert all(len({sample.group_id for sample in block}) == 1 for block in blocks)
    assert all(row_length(row) <= capacity for row in rows)
    assert len({len(own) for own in by_rank}) == 1


@given(GROUPS, st.sampled_from([None, 1, 100, 300]))
def test_the_tiled_mask_skips_exactly_the_tiles_that_torch_would(groups, window):
    row = pack(tiny.samples(*groups), 768, share_prompts=True)[0]
    visibility = Visibility.of(collate(row, 768), window)

    ours = visibility.tiled().block_mask(768)
    torchs = create_block_mask(ours.mask_mod, None, None, 768, 768, device="cpu")

    for kind, part in itertools.product(("kv", "full_kv", "q", "full_q"), ("num_blocks", "indices")):
        field = f"{kind}_{part}"
        assert torch.equal(getattr(ours, field), getattr(torchs, field)), field


@pytest.mark.parametrize("keep", [False, True])
def test_the_chunked_head_equals_a_plain_softmax(monkeypatch, keep):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(300, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, upstream = torch.randint(50, (300,)), torch.randn(300)

    logprobs, entropy = head.token_logprobs(hidden, weight, targets, 0.6, with_entropy=True, keep=keep)

    plain = torch.distributions.Categorical(logits=hidden @ weight.T / 0.6)
    torch.testing.assert_close(
        (logprobs, entropy), (plain.log_prob(targets), plain.entropy()), atol=1e-4, rtol=0
    )
    gradients = [
        torch.autograd.grad(x, (hidden, weight), upstream) for x in (logprobs, plain.log_prob(targets))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


class LargestLogits(TorchDispatchMode):
    """The most tokens in any tensor that spans the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.tokens = vocabulary, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.vocabulary,):
            self.tokens = max(self.tokens, int(np.prod(result.shape[:-1])))
        return result


@pytest.mark.parametrize(("prompt", "response", "most_tokens"), [(2000, 16, 16), (16, 300, 128)])
def test_logits_exist_only_for_a_chunk_of_response_tokens(model_folder, prompt, response, most_tokens):
    config = ModelSource(model_folder("llama")).hf_config()
    config.update({"vocab_size": 150_000, "hidden_size": 8, "num_hidden_layers": 1})
    policy = OlmoPolicy(config)
    policy.init_weights(device=torch.device("cpu"))
    for parameter in policy.parameters():
        parameter.data.fill_(0.01)

    with LargestLogits(150_000) as largest:
        packed_logprobs(policy, tiny.samples((prompt, [response])))[0].sum().backward()

    assert largest.tokens == most_tokens
