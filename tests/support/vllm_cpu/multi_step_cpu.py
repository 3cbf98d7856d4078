"""Our multi-step worker on a CPU, where Triton's interpreter runs the second model runner's kernels."""

from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from grpo_core.engines.vllm.multi_step import MultiStep

topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run its kernel for top-p


class Worker(MultiStep, CPUWorker):
    pass
