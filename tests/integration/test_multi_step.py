"""Our vLLM worker and sampler with no GPU, their kernels and vLLM's run by Triton's interpreter.

Triton reads its settings when it is imported, so the checks run in a process of their own.
"""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from support import tiny

from grpo_core.common.errors import ProcessLost
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.interface import EngineSpec, Request
from grpo_core.planning.memory import EngineMemory

pytestmark = pytest.mark.slow

INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_USE_V2_MODEL_RUNNER": "1"}


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_engines.py runs the same code on the GPU")
def test_several_steps_at_once_sample_from_the_model(model_folder, vllm_environment):
    environment = os.environ | vllm_environment | INTERPRETED
    subprocess.run([sys.executable, __file__, model_folder("qwen2-tied")], env=environment, check=True)


@pytest.mark.long
def test_vllm_says_why_it_did_not_start(model_folder, importing_vllm):
    async def start():
        from grpo_core.engines.vllm.engine import VllmEngine

        spec = EngineSpec(model_folder("qwen2-tied"), "float32", 512, 4)
        VllmEngine(spec, EngineConfig(vllm_enforce_eager=True), EngineMemory(0.02, 2**50))

    with importing_vllm(), pytest.raises(ProcessLost, match=r"vLLM did not start\. \w+Error: .*memory"):
        asyncio.run(start())


@pytest.mark.long
def test_a_call_under_way_fails_when_vllms_process_dies(model_folder, importing_vllm):
    async def call_and_kill():
        from grpo_core.engines.vllm.engine import VllmEngine

        spec = EngineSpec(model_folder("qwen2-tied"), "float32", 512, 4)
        with closing(
            VllmEngine(spec, EngineConfig(vllm_enforce_eager=True), EngineMemory(0.02, 2**26))
        ) as engine:
            (core,) = engine._llm.engine_core.resources.engine_manager.processes
            os.kill(core.pid, signal.SIGSTOP)
            calls = asyncio.gather(engine.check(), engine.pause(drain=False), return_exceptions=True)
            await asyncio.sleep(0.5)
            core.kill()
            return await asyncio.wait_for(calls, 120)

    with importing_vllm():
        assert [type(error) for error in asyncio.run(call_and_kill())] == [ProcessLost, ProcessLost]


def check_draws():
    from grpo_core.engines.vllm import sampler as vllm_sampler

    count, temperature = 240, 0.7
    logits_V = torch.full(
        (5000,), -torch.inf
    )  # three stretches: one likely, one impossible and one cut short
    logits_V[[0, 9, 2047, 4096, 4999]] = torch.tensor([1.0, 0.0, 0.5, 0.0, -0.5])
    expected_V = (logits_V / temperature).log_softmax(0)
    settings = (torch.zeros(count, dtype=torch.int32), torch.tensor([temperature]), torch.tensor([5]))

    tokens_B1, logprobs_B1 = vllm_sampler.draw(logits_V.expand(count, -1), *settings, torch.arange(count))

    torch.testing.assert_close(logprobs_B1, expected_V[tokens_B1])
    means_V = count * expected_V.exp()
    assert ((tokens_B1[:, 0].bincount(minlength=5000) - means_V).abs() <= 3 * means_V.sqrt()).all()


async def check_samples(folder):
    from grpo_core.engines.vllm import engine as vllm_engine

    lean = vllm_engine._lean_options() | {"worker_cls": "multi_step_cpu.Worker"}
    vllm_engine._lean_options = lambda: lean
    spec, model = EngineSpec(folder, "float32", 128, 4), tiny.model("qwen2-tied")
    stops = tuple(range(0, len(tiny.VOCABULARY), 6))
    prompts = [np.arange(3, 3 + length, dtype=np.int32) for length in (30, 4, 17)]
    # The third waits for room, so its prompt is read in a round in which the first is decoding.
    requests = [
        Request(prompts[0], 1, 29, temperature=0.8),
        Request(prompts[1], 3, 12, temperature=2.0, stop_token_ids=stops),
        Request(prompts[2], 2, 11, top_p=0.999999),
    ]
    config = EngineConfig(vllm_enforce_eager=True)
    with closing(vllm_engine.VllmEngine(spec, config, EngineMemory(0.02, 2**22))) as engine:
        assert vllm_engine.is_multi_step(engine._llm.vllm_config)
        groups = await asyncio.gather(*map(engine.generate, requests))
        assert all(await engine._ask_workers("repeated_steps"))
    for request, group in zip(requests, groups, strict=True):
        for sample in group:
            expected_T = tiny.logprobs(model, request.prompt_P, sample.tokens_T, request.temperature)
            np.testing.assert_allclose(sample.logprobs_T, expected_T.detach(), atol=1e-3)
            ends = [*np.flatnonzero(np.isin(sample.tokens_T, request.stop_token_ids)) + 1, request.max_tokens]
            assert len(sample.tokens_T) == ends[0]


if __name__ == "__main__":
    asyncio.run(check_samples(sys.argv[1]))
    check_draws()
