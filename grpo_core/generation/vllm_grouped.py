"""An attention backend for vLLM that reads a group's prompt once per decode step, not once per sample.

One call attends from all of a group's queries to the prompt, another from each query to the rest, and
their softmaxes are merged exactly. vLLM's own cascade attention does this only when the whole batch
shares one prefix. Steps that prefill, and layers with a sliding window, take the usual path.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from grpo_core.generation.prefix_runs import MAX_RUN, PrefixRuns, find_prefix_runs
from grpo_core.generation.vllm_worker import WorkerExtension

_NO_WINDOW = (-1, -1)


class GroupedWorkerExtension(WorkerExtension):
    """Naming this class makes vLLM's workers import this module, and so register the backend."""


class GroupedMetadataBuilder(flash_attn.FlashAttentionMetadataBuilder):
    supports_update_block_table = False  # the runs depend on the table
    _buffers: PrefixRuns | None = None

    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        metadata.prefix_runs = None
        if metadata.max_query_len == 1 and not getattr(self.kv_cache_spec, "sliding_window", None):
            lengths_B = metadata.seq_lens
            table_BW, query_starts = metadata.block_table[: len(lengths_B)], metadata.query_start_loc
            runs = find_prefix_runs(table_BW, lengths_B, query_starts, self.block_size)
            metadata.prefix_runs = self._at_fixed_addresses(runs)
        return metadata

    def _at_fixed_addresses(self, runs: PrefixRuns) -> PrefixRuns:
        """A CUDA graph reads the memory that it was captured with."""
        if self._buffers is None:
            rows = max(self.vllm_config.scheduler_config.max_num_seqs, self.max_cudagraph_size or 0) + 1
            with torch.inference_mode(False):
                self._buffers = PrefixRuns(*(part.new_zeros((rows, *part.shape[1:])) for part in runs))
        return PrefixRuns(*(b[: len(part)].copy_(part) for b, part in zip(self._buffers, runs, strict=True)))


class GroupedAttention(flash_attn.FlashAttentionImpl):
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        runs: PrefixRuns | None = getattr(attn_metadata, "prefix_runs", None)
        is_plain = self.sliding_window == _NO_WINDOW and self.sinks is None and self.alibi_slopes is None
        if runs is None or not is_plain or self.vllm_flash_attn_version != 3:
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs)

        tokens = attn_metadata.num_actual_tokens
        halves = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        keys, values = map(flash_attn.canonicalize_singleton_dim_strides, halves)

        def attend(starts: Tensor, most_queries: int, lengths: Tensor, table: Tensor, splits: int) -> Any:
            # No mask is needed: a decoding query comes after every key but its own.
            return flash_attn.flash_attn_varlen_func(
                q=query[:tokens],
                k=keys,
                v=values,
                cu_seqlens_q=starts,
                max_seqlen_q=most_queries,
                seqused_k=lengths,
                max_seqlen_k=attn_metadata.max_seq_len,
                block_table=table,
                softmax_scale=self.scale,
                softcap=self.logits_soft_cap,
                num_splits=splits,
                return_softmax_lse=True,
                fa_version=3,
            )

        prefix = attend(runs.query_starts, MAX_RUN, runs.prefix_lengths_B, runs.prefix_table_BW, 1)
        own_starts, splits = attn_metadata.query_start_loc, attn_metadata.max_num_splits
        suffix = attend(own_starts, 1, runs.suffix_lengths_B, runs.suffix_table_BW, splits)
        merge_attn_states(output[:tokens], *prefix, *suffix)
        return output


@register_backend(AttentionBackendEnum.FLASH_ATTN)
class GroupedBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[GroupedAttention]:
        return GroupedAttention

    @staticmethod
    def get_builder_cls() -> type[GroupedMetadataBuilder]:
        return GroupedMetadataBuilder
