"""How the built-in engine runs a transformers model on a batch of growing sequences.

B counts sequences, S their tokens with padding, V the vocabulary, L layers and K a token's experts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from grpo_core.models.architecture import experts_by_layer
from grpo_core.models.shape import Routing

CACHE_TOLERANCE = {torch.float32: 0.005, torch.bfloat16: 0.3}  # mean nats, over the vocabulary


class CachedBatch:
    """Padded at the start, with a KV cache."""

    logits_BV: Tensor
    """Of each sequence's next token, on the CPU."""
    last_B: Tensor
    """Where each sequence's last token was among those of the last forward pass, laid end to end."""

    def __init__(self, model: Any, prompts: Sequence[NDArray[np.int32]]) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        rows = [torch.tensor(prompt_P, dtype=torch.int64, device=model.device) for prompt_P in prompts]
        self._mask_BS = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
        self._forward(pad_sequence(rows, batch_first=True, padding_side="left"))

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Goes on with these rows, which may repeat, each with one more token."""
        if rows != list(range(len(self._mask_BS))):
            self._cache.reorder_cache(self._mask_BS.new_tensor(rows))
        self._mask_BS = F.pad(self._mask_BS[rows], (0, 1), value=1)
        self._forward(self._mask_BS.new_tensor(tokens)[:, None])

    def _forward(self, tokens_BS: Tensor) -> None:
        count, length = tokens_BS.shape
        output = self._model(
            tokens_BS,
            attention_mask=self._mask_BS,
            position_ids=(self._mask_BS.cumsum(dim=1) - 1).clamp(min=0)[:, -length:],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.logits_BV, self.last_B = (
            output.logits[:, -1].float().cpu(),
            torch.arange(1, count + 1) * length - 1,
        )


class UncachedBatch:
    """The same for any causal model: padded at the end, and read whole for every token."""

    def __init__(self, model: Any, prompts: Sequence[NDArray[np.int32]]) -> None:
        self._model, self._sequences = model, [prompt_P.tolist() for prompt_P in prompts]
        self._forward()

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        self._sequences = [[*self._sequences[row], token] for row, token in zip(rows, tokens, strict=True)]
        self._forward()

    def _forward(self) -> None:
        tokens_BS = pad_sequence([torch.tensor(tokens) for tokens in self._sequences], batch_first=True)
        ends_B = torch.tensor([len(tokens) - 1 for tokens in self._sequences])
        self.last_B = torch.arange(len(ends_B)) * tokens_BS.shape[1] + ends_B

        def only_the_last(head: nn.Module, args: tuple[Tensor]) -> Tensor:
            return args[0].flatten(0, 1)[self.last_B, None]

        with self._model.get_output_embeddings().register_forward_pre_hook(only_the_last):
            output = self._model(tokens_BS.to(self._model.device), use_cache=False)
        self.logits_BV = output.logits[:, 0].float().cpu()


def decodes_with_cache(model: Any) -> bool:
    """Some models ignore the cache that they are given, or their padding, and raise nothing."""
    prompts = [np.arange(3, 12, dtype=np.int32), np.arange(5, 8, dtype=np.int32)]
    logprobs = []
    for kind in (UncachedBatch, CachedBatch):
        try:
            batch = kind(model, prompts)
            batch.advance([0, 1, 1], [4, 5, 6])
            batch.advance([0, 2], [7, 8])
        except Exception:  # in the model's own code
            return kind is UncachedBatch
        logprobs.append(batch.logits_BV.log_softmax(dim=1))
    return bool((logprobs[0] - logprobs[1]).abs().mean() < CACHE_TOLERANCE[model.dtype])


class RoutingRecorder:
    """Notes the experts that each token of a forward pass goes to."""

    def __init__(self, model: nn.Module, routing: Routing) -> None:
        self._routing = routing
        self._chosen: dict[int, Tensor] = {}
        for layer, experts in experts_by_layer(model).items():
            experts.register_forward_pre_hook(partial(self._note, layer))

    def _note(self, layer: int, experts: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._chosen[layer] = args[1]

    def at(self, tokens_B: Tensor) -> NDArray[np.signedinteger]:
        """`routing_BLK`. As in vLLM, a layer without experts has zeros."""
        routing_BLK = np.zeros(
            (len(tokens_B), self._routing.layers, self._routing.chosen), self._routing.dtype
        )
        for layer, chosen_SK in self._chosen.items():
            routing_BLK[:, layer] = chosen_SK[tokens_B].cpu().numpy()
        return routing_BLK
