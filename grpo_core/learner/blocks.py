"""How a model's blocks are run, on either back end: compiled, and recomputed as far as memory demands."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch._functorch import config as functorch_config
from torch.autograd.graph import save_on_cpu
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from grpo_core.config.hardware import LearnerConfig
from grpo_core.planning.memory import Rows

Forward = Callable[..., Any]

_PARTS = {"attention": "attention|mixer|deltanet", "feed_forward": "mlp|moe|feedforward"}  # by class name


def at_any_length(compiled: Forward, *args: Any, **options: Any) -> Any:
    """Calls a block, which takes `hidden_1SD` first, and then angles and positions.

    `dynamic=True` would also leave the model's widths open, which FlexAttention cannot compile.
    """
    tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, Tensor)]
    length = tensors[0].shape[-2]
    for tensor in tensors:
        if length in tensor.shape:
            maybe_mark_dynamic(tensor, tensor.shape.index(length))
    return compiled(*args, **options)


def _recompute(part: Any, *args: Any, **options: Any) -> Any:
    """One function for every block's part. With a function of its own, each block would be compiled anew."""
    return checkpoint(part.plain_forward, *args, use_reentrant=False, **options)


class Blocks:
    """Replaces each block's `forward`. No module is wrapped, so every weight keeps its name."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        learners: LearnerConfig,
        rows: Rows,
        compile_forward: Callable[[Forward], Forward] | None,
    ) -> None:
        self._rows, self._count, self._recomputed = rows, len(blocks), 0
        has_budget = compile_forward is not None and learners.activation_memory_budget < 1
        if has_budget:  # these hold only on the thread that sets them
            functorch_config.activation_memory_budget = learners.activation_memory_budget
            # Under tensor parallelism the graph holds process groups, which torch 2.13 refuses to size.
            if hasattr(functorch_config, "unsafe_treat_script_objects_as_zero_size"):
                functorch_config.unsafe_treat_script_objects_as_zero_size = True
        parts = "" if has_budget else "|".join(_PARTS[p] for p in learners.gradient_checkpointing_modules)
        for index, block in enumerate(blocks):
            for part in block.children():
                if parts and re.search(parts, type(part).__name__.lower()):
                    vars(part).update(plain_forward=part.forward, forward=MethodType(_recompute, part))
            forward = compile_forward(block.forward) if compile_forward else block.forward
            block.forward = partial(self._run, index, forward)

    def expect(self, tokens: int) -> None:
        """Before a forward pass. The plan is for the longest row, and a shorter one can keep more."""
        kept = int(self._count * self._rows.share_kept * self._rows.tokens / tokens)
        self._recomputed = 0 if self._rows.share_kept == 1 else self._count - kept

    def _run(self, index: int, forward: Forward, *args: Any, **options: Any) -> Any:
        """The last blocks are the ones kept, since the backward pass frees them first."""
        if index >= self._recomputed or not torch.is_grad_enabled():
            return forward(*args, **options)
        with save_on_cpu(pin_memory=True) if self._rows.offloads_inputs else nullcontext():
            return checkpoint(forward, *args, use_reentrant=False, **options)
