"""Decoding the same samples again, by moving the inputs of the last step's CUDA graph one token on.

vLLM prepares each step from scratch, which takes its Python longer than a small model takes the GPU. B counts
samples and N steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
from vllm.v1.worker.gpu.model_states.default import DefaultModelState


@dataclass(frozen=True)
class DecodeStep:
    batch: Any
    """vLLM's `InputBatch`, whose tensors are views of the graph's inputs."""
    forward: Callable[[], Tensor]


class Draws:
    """Tokens and their logprobs, on their way to the host."""

    def __init__(self, tokens_BN: Tensor, logprobs_BN: Tensor) -> None:
        self._copies = tokens_BN.to("cpu", non_blocking=True), logprobs_BN.to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record()

    def wait(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        self._copied.synchronize()
        tokens_BN, logprobs_BN = self._copies
        return tokens_BN.numpy(), logprobs_BN.numpy()


class Repeater:
    def __init__(self, runner: Any) -> None:
        self._runner, self._run_graph = runner, runner.cudagraph_manager.run_fullgraph
        self._graph: Any = None
        runner.cudagraph_manager.run_fullgraph = self._note_graph

    def _note_graph(self, graph: Any) -> Tensor:
        self._graph = graph
        return self._run_graph(graph)

    def repeatable(self) -> DecodeStep | None:
        """The step that the runner has executed and not yet sampled, unless the next needs preparing."""
        runner, graph, self._graph = self._runner, self._graph, None
        if graph is None or runner.supports_mm_inputs or type(runner.model_state) is not DefaultModelState:
            return None
        step = runner.execute_model_state
        only_decodes = step.input_batch.num_tokens == step.input_batch.num_reqs
        if not (only_decodes and all(map(self._stays_current, step.attn_metadata.values()))):
            return None
        return DecodeStep(step.input_batch, partial(self._run_graph, graph))

    def _stays_current(self, metadata: Any) -> bool:
        """FlashAttention reads the lengths on the GPU, while FlashInfer plans from them on the host.

        A layer that copies its block table may copy only as much as this step needs.
        """
        return type(metadata) is FlashAttentionMetadata and any(
            metadata.block_table.data_ptr() == table.data_ptr()
            for table in self._runner.block_tables.input_block_tables
        )

    @torch.inference_mode()
    def repeat(self, step: DecodeStep, times: int) -> Draws:
        """Call this once `step` has been sampled. The samples must have their blocks already."""
        runner, batch = self._runner, step.batch
        rows_B, count = batch.idx_mapping, batch.num_reqs  # the graph's further rows are padding
        inputs_B, positions_B, lengths_B = (
            x[:count] for x in (batch.input_ids, batch.positions, batch.seq_lens)
        )
        tokens, logprobs = [runner.req_states.last_sampled_tokens[rows_B]], []
        for _ in range(times):
            inputs_B.copy_(tokens[-1][:, 0])
            positions_B.add_(1)
            lengths_B.add_(1)
            runner.block_tables.compute_slot_mappings(
                rows_B, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
            )
            runner.model_state.prepare_inputs(batch, runner.req_states)  # for positions of several axes
            drawn, sampled_B, rejected_B = runner.sample(step.forward(), batch, None)
            runner.postprocess_sampled(
                rows_B, drawn.sampled_token_ids, sampled_B, rejected_B, batch.query_start_loc
            )
            tokens.append(drawn.sampled_token_ids)
            logprobs.append(drawn.logprobs_tensors.logprobs)
        return Draws(torch.hstack(tokens[1:]), torch.hstack(logprobs))
