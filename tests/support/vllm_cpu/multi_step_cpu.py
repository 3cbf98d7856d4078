"""Our multi-step worker on a CPU, where Triton's interpreter runs the second model runner's kernels."""

from dataclasses import replace
from unittest.mock import patch

from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from grpo_core.engines.vllm import multi_step, repeated_steps
from grpo_core.engines.vllm.repeated_steps import Repeater

topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run its kernel for top-p
repeated_steps.FlashAttentionMetadata = CPUAttentionMetadata


class WithoutGraphs(Repeater):
    """Runs the model on the buffers that a graph would read. Only one step in three has a graph, so
    that rounds also have ordinary steps."""

    steps = repeats = 0

    def repeatable(self):
        runner, step = self._runner, self._runner.execute_model_state
        batch, buffers = step.input_batch, runner.block_tables
        self.steps += 1
        layer = next(iter(step.attn_metadata.values()))
        for stale in (object(), replace(layer, block_table=layer.block_table.clone())):
            self._graph = "a graph"
            with patch.dict(step.attn_metadata, another=stale):
                assert super().repeatable() is None
        self._graph = None if self.steps % 3 else "a graph"
        if not (repeatable := super().repeatable()):
            return None

        def forward():
            self.repeats += 1
            tables = tuple(table[: batch.num_reqs] for table in buffers.input_block_tables)
            slots = buffers.slot_mappings[:, : batch.num_tokens]
            layers = runner.model_state.prepare_attn(
                batch, CUDAGraphMode.NONE, tables, slots, runner.attn_groups, runner.kv_cache_config
            )
            inputs = {
                name: getattr(runner.input_buffers, name)[: batch.num_tokens]
                for name in ("input_ids", "positions")
            }
            with set_forward_context(layers, runner.vllm_config, slot_mapping=step.slot_mappings_by_layer):
                return runner.model(**inputs)

        return replace(repeatable, forward=forward)


multi_step.Repeater = WithoutGraphs


class Worker(multi_step.MultiStep, CPUWorker):
    def repeated_steps(self):
        return self._repeater.repeats
