"""A small engine on transformers, for machines without vLLM.

It decodes the waiting samples as one batch, dropping each as it ends, then takes the next.
B counts samples, T a sample's tokens and V the vocabulary. L counts layers, and K a token's experts.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_core.common.cpu_kernels import choose_cpu_kernels
from grpo_core.common.rollouts import Completion, FinishReason, TopTokens
from grpo_core.engines.batches import CachedBatch, RoutingRecorder, UncachedBatch, decodes_with_cache
from grpo_core.engines.interface import Engine, EngineSpec, Request
from grpo_core.models.architecture import model_class, own_attention
from grpo_core.models.families import FAMILIES
from grpo_core.models.four_bit import is_w4a16, plain_tensors
from grpo_core.models.shape import shape_of
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import tensor_in
from grpo_core.planning.memory import BUILTIN_CACHE_BYTES
from grpo_core.weights.transports import WeightReceiver

GATHER_SECONDS = 0.05  # the groups of a step arrive one by one, and are quicker as one batch


@dataclass(eq=False)
class _Sequence:
    request: Request
    random: np.random.Generator
    result: asyncio.Future[Completion]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routing: list[NDArray[np.signedinteger]] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def deliver(self, finish_reason: FinishReason) -> None:
        if not self.result.done():
            tokens_T, versions_T = np.array(self.tokens, np.int32), np.array(self.versions, np.int32)
            logprobs_T = np.array(self.logprobs, np.float32)
            routing_TLK = np.stack(self.routing) if self.routing else None
            self.result.set_result(
                Completion(tokens_T, logprobs_T, versions_T, finish_reason, routing_TLK=routing_TLK)
            )


class BuiltinEngine(Engine):
    def __init__(self, spec: EngineSpec, device: torch.device) -> None:
        choose_cpu_kernels()
        self._device = device
        trust = {"trust_remote_code": spec.trust_remote_code}
        source = ModelSource(spec.model_folder, None, spec.trust_remote_code)
        hf = source.hf_config()
        is_family = hf.model_type in FAMILIES
        kind = AutoModelForCausalLM if is_family else model_class(hf) or AutoModelForCausalLM
        options = {"dtype": spec.dtype, "attn_implementation": own_attention(hf), **trust}
        if is_w4a16(getattr(hf, "quantization_config", None) or {}):
            self._model = _dequantised_model(source, options)
        else:
            self._model = kind.from_pretrained(spec.model_folder, **options)
        self._model.to(device).requires_grad_(False)
        self._tokenizer = AutoTokenizer.from_pretrained(spec.model_folder, **trust)
        self._batch_kind = CachedBatch if is_family or decodes_with_cache(self._model) else UncachedBatch
        self._recorder = RoutingRecorder(self._model, spec.routing) if spec.routing else None
        cache_tokens = BUILTIN_CACHE_BYTES // (shape_of(hf).cache_per_token * self._model.dtype.itemsize)
        super().__init__(spec, cache_tokens, shares_prompts=False)
        self._gather_seconds = 0 if spec.deterministic else GATHER_SECONDS
        self._receiver = WeightReceiver(self._load, device)
        self._thread = ThreadPoolExecutor(1)  # one thread, so that a load never overlaps a forward pass
        self._waiting: list[_Sequence] = []
        self._batch: list[_Sequence] = []
        self._server: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    async def warnings(self) -> list[str]:
        if self._batch_kind is CachedBatch:
            return []
        return ["The built-in engine cannot use this model's cache in a batch, so it generates slowly."]

    async def receive(self, message: bytes) -> None:
        await asyncio.wrap_future(self._thread.submit(self._receiver.handle, message))

    async def check(self) -> None:
        """It is all in this process."""

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _pause(self) -> None:
        self._unpaused.clear()

    async def _sleep(self) -> None:
        """The running batch's cache stays where it is."""
        await asyncio.wrap_future(self._thread.submit(self._model.cpu))
        torch.cuda.empty_cache()

    async def _wake(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._model.to, self._device))

    def _running_tokens(self) -> int:
        return sum(len(sequence.versions) for sequence in self._batch)

    def _mark_running(self) -> None:
        """`_serve` marks each token itself."""

    async def _resume(self) -> None:
        self._unpaused.set()

    async def _sample(self, request: Request, index: int) -> Completion:
        random = np.random.default_rng((*request.seed, index))
        sequence = _Sequence(request, random, asyncio.get_running_loop().create_future())
        self._waiting.append(sequence)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await sequence.result

    async def _read(self, tokens_S: NDArray[np.int32], targets_T: NDArray[np.int64]) -> TopTokens:
        def read() -> TopTokens:
            tokens, predictors = (
                torch.tensor(x, device=self._device).long() for x in (tokens_S, targets_T - 1)
            )
            logits_TV = self._model(tokens[None], use_cache=False, logits_to_keep=predictors).logits[0]
            if len(logits_TV) != len(predictors):  # older architectures give them all
                logits_TV = logits_TV[predictors]
            logprobs_TK, tokens_TK = logits_TV.float().log_softmax(dim=1).topk(self._top_k)
            return tokens_TK.int().cpu().numpy(), logprobs_TK.cpu().numpy()

        return await asyncio.wrap_future(self._thread.submit(read))

    async def _serve(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._gather_seconds)
            self._batch, self._waiting = self._waiting, []
            steps = self._decode(self._batch)
            try:
                while not all(sequence.result.done() for sequence in self._batch):
                    await self._unpaused.wait()
                    version = self.version
                    await asyncio.wrap_future(self._thread.submit(next, steps))
                    for sequence in self._batch:
                        sequence.versions.append(version)
                        if sequence.finish_reason:
                            sequence.deliver(sequence.finish_reason)
                    self._batch = [sequence for sequence in self._batch if not sequence.finish_reason]
            except Exception as error:
                for sequence in self._batch:
                    if not sequence.result.done():
                        sequence.result.set_exception(error)
            self._batch = []

    def _decode(self, batch: list[_Sequence]) -> Iterator[None]:
        """Each `next` adds a token to every unfinished sequence."""
        requests = list(dict.fromkeys(sequence.request for sequence in batch))
        inputs = self._batch_kind(self._model, [request.prompt_P for request in requests])
        rows = [requests.index(sequence.request) for sequence in batch]
        while True:
            routing_BLK = self._recorder.at(inputs.last_B) if self._recorder else None
            for sequence, row in zip(batch, rows, strict=True):
                self._extend(sequence, inputs.logits_BV[row])
                if routing_BLK is not None and sequence.request.with_routing:
                    sequence.routing.append(routing_BLK[row])
            yield
            rows = [row for row, sequence in zip(rows, batch, strict=True) if not sequence.finish_reason]
            batch = [sequence for sequence in batch if not sequence.finish_reason]
            inputs.advance(rows, [sequence.tokens[-1] for sequence in batch])
            rows = list(range(len(batch)))

    def _extend(self, sequence: _Sequence, logits_V: Tensor) -> None:
        request = sequence.request
        logprobs_V = _nucleus((logits_V / request.temperature).log_softmax(dim=0), request.top_p)
        cumulative_V = logprobs_V.exp().cumsum(dim=0, dtype=torch.float64)
        token = int(torch.searchsorted(cumulative_V, sequence.random.random() * cumulative_V[-1], right=True))
        sequence.tokens.append(token)
        sequence.logprobs.append(logprobs_V[token].item())
        if token in request.stop_token_ids or self._ends_in_stop_string(sequence):
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) == request.max_tokens:
            sequence.finish_reason = "length"

    def _ends_in_stop_string(self, sequence: _Sequence) -> bool:
        if not (stops := sequence.request.stop_strings):
            return False
        # A token is at least a byte. One more makes up for tokenizers that drop a leading space.
        text = self._tokenizer.decode(sequence.tokens[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in text for stop in stops)

    def _load(self, weights: list[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            tensor_in(self._model, name).copy_(tensor)


def _dequantised_model(source: ModelSource, options: dict[str, Any]) -> Any:
    """With plain matrices, which a sync can fill with merged ones."""
    files, hf, dtype = source.files(), source.hf_config(), getattr(torch, options["dtype"])
    del hf.quantization_config
    weights = {k: v for name in files.places for k, v in plain_tensors(files, name, dtype).items()}
    return model_class(hf).from_pretrained(None, config=hf, state_dict=weights, **options)


def _nucleus(logprobs_V: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest tokens that together reach `top_p`, and renormalise."""
    if top_p >= 1:
        return logprobs_V
    probs_V, order_V = logprobs_V.exp().sort(descending=True)
    beyond = order_V[probs_V.cumsum(dim=0) - probs_V >= top_p]
    return logprobs_V.index_fill(0, beyond, -torch.inf).log_softmax(dim=0)
