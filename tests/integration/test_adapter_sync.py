"""A LoRA learner that sends real vLLM only its adapters."""

import asyncio
import threading
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from support import adapting, learning
from support.engines import ON_GPU, Rig

from grpo_core.engines.starting import start_engine
from grpo_core.learner.learner import Learner
from grpo_core.models.shape import shape_of
from grpo_core.objectives.grpo_update import UPDATE, train_step
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.store.folder import RunFolder
from grpo_core.weights.transports import WeightSender

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.skipif(ON_GPU, reason="runs the learner and vLLM on the CPU")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama3-biased", {"lora_target_modules": ["v_proj", "up_proj", "o_proj"]}),
        ("phi3", {"load_in_4bit": True}),
    ],
)
def test_vllm_follows_the_learner(importing_vllm, one_rank, tmp_path, kind, settings):
    settings = settings | {"engine": "vllm", "device": "cpu", "vllm_enforce_eager": True}
    config, source = adapting.opened(adapting.save(kind, tmp_path / "base"), lora_r=3, **settings)
    planned = plan(config, shape := shape_of(source.hf_config()), Hardware(0))
    learning.forget_mesh()
    learner = Learner(config, UPDATE, source, RunFolder(str(tmp_path / "run")), learning.CPU, planned)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with importing_vllm():
        engine = asyncio.run_coroutine_threadsafe(start_engine(config, source, shape, planned), loop).result()
    rig, buffer = Rig(engine, loop, source, learner.state.policy), learner.bucket_buffer()

    with closing(engine):
        sender = WeightSender(
            "cpu", buffer, lambda _, sent: rig.start(engine.receive(sent)), [1], "127.0.0.1"
        )
        for step in range(2):
            train_step(learner.state, adapting.SAMPLES, step, config)
            assert rig.gap(rig.generate()) > 0.05
            rig.start(engine.begin_update(drain=False)).result(120)
            learner.send(0, sender.send)
            rig.start(engine.finish_update(step + 1)).result(120)
            assert rig.gap(rig.generate()) < 1e-4

        assert len(buffer) == shape.adapter_parameters(config.optimizer)
        with pytest.raises(RuntimeError, match=r"no place for .*inv_freq"):  # a name that vLLM passes over
            sender.send([("model.layers.0.self_attn.rotary_emb.inv_freq.lora_A", torch.zeros(3, 128))])
    loop.call_soon_threadsafe(loop.stop)


@pytest.mark.parametrize("fused_in_files", [False, True])
def test_each_of_four_workers_takes_its_share_even_of_two_key_heads(importing_vllm, fused_in_files):
    with importing_vllm() as patch:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor import parameter
        from vllm.model_executor.layers import linear

        from grpo_core.engines.vllm.adapters import _adapt

        def added(kind, sizes, factors, x, worker):
            for module in (linear, parameter):
                patch.setattr(module, "get_tensor_model_parallel_rank", lambda: worker)
                patch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 4)
            with set_current_vllm_config(VllmConfig()):
                _adapt(layer := kind(*sizes), 3, set())
            for part, (a, b) in factors.items():
                layer.lora_A.weight_loader(layer.lora_A, a, part)
                layer.lora_B.weight_loader(layer.lora_B, b, part)
            return F.linear(F.linear(x, layer.lora_A), layer.lora_B)

        x, rows = torch.randn(5, 16), {None: 48} if fused_in_files else {"q": 32, "k": 8, "v": 8}
        factors = {part: (torch.randn(3, 16), torch.randn(size, 3)) for part, size in rows.items()}
        q, k, v = torch.cat([x @ a.T @ b.T for a, b in factors.values()], dim=1).split([32, 8, 8], dim=1)
        for worker in range(4):
            own = [q.chunk(4, 1)[worker], k.chunk(2, 1)[worker // 2], v.chunk(2, 1)[worker // 2]]
            got = added(linear.QKVParallelLinear, (16, 4, 8, 2), factors, x, worker)
            torch.testing.assert_close(got, torch.cat(own, dim=1))

        a, b = torch.randn(3, 16), torch.randn(8, 3)
        parts = [
            added(linear.RowParallelLinear, (16, 8), {None: (a, b)}, x.chunk(4, 1)[n], n) for n in range(4)
        ]
        torch.testing.assert_close(sum(parts), x @ a.T @ b.T)
