"""What leaves the GPU, or is recomputed, changes no weight. 8-bit moments change them a little."""

from dataclasses import replace

import pytest
import torch
from support import learning, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from grpo_core.learner import adamw, optimizer
from grpo_core.learner.adamw import AdamW, AdamW8bit
from grpo_core.learner.muon import Muon
from grpo_core.learner.optimizer import Optimizer
from grpo_core.learner.sharded_tensors import local
from grpo_core.learner.shards import load_shards, save_shards
from grpo_core.learner.state import TrainState
from grpo_core.models.source import ModelSource
from grpo_core.objectives.grpo_update import train_step
from grpo_core.planning.memory import Way

SAMPLES = tiny.samples((6, [2, 19, 4]), (3, [18, 5]))
SMALL = {"max_prompt_token_length": 6, "response_length": 19, "pack_length": 30, "learning_rate": 1e-3}
SMALL |= {"model_dtype": "bfloat16", "weight_decay": 0.1, "max_grad_norm": 0.01, "compile_model": False}
MOVING_REFERENCE = {"load_ref_policy": True, "beta": 0.1, "ref_policy_update_freq": 1}
DEVICES = [learning.CPU, pytest.param(torch.device("cuda:0"), marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """So that a tiny matrix is updated in pieces, as a large one is."""
    for module in (optimizer, adamw):
        monkeypatch.setattr(module, "STAGED_VALUES", 2048)


@pytest.fixture
def repeatable(monkeypatch):
    """A GPU's backward pass otherwise adds in any order."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    with torch.compiler.set_stance("force_eager"):
        yield
    torch.use_deterministic_algorithms(False)


def state_with(folder, device, settings, way=None, **rows):
    config, source = learning.config(**SMALL, attention_backend="sdpa", **settings), ModelSource(folder)
    planned = learning.plan_for(config, source, device)
    planned = replace(planned, way=way or Way(), rows=replace(planned.rows, **rows))
    return TrainState(config, source, device, planned)


def trained(state, *steps):
    for step in steps:
        with state.on_device():
            train_step(state, SAMPLES, step, state.config)
    return learning.masters(state), {n: w.cpu() for n, w in learning.weights(state.policy).items()}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(
    "settings",
    [MOVING_REFERENCE, {"use_peft": True}, {"optimizer_type": "muon"}, {"optimizer_type": "adamw_8bit"}],
    ids=str,
)
def test_the_leanest_way_gives_the_same_weights_and_shares_checkpoints(
    model_folder, one_rank, repeatable, tmp_path, device, settings
):
    folder, everything = model_folder("qwen2-tied"), Way(True, True, True)
    plain = state_with(folder, device, settings)
    lean = state_with(folder, device, settings, everything, share_kept=0.5, offloads_inputs=True)
    start = learning.masters(plain)

    torch.testing.assert_close(trained(lean, 0, 1)[0], trained(plain, 0, 1)[0], rtol=0, atol=0)
    lean.save(str(tmp_path))
    resumed = state_with(folder, device, settings)
    resumed.load(str(tmp_path))

    torch.testing.assert_close(trained(resumed, 2), after := trained(plain, 2), rtol=0, atol=0)
    assert all(not torch.equal(after[0][name], start[name]) for name in start if "bias" not in name)
    if device.type == "cuda":
        assert not any(tensor.is_cuda for tensor in lean.optimizer.state_dict().values())
        assert not any(p.is_cuda for p in lean.policy.parameters() if not p.requires_grad)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [AdamW(), AdamW8bit(), Muon(torch.bfloat16)], ids=["adamw", "8bit", "muon"])
def test_copies_that_overlap_the_update_leave_it_as_it_is(one_rank, monkeypatch, rule):
    """Large enough that a copy is still under way when the next batch begins."""
    for module in (optimizer, adamw):
        monkeypatch.setattr(module, "STAGED_VALUES", 2**22)

    def after_three_steps(on_host):
        torch.manual_seed(0)
        weights = {
            name: torch.nn.Parameter(torch.zeros(4096, 2048, device="cuda").bfloat16()) for name in "abcde"
        }
        one = Optimizer(weights, dict.fromkeys(weights, rule), on_host)
        for _ in range(3):
            for weight in weights.values():
                weight.backward(torch.randn_like(weight))
            one.step(1e-3, 0.1)
            one.zero_grad()
        return [
            tensor.detach().cpu()
            for part in (weights, one.masters, one.state_dict())
            for tensor in part.values()
        ]

    torch.testing.assert_close(after_three_steps(True), after_three_steps(False), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_shards_moments_are_kept_on_the_host_and_in_checkpoints(one_rank, tmp_path):
    mesh = init_device_mesh("cuda", (1,))

    def stepped(on_host):
        ones = distribute_tensor(torch.ones(64, 256), mesh, [Shard(0)], src_data_rank=None)
        weight = torch.nn.Parameter(ones.clone())
        weight.grad, one = ones * 3, Optimizer({"w": weight}, {"w": AdamW8bit()}, on_host)
        one.step(1e-3, 0)
        return one.state_dict()

    on_host, on_gpu = stepped(True), stepped(False)
    assert all(local(tensor).is_pinned() for tensor in on_host.values() if tensor.ndim)
    save_shards(on_host, str(tmp_path))
    loaded = {name: tensor * 0 for name, tensor in on_gpu.items()}
    load_shards(loaded, str(tmp_path))
    assert all(torch.equal(local(loaded[name]), local(tensor)) for name, tensor in on_gpu.items())


def test_a_shorter_row_keeps_more_blocks(model_folder, one_rank):
    state = state_with(model_folder("llama"), learning.CPU, {}, tokens=100, share_kept=0.25)
    runner = state.policy.block_runner

    def recomputed(tokens):
        runner.expect(tokens)
        return max(runner._recomputed, 0)

    assert [recomputed(tokens) for tokens in (100, 50, 25)] == [2, 1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_8_bit_moments_follow_adamw_over_many_small_steps(seed):
    """Columns differ in size by a hundred times, and the gradients shrink tenfold on the way."""
    random = torch.Generator().manual_seed(seed)
    sizes, drift = 10 ** (-2 * torch.rand(128, generator=random)), torch.randn(4, 128, generator=random)
    weights = [torch.nn.Parameter(torch.zeros(4, 128)) for _ in range(2)]
    both = [
        Optimizer({"w": w}, {"w": rule}, False)
        for w, rule in zip(weights, (AdamW(), AdamW8bit()), strict=True)
    ]
    for step in range(300):
        gradient = (0.3 * drift + torch.randn(4, 128, generator=random)) * sizes * 0.1 ** (step / 300)
        for weight, one in zip(weights, both, strict=True):
            weight.grad = gradient.clone()
            one.step(1e-3, 0)

    assert 0 < (weights[1] - weights[0]).norm() / weights[0].norm() < 0.07
    exact, small = (sum(tensor.nbytes for tensor in one.state_dict().values()) for one in both)
    assert small < 0.27 * exact
