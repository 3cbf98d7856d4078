"""Drawing a token, with its logprob, in one pass over the logits.

vLLM makes four passes, and draws a random number for every word. Here a stretch of the vocabulary is drawn
by its total probability, and then a word within it, which is the same distribution. B counts samples, V the
vocabulary and N its stretches.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

STRETCH = 2048  # words


class TwoStageSampler:
    """Stands in for vLLM's sampler. Our requests have no penalties or biases, so only `top_p` needs it."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(self, logits_BV: Tensor, batch: Any) -> SamplerOutput:
        settings, rows = self._stock.sampling_states, batch.idx_mapping_np
        is_plain_B = (settings.top_p.np[rows] == 1) & (settings.temperature.np[rows] > 0)
        if not (is_plain_B & (settings.num_logprobs[rows] == 0)).all():
            return self._stock(logits_BV, batch)
        positions_B = batch.positions[batch.logits_indices]
        tokens_B1, logprobs_B1 = draw(
            logits_BV, batch.idx_mapping, settings.temperature.gpu, settings.seeds.gpu, positions_B
        )
        # A prompt that is only partly read has sampled nothing.
        sampled_B, rejected_B = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._stock.req_states.prefill_len.gpu,
        )
        logprobs = LogprobsTensors(tokens_B1, logprobs_B1, rejected_B)  # nothing reads the last, the ranks
        return SamplerOutput(tokens_B1, logprobs, None, sampled_B, rejected_B)


def draw(
    logits_BV: Tensor, requests_B: Tensor, temperatures: Tensor, seeds: Tensor, positions_B: Tensor
) -> tuple[Tensor, Tensor]:
    """`requests_B` indexes the temperatures and seeds. A seed and a position decide the draw."""
    samples, words = logits_BV.shape
    stretches = triton.cdiv(words, STRETCH)
    temperatures_B = temperatures[requests_B]  # they are in host memory, too far to read for each stretch
    log_sums_BN = logits_BV.new_empty((samples, stretches), dtype=torch.float32)
    tokens_B1, logprobs_B1 = positions_B.new_empty((samples, 1)), log_sums_BN.new_empty((samples, 1))
    shared = (logits_BV, logits_BV.stride(0), words, temperatures_B, log_sums_BN, stretches)
    _sum_stretch[samples, stretches](*shared, STRETCH)
    chosen = (requests_B, seeds, positions_B, tokens_B1, logprobs_B1)
    _choose[(samples,)](*shared, *chosen, STRETCH, triton.next_power_of_2(stretches))
    return tokens_B1, logprobs_B1


@triton.jit
def _scaled(
    logits: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    temperatures: tl.tensor,
    sample: tl.tensor,
    stretch: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    word = stretch * SIZE + tl.arange(0, SIZE)
    values = tl.load(logits + sample.to(tl.int64) * stride + word, word < words, -float("inf"))
    return values.to(tl.float32) / tl.load(temperatures + sample)


@triton.jit
def _log_sum(values: tl.tensor) -> tl.tensor:
    top = tl.maximum(tl.max(values), -1e30)  # all may be minus infinity
    return top + tl.log(tl.sum(tl.exp(values - top)))


@triton.jit
def _gumbel_max(values: tl.tensor, seed: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return tl.argmax(values - tl.log(-tl.log(tl.rand(seed, offsets))), 0)


@triton.jit
def _sum_stretch(
    logits: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    temperatures: tl.tensor,
    log_sums: tl.tensor,
    stretches: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    sample, stretch = tl.program_id(0), tl.program_id(1)
    values = _scaled(logits, stride, words, temperatures, sample, stretch, SIZE)
    tl.store(log_sums + sample * stretches + stretch, _log_sum(values))


@triton.jit
def _choose(
    logits: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    temperatures: tl.tensor,
    log_sums: tl.tensor,
    stretches: tl.tensor,
    requests: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    SIZE: tl.constexpr,
    STRETCHES: tl.constexpr,
) -> None:
    sample, each, place = tl.program_id(0), tl.arange(0, STRETCHES), tl.arange(0, SIZE)
    seed = tl.randint(tl.load(seeds + tl.load(requests + sample)), tl.load(positions + sample))
    sums = tl.load(log_sums + sample * stretches + each, each < stretches, -float("inf"))
    stretch = _gumbel_max(sums, seed, SIZE + each)
    values = _scaled(logits, stride, words, temperatures, sample, stretch, SIZE)
    word = _gumbel_max(values, seed, place)
    tl.store(tokens + sample, stretch * SIZE + word)
    tl.store(logprobs + sample, tl.sum(tl.where(place == word, values, 0.0)) - _log_sum(sums))
