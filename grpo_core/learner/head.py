"""Logprobs of chosen tokens, a chunk of logits at a time, so memory need not grow as tokens x vocabulary.

T counts tokens, C those in a chunk, D the model's width, V the vocabulary, R ranks and K a teacher's tokens.
"""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import embedding, embedding_bag
from torch.utils.checkpoint import checkpoint

from grpo_core.learner.gradient_sums import sum_of
from grpo_core.learner.packing import PackedRow

# A chunk is 0.5 GiB of bfloat16 on a GPU, and 64 MiB of float32 on a CPU.
LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**24}

Extra = Callable[[Tensor, Tensor, PackedRow, Tensor, float], Tensor]
"""From the hidden states, the head's weight, the row, its logprobs and the soft cap, to a value a token."""


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """A cap of 0 is none."""
    return cap * torch.tanh(x / cap) if cap else x


def token_logprobs(
    hidden_TD: Tensor,
    weight_VD: Tensor,
    targets_T: Tensor,
    temperature: float,
    with_entropy: bool = False,
    keep: bool = False,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Float32 logprobs of the targets, and each token's entropy (no gradient; zeros unless asked for).

    With `keep`, the backward pass reuses the logits, which takes memory and saves a quarter of the work.
    Under tensor parallelism each rank has some of the vocabulary, and gives `hidden_TD` only the gradient
    that comes through that shard.
    """
    weight_VD, first, group = _vocabulary_shard(weight_VD)
    return _ChunkedHead.apply(
        hidden_TD,
        weight_VD,
        targets_T - first,
        temperature,
        with_entropy,
        group,
        keep and torch.is_grad_enabled(),
        cap,
    )


@torch.no_grad()
def log_sum_of_squares(
    hidden_TD: Tensor, weight_VD: Tensor, row: PackedRow, logprobs_T: Tensor, cap: float
) -> Tensor:
    """log(sum of p²). At temperature 1/2 a token's probability is its p² over that sum."""
    return 2 * logprobs_T - token_logprobs(hidden_TD, weight_VD, row.targets_T, 0.5, cap=cap)[0]


def teacher_logprob_gap(
    hidden_TD: Tensor, weight_VD: Tensor, row: PackedRow, logprobs_T: Tensor, cap: float
) -> Tensor:
    """The teacher's mean of our logprobs, less the target's logprob.

    Logprobs differ as logits do, and logits are linear in the head's rows, so this takes one dot product.
    """
    ids_TK = torch.cat((row.teacher_tokens_TK, row.targets_T[:, None]), dim=1)
    shares_TK = torch.cat((row.teacher_probs_TK, -row.teacher_probs_TK.sum(dim=1, keepdim=True)), dim=1)
    if cap:  # capped logits are not linear, so each takes its own product
        logits_TK = torch.stack([_logit(hidden_TD, weight_VD, ids_T) for ids_T in ids_TK.T], dim=1)
        return (soft_cap(logits_TK, cap) * shares_TK).sum(dim=1)
    weight_VD, first, group = _vocabulary_shard(weight_VD)
    own_TK = (ids_TK - first).clamp(0, len(weight_VD) - 1)
    shares_TK = (shares_TK * (own_TK == ids_TK - first)).to(weight_VD.dtype)
    direction_TD = embedding_bag(own_TK, weight_VD, mode="sum", per_sample_weights=shares_TK)
    gap_T = (hidden_TD.float() * direction_TD.float()).sum(dim=1)
    if group is None:
        return gap_T
    whole_T = gap_T.detach().clone()
    dist.all_reduce(whole_T, group=group)
    return gap_T + (whole_T - gap_T.detach())


def _logit(hidden_TD: Tensor, weight_VD: Tensor, ids_T: Tensor) -> Tensor:
    """Of one word at each position. The words' rows are not kept for the backward pass."""

    def product(hidden_TD: Tensor, weight_VD: Tensor) -> Tensor:
        return (hidden_TD.float() * embedding(ids_T, weight_VD).float()).sum(dim=1)

    return checkpoint(product, hidden_TD, weight_VD, use_reentrant=False)


def _vocabulary_shard(weight_VD: Tensor) -> tuple[Tensor, int, dist.ProcessGroup | None]:
    """This rank's rows of the head, the id of the first, and the ranks that hold the others."""
    if not isinstance(weight_VD, DTensor):
        return weight_VD, 0, None
    group = weight_VD.device_mesh.get_group()
    return weight_VD.to_local(), group.rank() * -(-len(weight_VD) // group.size()), group


def _normalise(
    logits_CV: Tensor, targets_C: Tensor, temperature: float, with_entropy: bool, cap: float
) -> tuple[Tensor, Tensor, Tensor]:
    scaled_CV = soft_cap(logits_CV.float(), cap) / temperature
    log_sum_C = scaled_CV.logsumexp(dim=-1)
    logprobs_C = (
        soft_cap(logits_CV.gather(1, targets_C[:, None])[:, 0].float(), cap) / temperature - log_sum_C
    )
    entropy_C = torch.zeros_like(log_sum_C)
    if with_entropy:
        entropy_C = log_sum_C - (torch.exp(scaled_CV - log_sum_C[:, None]) * scaled_CV).sum(dim=-1)
    return logprobs_C, log_sum_C, entropy_C


def _join_shards(
    logprobs_T: Tensor, log_sum_T: Tensor, entropy_T: Tensor, is_own_T: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """Joins what `_normalise` gave for each rank's shard of the vocabulary."""
    own_3T = torch.stack((torch.where(is_own_T, logprobs_T + log_sum_T, 0), log_sum_T, entropy_T))
    parts = [torch.empty_like(own_3T) for _ in range(group.size())]
    dist.all_gather(parts, own_3T, group)
    logits_RT, log_sums_RT, entropies_RT = torch.stack(parts, dim=1)
    log_sum_T = log_sums_RT.logsumexp(dim=0)
    log_shares_RT = log_sums_RT - log_sum_T
    entropy_T = (log_shares_RT.exp() * (entropies_RT - log_shares_RT)).sum(dim=0)
    return logits_RT.sum(dim=0) - log_sum_T, log_sum_T, entropy_T


def _logit_gradient(
    logits_CV: Tensor, targets_C: Tensor, log_sum_C: Tensor, grad_C: Tensor, temperature: float, cap: float
) -> Tensor:
    capped_CV = soft_cap(logits_CV.float(), cap)
    probs_CV = torch.exp(capped_CV / temperature - log_sum_C[:, None])
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == targets_C[:, None]
    grad_CV = (is_target_CV.float() - probs_CV) * (grad_C / temperature)[:, None]
    return (grad_CV * (1 - (capped_CV / cap) ** 2) if cap else grad_CV).to(logits_CV.dtype)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _fused(function: Callable[..., Any], *args: Any) -> Any:
    """On a GPU, one kernel for any chunk length, which never writes float32 logits to memory."""
    if not args[0].is_cuda:
        return function(*args)
    args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
    for arg in args:
        if isinstance(arg, Tensor):
            torch._dynamo.maybe_mark_dynamic(arg, 0)
    return _compiled(function)(*args)


def _chunks(hidden_TD: Tensor, weight_VD: Tensor) -> list[slice]:
    size = max(LOGITS_PER_CHUNK[hidden_TD.device.type] // len(weight_VD) // 128 * 128, 128)
    return [slice(start, start + size) for start in range(0, len(hidden_TD), size)]


class _ChunkedHead(torch.autograd.Function):
    """Keeps one number per token, and computes again in the backward pass the logits that it did not keep."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_TD: Tensor,
        weight_VD: Tensor,
        targets_T: Tensor,
        temperature: float,
        entropy: bool,
        group: dist.ProcessGroup | None,
        keep: bool,
        cap: float,
    ) -> tuple[Tensor, Tensor]:
        logprobs_T, log_sum_T, entropy_T = (
            torch.empty_like(targets_T, dtype=torch.float32) for _ in range(3)
        )
        ids_T = targets_T if group is None else targets_T.clamp(0, len(weight_VD) - 1)
        ctx.logits = deque()
        for chunk in _chunks(hidden_TD, weight_VD):
            ctx.logits.append(hidden_TD[chunk] @ weight_VD.T)
            logprobs_T[chunk], log_sum_T[chunk], entropy_T[chunk] = _fused(
                _normalise,
                ctx.logits[-1] if keep else ctx.logits.pop(),
                ids_T[chunk],
                temperature,
                entropy,
                cap,
            )
        if group is not None:
            logprobs_T, log_sum_T, joined_T = _join_shards(
                logprobs_T, log_sum_T, entropy_T, ids_T == targets_T, group
            )
            entropy_T = joined_T if entropy else entropy_T
        ctx.save_for_backward(hidden_TD, weight_VD, targets_T, log_sum_T)
        ctx.temperature, ctx.cap = temperature, cap
        ctx.mark_non_differentiable(entropy_T)
        return logprobs_T, entropy_T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden_TD, weight_VD, targets_T, log_sum_T = ctx.saved_tensors
        grad_T = grads[0].contiguous()
        grad_hidden_TD = torch.empty_like(hidden_TD)
        own_sum = sum_of(weight_VD) if ctx.needs_input_grad[1] else None
        grad_weight_VD = torch.zeros_like(weight_VD) if ctx.needs_input_grad[1] and not own_sum else None
        for chunk in _chunks(hidden_TD, weight_VD):
            grad_logits_CV = _fused(
                _logit_gradient,
                ctx.logits.popleft() if ctx.logits else hidden_TD[chunk] @ weight_VD.T,
                targets_T[chunk],
                log_sum_T[chunk],
                grad_T[chunk],
                ctx.temperature,
                ctx.cap,
            )
            grad_hidden_TD[chunk] = grad_logits_CV @ weight_VD
            if own_sum:
                own_sum.add_product(grad_logits_CV, hidden_TD[chunk])
            elif grad_weight_VD is not None:
                grad_weight_VD.addmm_(grad_logits_CV.T, hidden_TD[chunk])
            del grad_logits_CV  # or it would be a third chunk in memory
        return grad_hidden_TD, grad_weight_VD, None, None, None, None, None, None
