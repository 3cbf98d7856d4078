"""An attention backend for vLLM in which a group's samples share their reading of its prompt as they decode.

vLLM's own cascade attention does this only when the whole batch shares one prefix. Prompts, and layers whose
sliding window may hide a key, take the usual path.
"""

import math
import traceback
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from grpo_core.engines.vllm.decode_kernels import WIDTHS, decode, plan_decode
from grpo_core.engines.vllm.worker import WorkerExtension


class GroupedWorkerExtension(WorkerExtension):
    """Naming this class makes vLLM's workers import this module, and so register the backend."""

    def can_group(self, length: int) -> bool:
        """Whether a layer that has decoded in groups would also do so with samples of `length` tokens."""
        return length <= GroupedAttention.widest_used

    def grouping_disagrees(self) -> bool:
        return GroupedAttention.agrees is False


class GroupedAttention(flash_attn.FlashAttentionImpl):
    widest_used: float = 0  # the largest `_window` of the layers that have decoded in groups
    agrees: bool | None = None  # with vLLM's own attention, once that has been tried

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
        can_group = attn_metadata is not None and self._can_group(attn_metadata)
        if can_group and self.agrees is None and not torch.cuda.is_current_stream_capturing():
            GroupedAttention.agrees = self._agrees(layer, query, key, kv_cache, attn_metadata)
        if not (can_group and self.agrees):
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs)
        GroupedAttention.widest_used = max(GroupedAttention.widest_used, self._window())
        return self._in_groups(layer, query, key, value, kv_cache, attn_metadata, output)

    def _in_groups(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, step: Any, output: Tensor
    ) -> Tensor:
        """The first layer plans for the rest. That puts the planning in the step's CUDA graph, where it costs
        no CPU time. vLLM makes new metadata for each pass, the one that it captures included."""
        count = step.decodes
        if not hasattr(step, "pieces"):
            step.pieces = plan_decode(step.block_table[:count], step.seq_lens[:count], self.num_heads, cache)
            step.prompts = _without_decodes(step) if step.max_query_len > 1 else None
        decode(query, cache, step.block_table, step.pieces, self.scale, self.logits_soft_cap, output)
        if step.prompts:
            super().forward(
                layer, query[count:], key[count:], value[count:], cache, step.prompts, output[count:]
            )
        return output

    def _agrees(self, layer: Any, query: Tensor, key: Tensor, kv_cache: Tensor, step: Any) -> bool:
        """Tries both ways on two groups, a lone sample and a prompt, in a random cache like the real one.

        vLLM runs each size of batch once before it captures that size's graph, so this comes first.
        """
        try:
            block_size = kv_cache.shape[2]
            integers: dict[str, Any] = {"dtype": torch.int32, "device": query.device}
            blocks = [[0, 1, 2], [0, 1, 3], [0, 1, 4], [5, 6, 7], [8, 9, 10], [8, 11, 12], [0, 6, 9]]
            decodes, tokens, longest = 6, 11, 3 * block_size
            step = replace(
                step,
                block_table=torch.tensor(blocks, **integers),
                seq_lens=longest - torch.arange(len(blocks), **integers),
                query_start_loc=torch.tensor([*range(decodes + 1), tokens], **integers),
                num_actual_tokens=tokens,
                max_query_len=tokens - decodes,
                max_seq_len=longest,
                scheduler_metadata=None,
            )
            step.decodes = decodes
            cache = torch.empty_like(kv_cache[:13]).normal_()
            query, key = (x.new_empty(tokens, *x.shape[1:]).normal_() for x in (query, key))
            plain, grouped = (
                attend(layer, query, key, key, cache, step, torch.zeros_like(query)).float()
                for attend in (super().forward, self._in_groups)
            )
            return bool((grouped - plain).norm() < 0.02 * plain.norm())
        except Exception:  # another release of vLLM may have changed any of those names
            traceback.print_exc()
            return False

    def _can_group(self, step: Any) -> bool:
        """While a CUDA graph is captured, `max_seq_len` is the longest that the engine allows."""
        sees_every_key = step.max_seq_len <= self._window()
        is_plain = self.sinks is None and self.alibi_slopes is None and self.head_size in WIDTHS
        return step.decodes > 0 and sees_every_key and is_plain and "fp8" not in self.kv_cache_dtype

    def _window(self) -> float:
        """In tokens, the query's own included."""
        behind = self.sliding_window[0]
        return math.inf if behind < 0 else behind + 1


def _without_decodes(step: Any) -> Any:
    return replace(
        step,
        block_table=step.block_table[step.decodes :],
        seq_lens=step.seq_lens[step.decodes :],
        query_start_loc=step.query_start_loc[step.decodes :] - step.decodes,
        num_actual_tokens=step.num_actual_tokens - step.decodes,
        scheduler_metadata=None,
    )


class GroupedMetadataBuilder(flash_attn.FlashAttentionMetadataBuilder):
    # A graph of a step with prompts would keep the place where its decodes end.
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **options: Any) -> Any:
        """Notes how many requests at the front of the batch have one token each."""
        step: Any = super().build(common_prefix_len, common_attn_metadata, *args, **options)
        # With a common prefix, the metadata is laid out for vLLM's cascade over the whole batch.
        step.decodes = 0 if common_prefix_len else split_decodes_and_prefills(common_attn_metadata)[0]
        return step


@register_backend(AttentionBackendEnum.FLASH_ATTN)
class GroupedBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[GroupedAttention]:
        return GroupedAttention

    @staticmethod
    def get_builder_cls() -> type[GroupedMetadataBuilder]:
        return GroupedMetadataBuilder
