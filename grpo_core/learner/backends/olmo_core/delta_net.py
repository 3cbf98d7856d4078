"""The gated delta net (arXiv:2412.06464) of the hybrid families, over a packed row.

OLMo-core's own needs Triton, and lays its weights out unlike either family. These keep the names in the
models' files. S counts tokens, H value heads, K a key's width, V a value's, and C channels.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from inspect import unwrap
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from grpo_core.learner.packing import PackedRow


@dataclass(frozen=True)
class Sequences:
    """Where the state starts afresh. No prompt is shared, so each sample is one run of positions."""

    positions_S: Tensor
    bounds: list[int]
    """The start of each, and the end of the last. What comes after that predicts nothing."""

    @classmethod
    def of(cls, row: PackedRow) -> Self:
        end = int(row.predictors_T.max()) + 1 if len(row.predictors_T) else 1
        return cls(row.positions_S, [*(row.positions_S[:end] == 0).nonzero()[:, 0].tolist(), end])


class DeltaNet(nn.Module):
    """What both families do between their projections. The model sets `sequences` before each pass."""

    sequences: Sequences

    def __init__(self, hf: PreTrainedConfig, **placement: Any) -> None:
        super().__init__()
        self._placement, self._width = placement, hf.hidden_size
        self._heads, self._key_heads = hf.linear_num_value_heads, hf.linear_num_key_heads
        self._keys, self._values = (
            self._key_heads * hf.linear_key_head_dim,
            self._heads * hf.linear_value_head_dim,
        )
        self._kernel = hf.linear_conv_kernel_dim
        self.A_log = nn.Parameter(torch.empty(self._heads, **placement))
        self.dt_bias = nn.Parameter(torch.empty(self._heads, **placement))

    def _projection(self, size: int) -> nn.Linear:
        return nn.Linear(self._width, size, bias=False, **self._placement)

    def _convolution(self, channels: int) -> nn.Conv1d:
        return nn.Conv1d(channels, channels, self._kernel, groups=channels, bias=False, **self._placement)

    def _convolve(self, x_SC: Tensor, convolution: nn.Conv1d) -> Tensor:
        """Causal, and never reaching back into the sample before."""
        total_SC = x_SC.float() * convolution.weight[:, 0, -1]
        for back in range(1, self._kernel):
            earlier_SC = F.pad(x_SC, (0, 0, back, 0))[:-back] * (self.sequences.positions_S >= back)[:, None]
            total_SC = total_SC + earlier_SC.float() * convolution.weight[:, 0, -1 - back]
        return F.silu(total_SC).to(x_SC.dtype)

    def _mix(
        self, qkv: tuple[Tensor, ...], decay_SH: Tensor, write_SH: Tensor, gate_SC: Tensor, norm: nn.RMSNorm
    ) -> Tensor:
        repeats = self._heads // self._key_heads
        q_SHK, k_SHK = (x.unflatten(1, (self._key_heads, -1)).repeat_interleave(repeats, 1) for x in qkv[:2])
        log_decay_SH = -self.A_log.float().exp() * F.softplus(decay_SH.float() + self.dt_bias)
        inputs = (q_SHK, k_SHK, qkv[2].unflatten(1, (self._heads, -1)), log_decay_SH, write_SH)
        read_SHV = self._delta_rule(*inputs)
        return (norm(read_SHV).flatten(1) * F.silu(gate_SC.float())).to(gate_SC.dtype)

    @torch.compiler.disable  # the bounds differ from row to row
    def _delta_rule(self, *inputs: Tensor) -> Tensor:
        bounds, options = self.sequences.bounds, {"use_qk_l2norm_in_kernel": True}

        def run(rule: Any, start: int, end: int, **more: Any) -> Tensor:
            q, k, v, g, beta = (x[None, start:end] for x in inputs)
            return rule(q, k, v, g=g, beta=beta, **options, **more)[0][0]

        if inputs[0].is_cuda and find_spec("fla"):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule

            lengths = torch.tensor(bounds, device=inputs[0].device)
            read_SHV = run(chunk_gated_delta_rule, 0, bounds[-1], cu_seqlens=lengths)
        else:
            from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

            plain = unwrap(torch_chunk_gated_delta_rule)  # its wrapper would use fla, even on a CPU
            read_SHV = torch.cat([run(plain, *span) for span in pairwise(bounds)])
        return F.pad(read_SHV, (0, 0, 0, 0, 0, len(inputs[0]) - bounds[-1]))


class OlmoDeltaNet(DeltaNet):
    def __init__(self, hf: PreTrainedConfig, **placement: Any) -> None:
        super().__init__(hf, **placement)
        sizes = (self._keys, self._keys, self._values)
        self.q_proj, self.k_proj, self.v_proj = map(self._projection, sizes)
        self.q_conv1d, self.k_conv1d, self.v_conv1d = map(self._convolution, sizes)
        self.a_proj, self.b_proj, self.g_proj = map(
            self._projection, (self._heads, self._heads, self._values)
        )
        self.o_norm = nn.RMSNorm(hf.linear_value_head_dim, 1e-5, **placement)
        self.o_proj = nn.Linear(self._values, self._width, bias=False, **placement)
        self._most_written = 2 if hf.linear_allow_neg_eigval else 1

    def forward(self, x_1SD: Tensor) -> Tensor:
        x_SD = x_1SD[0]
        pairs = ((self.q_proj, self.q_conv1d), (self.k_proj, self.k_conv1d), (self.v_proj, self.v_conv1d))
        qkv = tuple(self._convolve(projection(x_SD), convolution) for projection, convolution in pairs)
        write_SH = self._most_written * self.b_proj(x_SD).sigmoid()
        return self.o_proj(self._mix(qkv, self.a_proj(x_SD), write_SH, self.g_proj(x_SD), self.o_norm))[None]


class QwenDeltaNet(DeltaNet):
    def __init__(self, hf: PreTrainedConfig, **placement: Any) -> None:
        super().__init__(hf, **placement)
        channels = 2 * self._keys + self._values
        self.in_proj_qkv, self.conv1d = self._projection(channels), self._convolution(channels)
        self.in_proj_a, self.in_proj_b = self._projection(self._heads), self._projection(self._heads)
        self.in_proj_z = self._projection(self._values)
        self.norm = nn.RMSNorm(hf.linear_value_head_dim, hf.rms_norm_eps, **placement)
        self.out_proj = nn.Linear(self._values, self._width, bias=False, **placement)

    def forward(self, x_1SD: Tensor) -> Tensor:
        x_SD = x_1SD[0]
        qkv = self._convolve(self.in_proj_qkv(x_SD), self.conv1d).split(
            [self._keys, self._keys, self._values], 1
        )
        decay_SH, write_SH = self.in_proj_a(x_SD), self.in_proj_b(x_SD).sigmoid()
        return self.out_proj(self._mix(qkv, decay_SH, write_SH, self.in_proj_z(x_SD), self.norm))[None]
