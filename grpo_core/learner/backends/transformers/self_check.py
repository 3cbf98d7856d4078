"""Finds out what is exact for an architecture, by comparing our path with its plain forward pass.

Both run a miniature of the model with random weights, on the CPU and in float32.
T counts the tokens in the loss, L layers, and K the experts that a token goes to.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from grpo_core.common.patching import patched
from grpo_core.common.rollouts import Sample
from grpo_core.learner.backends.transformers.attention import RowMask
from grpo_core.learner.backends.transformers.miniature import VOCABULARY, miniature
from grpo_core.learner.backends.transformers.policy import Abilities, TransformersPolicy
from grpo_core.learner.packing import PackedRow, collate, row_length, whole_groups
from grpo_core.models import architecture

LOGPROB_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2  # nats at any token; of any tensor's norm
MOST_PARAMETERS = 200_000_000
CPU = torch.device("cpu")
_BEST_FIRST = (Abilities(packs=True, shares_prompts=True), Abilities(packs=True), Abilities())

Outcome = tuple[Tensor, dict[str, Tensor]]
"""Logprobs, and the gradient of every parameter that has one."""


@dataclass(frozen=True)
class Verdict:
    abilities: Abilities | None
    """None if the architecture cannot be trained."""
    reason: str = ""
    """Why no more is possible."""


class Inexact(Exception):
    pass


@torch.enable_grad()
def self_check(hf: PreTrainedConfig) -> Verdict:
    with _without_gpu_kernels(hf):
        return _verdict(hf)


@contextmanager
def _without_gpu_kernels(hf: PreTrainedConfig) -> Iterator[None]:
    """transformers calls a package such as flash-linear-attention whenever it is installed, even on a CPU."""
    code = sys.modules[(architecture.model_class(hf) or object).__module__]
    with ExitStack() as stack:
        for name, function in list(vars(code).items()):
            if inspect.isfunction(function) and function.__code__.co_filename.endswith("hub_kernels.py"):
                stack.enter_context(patched(code, name, inspect.unwrap(function)))
        yield


def _verdict(hf: PreTrainedConfig) -> Verdict:
    try:
        small = miniature(hf)
        plain = random_model(small)
        expected = cache(partial(_plain_outcome, plain))
        expected(0)
    except Exception as error:  # the model's code may fail in any way
        return Verdict(
            None, f"a small copy of it, on which it would be checked, does not run ({_said(error)})"
        )
    try:
        policy = TransformersPolicy(small)
        policy.allocate(CPU)
        policy.model.load_state_dict(plain.state_dict())
        verdict = _most_that_is_exact(policy, expected)
        if verdict.abilities is None:
            return (
                verdict
                if _is_causal(plain)
                else Verdict(None, "its tokens see later ones, so it is not causal")
            )
        _check_files(policy)
        _check_shardable(policy)
        return replace(verdict, abilities=replace(verdict.abilities, replays_routing=_replays(policy)))
    except Exception as error:
        return Verdict(None, _said(error))


def random_model(hf: PreTrainedConfig, seed: int = 0) -> Any:
    """With the plainest kernels. The usual first weights would give flat logits, whatever the bug."""
    model = architecture.text_model(hf, attention="eager")
    if model.num_parameters() > MOST_PARAMETERS:
        raise Inexact(f"it would still have {model.num_parameters():,} parameters")
    architecture.allocate(model, CPU, model.to_empty)
    random = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=random)
        parameter.data = 0.5 + 0.2 * noise if parameter.ndim < 2 else noise / parameter.shape[-1] ** 0.5
    return model


def probe_samples(seed: int) -> list[Sample]:
    """Two that share a prompt, and another. All are longer than the miniature's window."""
    random, samples = np.random.default_rng(seed), []
    for group, (prompt, responses) in enumerate([(7, (12, 6)), (3, (9,))]):
        prompt_P = random.integers(3, VOCABULARY // 2, prompt, np.int32)
        for length in responses:
            response_T = random.integers(3, VOCABULARY // 2, length, np.int32)
            blank = np.zeros(length, np.float32), np.ones(length, bool)
            samples.append(Sample(group, prompt_P, response_T, *blank, advantage=0.0))
    return samples


def probe_row(samples: Sequence[Sample], abilities: Abilities, unit: int = 8) -> PackedRow:
    """The targets are in the samples' order. A packed row is padded to a multiple of `unit`."""
    row = [block for group in whole_groups(samples, abilities.shares_prompts) for block in group]
    length = row_length(row) or 1
    return collate(row, length + (-length % unit if abilities.packs else 0))


def _most_that_is_exact(policy: TransformersPolicy, expected: Callable[[int], Outcome]) -> Verdict:
    reason = ""
    for abilities in _BEST_FIRST:
        policy.adopt(abilities)
        # Rounding can tip a near tie between experts, but hardly with three sets of tokens.
        for seed in range(3 if policy.mixtures else 1):
            try:
                _compare(_our_outcome(policy, probe_samples(seed)), expected(seed))
                return Verdict(abilities, reason)
            except Exception as error:
                problem = _said(error)
        reason = problem
    return Verdict(None, reason)


@torch.no_grad()
def _is_causal(model: Any) -> bool:
    first_V, other_V = model(input_ids=torch.tensor([[3, 4, 5], [3, 6, 7]]), use_cache=False).logits[:, 0]
    return torch.allclose(first_V, other_V, atol=LOGPROB_TOLERANCE)


def _plain_outcome(model: Any, seed: int) -> Outcome:
    parts = []
    for sample in probe_samples(seed):
        tokens_S = torch.from_numpy(np.concatenate([sample.prompt_P, sample.response_T])).long()
        logits_SV = model(input_ids=tokens_S[None], use_cache=False).logits[0]
        logprobs_S = logits_SV[:-1].log_softmax(dim=1).gather(1, tokens_S[1:, None])[:, 0]
        parts.append(logprobs_S[len(sample.prompt_P) - 1 :])
    return _with_gradient(torch.cat(parts), model)


def _our_outcome(policy: TransformersPolicy, samples: Sequence[Sample]) -> Outcome:
    return _with_gradient(policy(probe_row(samples, policy.abilities), 1.0)[0], policy.model)


def _with_gradient(logprobs_T: Tensor, model: nn.Module) -> Outcome:
    model.zero_grad()
    (logprobs_T * torch.arange(len(logprobs_T)).cos()).sum().backward()
    return logprobs_T.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _compare(got: Outcome, expected: Outcome) -> None:
    if not (gap := (got[0] - expected[0]).abs().max()) < LOGPROB_TOLERANCE:
        raise Inexact(f"its logprobs differ from those of its plain forward pass by {gap:.2g}")
    floor = 1e-3 * torch.nn.utils.get_total_norm(expected[1].values())  # some gradients are all rounding
    for name, gradient in expected[1].items():
        if not (got[1].get(name, 0) - gradient).norm() < GRADIENT_TOLERANCE * max(gradient.norm(), floor):
            raise Inexact(f"the gradient of {name} differs from that of its plain forward pass")


def _check_files(policy: TransformersPolicy) -> None:
    """That what an export writes is read back as it was."""
    weights = {name: parameter.detach() for name, parameter in policy.model.named_parameters()}
    files = dict(policy.as_in_files(weights.items()))
    parts = policy.file_format.parts(files)
    for name, tensor in weights.items():
        if name not in parts or not policy.file_format.join(name, parts[name], files.__getitem__).equal(
            tensor
        ):
            raise Inexact(f"its {name} cannot be written to a file and read back on its own")


def _check_shardable(policy: TransformersPolicy) -> None:
    """FSDP needs each weight to be in one block, and every rank to have a gradient for the same weights."""
    in_blocks = [id(parameter) for block in policy.blocks for parameter in block.parameters()]
    if len(in_blocks) != len(set(in_blocks)):
        raise Inexact("its layers share weights, so they cannot be sharded one by one")
    if _our_outcome(policy, [])[1].keys() != _our_outcome(policy, probe_samples(0))[1].keys():
        raise Inexact("which of its weights get a gradient depends on the tokens, so ranks would disagree")


@torch.no_grad()
def _replays(policy: TransformersPolicy) -> bool:
    """Whether the experts that are named for a token are the ones that it reaches, and count there.

    DeepSeek-V2's router gives no weight to an expert outside the groups that it chose.
    """
    if not policy.mixtures:
        return False
    policy.adopt(replace(policy.abilities, replays_routing=True))
    row = probe_row(probe_samples(0)[:1], policy.abilities)
    first = next(iter(policy.mixtures.values()))
    scores = torch.rand(len(row.targets_T), len(policy.blocks), first.count, generator=torch.Generator())
    routing_TLK = scores.topk(first.chosen_SK.shape[1]).indices
    policy(replace(row, routing_TLK=routing_TLK), 1.0)
    return all(
        mixture.chosen_SK[row.predictors_T[1:]].equal(routing_TLK[1:, layer]) and mixture.weights_SK.all()
        for layer, mixture in policy.mixtures.items()
    )


def _said(error: Exception) -> str:
    message = " ".join(str(error).split())[:200]
    if RowMask.__name__ in message:
        return "it would apply the attention mask by itself"
    is_ours = isinstance(error, Inexact | NotImplementedError)
    return message if is_ours else f"it raises {type(error).__name__}: {message}"
