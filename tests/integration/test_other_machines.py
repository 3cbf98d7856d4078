"""What one small machine can show of larger ones: compiled ranks, a split engine, IPv6 and so on."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import learning, tiny
from support.engines import Rig
from support.learning import gradient, plain_gradient, relative_error
from support.paths import ROOT

from grpo_core.cluster.shell import prepare_for_torch
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.interface import EngineSpec
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.learner import join_ranks
from grpo_core.models.source import ModelSource
from grpo_core.planning.memory import EngineMemory
from grpo_core.weights.process_groups import host_store, join_store

TIMEOUT = timedelta(minutes=7)
SAMPLES = tiny.samples((20, [2, 40, 1, 30]), (7, [10, 19]))
SETTINGS = {"response_length": 40, "pack_length": 73, "num_learners_per_node": [2]}
LAYOUTS = ({"tensor_parallel_size": 2, "activation_memory_budget": 0.5}, {"gradient_checkpointing": True})


def compiled_rank_main(rank, address, model):
    torch.set_num_threads(1)
    join_ranks(address, rank, 2, learning.CPU, TIMEOUT)
    # Tracing and partitioning are as on a GPU. Only the generation of kernels, which is slow, is left out.
    compile_ = torch.compile
    torch.compile = lambda *args, **options: compile_(
        *args, **options | {"backend": "aot_eager_decomp_partition"}
    )
    for settings in LAYOUTS:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        with mock.patch("grpo_core.learner.state._compiles", return_value=True):
            state = learning.state(model, **SETTINGS, **settings)
        for group in state.backend.mesh.get_all_groups():
            assert group._get_backend(learning.CPU).options._timeout == TIMEOUT
        got = gradient(state, SAMPLES)[0]
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"]
        assert relative_error(got, plain_gradient(tiny.model("llama"), SAMPLES, state.config)) < 1e-4
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_compiled_ranks_give_the_plain_gradient(model_folder):
    _store, address = host_store("127.0.0.1", TIMEOUT)
    torch.multiprocessing.spawn(compiled_rank_main, (address, model_folder("llama")), nprocs=2)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="its two workers are on the CPU")
def test_an_engine_of_two_workers_follows_the_learner_even_with_a_falsely_tied_head(tmp_path, importing_vllm):
    source, config = ModelSource(tiny.save(tiny.model("llama"), tmp_path)), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    policy = OlmoPolicy(source.hf_config())
    policy.init_weights(device=learning.CPU)
    load_pretrained(policy, source)

    async def build():
        from grpo_core.engines.vllm.engine import VllmEngine

        spec = EngineSpec(str(source.folder()), "float32", max_length=64, max_samples=8)
        split = EngineConfig(vllm_enforce_eager=True, vllm_tensor_parallel_size=2)
        return VllmEngine(spec, split, EngineMemory(0.02, 2**26))

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with importing_vllm():
        engine = asyncio.run_coroutine_threadsafe(build(), loop).result()
    with closing(engine):
        rig = Rig(engine, loop, source, policy)
        for transport in ("broadcast", "cpu"):
            before = rig.generate()
            assert rig.gap(before) < 1e-4
            rig.scramble()
            rig.connect(transport, workers=(2,))
            rig.sync()
            assert rig.gap(before) > 0.5
        assert rig.gap(rig.generate()) < 1e-4
    loop.call_soon_threadsafe(loop.stop)


def test_ranks_can_meet_at_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    store, address = host_store("::1", TIMEOUT)
    join_store(address, TIMEOUT).set("rank", "here")
    assert store.get("rank") == b"here"


def test_an_actor_finds_its_environments_programs_and_avoids_nccls_host_sharing(monkeypatch):
    pytest.importorskip("ninja")
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    with mock.patch.dict(os.environ, {"PATH": "/nowhere"}, clear=True):
        prepare_for_torch(1)
        assert shutil.which("ninja")
        assert os.environ["NCCL_CUMEM_HOST_ENABLE"] == "0"


def test_the_slurm_script_uses_the_address_that_other_nodes_see(tmp_path):
    page = (ROOT / "docs/clusters.md").read_text()
    script = re.search(r"(?s)#!/bin/bash\n#SBATCH.*?(?=```)", page)[0]
    stand_ins = {
        "srun": 'case "$*" in *--exclude=head*getent*) echo "192.0.2.7 STREAM head";; esac',
        "ray": 'echo "ray $*"',
        "grpo": 'echo "$$ $*"',
        "openssl": "echo token",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURMD_NODENAME": "head", "SLURM_NNODES": "2"}
    with subprocess.Popen(["bash", "-ec", script], env=environment, stdout=subprocess.PIPE, text=True) as job:
        ray, grpo = job.stdout.read().splitlines()
    assert "--node-ip-address 192.0.2.7" in ray and "--ray_address 192.0.2.7:6379" in grpo
    # Slurm's `B:` signals only the script's own process.
    assert "--signal=B:TERM@" in script and grpo.startswith(f"{job.pid} train")
