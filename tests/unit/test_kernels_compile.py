"""Our Triton kernels compile for the cards that use them, which the interpreter cannot show."""

from types import SimpleNamespace

import pytest
import torch

from grpo_core.learner.packing import collate

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}  # bytes, by compute capability


@pytest.fixture
def needs(capability, monkeypatch):
    """A launch only compiles, and adds to this list the shared memory that its kernel needs."""
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    sizes, run = [], triton.JITFunction.run

    def compile_only(*args, **options):
        sizes.append(run(*args, **options | {"warmup": True}).metadata.shared)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return sizes


@pytest.mark.parametrize(
    ("capability", "heads", "width", "cap"),
    [(80, 2, 64, 0), (89, 64, 256, 50.0), (90, 12, 128, 0), (120, 8, 128, 0)],
)
def test_grouped_decoding(capability, needs, heads, width, cap):
    from grpo_core.engines.vllm.decode_kernels import decode, plan_decode

    query, cache = torch.empty(4, heads, width).bfloat16(), torch.empty(8, 2, 16, 2 * width).bfloat16()
    table, lengths = torch.zeros(4, 2).int(), torch.ones(4).int()
    decode(query, cache, table, plan_decode(table, lengths, heads, cache), 0.1, cap, torch.empty_like(query))

    assert len(needs) == 2 and max(needs) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize("capability", [90])
def test_the_learners_attention(capability, needs):
    from grpo_core.learner.segment_attention import Segments

    q, k, v = (torch.zeros(1, heads, 128, 128).bfloat16().requires_grad_() for heads in (4, 2, 2))
    Segments.of(collate([], 128)).attend(q, k, v, 0.1).sum().backward()

    assert len(needs) == 3 and max(needs) <= SHARED_MEMORY[capability] // 2  # two programs to a processor
