"""Gradients that are summed within the matrix products, against autograd's own."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from support import learning, tiny
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from grpo_core.learner.gradient_sums import GradientSum, sum_within_products
from grpo_core.learner.head import token_logprobs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(nn.Module):
    """Its layers' results are changed in place, used twice, made from constants, or never asked for."""

    def __init__(self):
        super().__init__()
        self.up, self.twice = nn.Linear(16, 32), nn.Linear(32, 32, bias=False)
        self.of_constants, self.unused, self.down = nn.Linear(8, 32), nn.Linear(8, 8), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.twice(self.twice(self.up(x).tanh_()).tanh())
        return x + self.down(hidden * self.of_constants(x.new_ones(8)))


def summing(model):
    sums = {name: GradientSum(parameter) for name, parameter in model.named_parameters()}
    sum_within_products(model)
    return sums


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda forward: forward, id="plain"),
        pytest.param(lambda forward: partial(checkpoint, forward, use_reentrant=False), id="recomputed"),
        pytest.param(partial(torch.compile, fullgraph=True), id="compiled", marks=pytest.mark.slow),
    ],
)
def test_each_block_gets_its_own_gradient_summed_over_rows(device, run):
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(), Block()).to(device, torch.bfloat16)
    exact, sums = deepcopy(blocks).double(), summing(blocks)
    first, second = (run(block.forward) for block in blocks)

    for length in (5, 9, 12):
        x = torch.randn(1, length, 16).to(device, torch.bfloat16).requires_grad_()
        second(first(x)).float().square().sum().backward()
        exact(x.double()).square().sum().backward()

    for name, parameter in exact.named_parameters():
        expected = torch.zeros_like(parameter) if "unused" in name else parameter.grad
        assert (sums[name].total() - expected).norm() <= 0.02 * expected.norm(), name
    assert all(parameter.grad is None for parameter in blocks.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_a_rows_gradient_is_not_rounded_to_bfloat16(device):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64, bias=False).to(device, torch.bfloat16)
    sums, (x, grad) = summing(layer), torch.randn(2, 256, 64).to(device, torch.bfloat16)

    layer(x.clone().requires_grad_()).backward(grad)

    torch.testing.assert_close(sums["weight"].total(), grad.float().T @ x.float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tied_head_and_its_embedding_add_to_one_sum(device):
    torch.manual_seed(0)
    embedding, tokens = nn.Embedding(64, 16).to(device, torch.bfloat16), torch.randint(64, (41,)).to(device)
    exact, sums = deepcopy(embedding).float(), summing(embedding)

    for one in (embedding, exact):
        token_logprobs(one(tokens[:-1]) / 4, one.weight, tokens[1:], 1.0)[0].sum().backward()

    assert (sums["weight"].total() - exact.weight.grad).norm() < 0.02 * exact.weight.grad.norm()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "is_known"), [("olmo_core", True), ("transformers", False)])
def test_only_known_blocks_sum_within_their_products(model_folder, one_rank, backend, is_known):
    state = learning.state(model_folder("llama"), model_dtype="bfloat16", learner_backend=backend)

    layers = [layer for layer in state.policy.blocks.modules() if isinstance(layer, nn.Linear)]
    assert {type(layer) is not nn.Linear for layer in layers} == {is_known}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"activation_memory_budget": 0.3},
        {"gradient_checkpointing_modules": ["feed_forward"]},
        {"gradient_checkpointing": True},
        {"learner_backend": "transformers", "gradient_checkpointing_modules": ["attention", "feed_forward"]},
    ],
    ids=str,
)
def test_a_models_blocks_compile_to_one_graph_and_lose_no_gradient(
    model_folder, one_rank, monkeypatch, settings
):
    def gradient():
        state = learning.state(model_folder("qwen2-tied"), model_dtype="bfloat16", **settings)
        counters.clear()
        return learning.gradient(state, tiny.samples((6, [2, 19, 4]), (3, [18, 5])))[0]

    expected = gradient()
    torch.compiler.reset()
    monkeypatch.setattr("grpo_core.learner.state._compiles", lambda *_: True)

    assert learning.relative_error(gradient(), expected) < 0.1
    assert counters["stats"]["unique_graphs"] == 1
