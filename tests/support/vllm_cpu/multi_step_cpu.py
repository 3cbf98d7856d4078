"""Our multi-step worker on a CPU, where Triton's interpreter runs the second model runner's kernels."""

from vllm.v1.worker.cpu_worker import CPUWorker

from grpo_core.engines.vllm.multi_step import MultiStep


class Worker(MultiStep, CPUWorker):
    pass
