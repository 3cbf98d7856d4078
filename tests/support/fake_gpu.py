"""Compiles our attention for a GPU that is not there. It patches torch, so it is run as a program.

    python fake_gpu.py 89 bfloat16:256 float32:128:default

prints a line of JSON for each shape: the bytes of shared memory that its forward and backward kernels need.
With `default`, FlexAttention chooses the tiles.
"""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensor
from torch.nn.attention import flex_attention
from torch.utils import _pytree, _triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

from grpo_core.learner import attention
from grpo_core.learner.blocks import at_any_length
from grpo_core.learner.packing import collate

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 120: 101_376}  # by compute capability
GPU = torch.device("cuda:0")


class Compiled(Exception):
    """Nothing can be run, so the call ends here."""


def pretend(capability):
    gpu = SimpleNamespace(
        name="fake",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=128,
        regs_per_multiprocessor=65_536,
        max_threads_per_multi_processor=1536,
        warp_size=32,
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
    )
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda device=None: gpu
    CudaInterface.is_bf16_supported = lambda **options: True
    _triton.has_triton = scheduler.has_triton = lambda: True
    _triton.triton_hash_with_backend = lambda: "fake"
    flex_attention._validate_device = lambda *tensors: None
    config.compile_threads, config.force_disable_caches = 1, True
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Shared memory is laid out before these two stages, which take most of the time.
    CUDABackend.make_ptx = lambda self, code, metadata, *args: metadata.update(name="kernel") or ""
    CUDABackend.make_cubin = lambda *args: b""


def lower_for_gpu(graph, inputs, **options):
    """Autograd asks the driver about even a fake GPU tensor, so graphs are traced on the CPU and moved."""
    nodes = [node for part in graph.modules() for node in part.graph.nodes]
    for node in nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
    for value in _pytree.tree_leaves([inputs, [node.meta.get("val") for node in nodes]]):
        if isinstance(value, FakeTensor):
            value.fake_device = GPU
    for part in graph.modules():
        part.recompile()
    compiled = compile_fx_inner(graph, inputs, **options)
    compiled.current_callable = stop
    return compiled


def stop(*args):
    raise Compiled


def flex_kernels(dtype, width):
    """The forward and the backward kernel, as Inductor writes them for a row of any length."""
    layer, length = attention.PackedAttention(), 640
    tiles = attention.attention_mask(collate([], length), None, "flex")
    layer.mask = replace(tiles, small_tiles=attention._needs_small_tiles(GPU))

    def block(hidden_1SD):
        return layer(hidden_1SD.unflatten(2, (-1, width)).split([16, 8, 8], dim=2))

    torch._dynamo.reset()
    compiled = torch.compile(block, fullgraph=True, backend=partial(compile_fx, inner_compile=lower_for_gpu))
    with patch.object(AsyncCompile, "triton") as compiling, suppress(Compiled):
        at_any_length(compiled, torch.empty(1, length, 32 * width, dtype=dtype, requires_grad=True))
    sources = [call.args for call in compiling.call_args_list]
    return [getattr(PyCodeCache.load(code), name) for name, code in sources if name.startswith("triton_tem")]


def shared_memory(kernel, capability):
    meta, (launch,) = kernel.triton_meta, kernel.configs
    assert "ks0" in meta["signature"], "the row's length was compiled in"
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared


if __name__ == "__main__":
    capability, ours = int(sys.argv[1]), attention.kernel_options
    pretend(capability)
    cache = TemporaryDirectory()  # the kernels have no machine code, so nothing else may find them
    triton.knobs.cache.dir = cache.name
    for shape in sys.argv[2:]:
        dtype, width, *default = shape.split(":")
        attention.kernel_options = (lambda width, value_bytes, mask: ours(0, 0, mask)) if default else ours
        kernels = flex_kernels(getattr(torch, dtype), int(width))
        print(json.dumps([shared_memory(kernel, capability) for kernel in kernels]), flush=True)
