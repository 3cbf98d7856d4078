"""What the hardware that a run has reserved is, and how much of it is free."""

import os
from collections.abc import Sequence
from dataclasses import replace

import ray
from ray._private.thirdparty import pynvml  # by which Ray itself finds GPUs
from ray._private.utils import estimate_available_memory  # which knows of a container's limit

from grpo_core.cluster.placement import ActorOptions
from grpo_core.cluster.waiting import wait_for
from grpo_core.planning.hardware import Gpu, Hardware

PROBE_SECONDS = 120


def probed(hardware: Hardware, places: Sequence[ActorOptions]) -> Hardware:
    """With the least GPU and host of those at `places`. No actor may have started there yet."""
    probe = ray.remote(_look_around)
    calls = [probe.options(num_cpus=0, **place).remote() for place in places]
    cards, hosts = zip(*wait_for("a look at the GPUs", calls, PROBE_SECONDS), strict=True)
    gpus = [gpu for own in cards for gpu in own]
    least = min(gpus, key=lambda gpu: gpu.memory_bytes)
    return replace(
        hardware, gpu=replace(least, capability=min(g.capability for g in gpus)), host_bytes=min(hosts)
    )


def visible_gpus() -> dict[str, Gpu]:
    """This machine's, by what CUDA_VISIBLE_DEVICES calls them."""
    try:
        pynvml.nvmlInit()
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        names = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        return {name: describe_gpu(name) for name in map(str.strip, names) if name}
    except pynvml.NVMLError:  # there is no driver, or no such card
        return {}


def free_host_bytes() -> int:
    return int(estimate_available_memory())


def describe_gpu(index_or_uuid: str) -> Gpu:
    """Without CUDA, which would take seconds to start, and memory of the card."""
    pynvml.nvmlInit()
    if index_or_uuid.isdigit():
        card = pynvml.nvmlDeviceGetHandleByIndex(int(index_or_uuid))
    else:
        card = pynvml.nvmlDeviceGetHandleByUUID(index_or_uuid)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)  # `used` omits the driver's own
    capability, _ = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return Gpu(memory.free, capability, pynvml.nvmlDeviceGetName(card), memory.used)


def _look_around() -> tuple[list[Gpu], int]:
    return [describe_gpu(str(gpu)) for gpu in ray.get_gpu_ids()], free_host_bytes()
