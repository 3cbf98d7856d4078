"""An OLMo-core transformer, shaped by a Hugging Face config, that turns packed rows into logprobs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.nn.attention import Attention
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.transformer import Transformer, TransformerBlockType, TransformerConfig
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from transformers import PreTrainedConfig

from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.attention import PackedAttention, attention_mask, uses_flex
from grpo_core.learner.delta_net import OlmoDeltaNet, QwenDeltaNet, Sequences
from grpo_core.learner.gated import GatedAttention, centre_norms
from grpo_core.learner.head import token_logprobs
from grpo_core.learner.head_extras import Extra
from grpo_core.learner.lora import add_adapters
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.rope import rope_of
from grpo_core.learner.sequence import Stretch
from grpo_core.models.families import FAMILIES

CHECKPOINTED = "_checkpoint_wrapped_module"  # what activation checkpointing adds to a module's path
RECURRENT = "linear_attention"  # a layer's type


class Policy(Transformer):
    """Built on the meta device; `init_weights` allocates it, and `load_pretrained` fills it."""

    def __init__(
        self,
        hf: PreTrainedConfig,
        dtype: DType = DType.float32,
        attention: str = "auto",
        lora: OptimizerConfig | None = None,
    ) -> None:
        self._attention_backend = attention
        self._sequence_group: dist.ProcessGroup | None = None
        self.family = family = FAMILIES[hf.model_type]
        self.takes_any_length = not family.delta_net  # otherwise a GPU's rows are all padded to one
        self.keeps_logits = False
        self.has_other_towers = hf.get_text_config() is not hf
        is_tied, hf = hf.tie_word_embeddings, hf.get_text_config()
        self.layer_types = getattr(hf, "layer_types", None) or ["full_attention"] * hf.num_hidden_layers
        self.head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        config = TransformerConfig.llama_like(
            d_model=hf.hidden_size,
            vocab_size=hf.vocab_size,
            n_layers=hf.num_hidden_layers,
            n_heads=hf.num_attention_heads,
            n_kv_heads=hf.num_key_value_heads,
            head_dim=self.head_dim,
            qk_norm=family.qk_norm is not None,
            use_head_qk_norm=family.qk_norm == "per_head",
            layer_norm_eps=hf.rms_norm_eps,
            block_name=TransformerBlockType.reordered_norm
            if family.norm_after
            else TransformerBlockType.default,
            feed_forward=FeedForwardConfig(
                hidden_size=hf.intermediate_size, bias=getattr(hf, "mlp_bias", False), dtype=dtype
            ),
            dtype=dtype,
        )
        config.block.sequence_mixer.bias = family.qkv_bias or getattr(hf, "attention_bias", False)
        norm_first = replace(config.block, name=TransformerBlockType.default)
        super().__init__(
            d_model=config.d_model,
            vocab_size=config.vocab_size,
            n_layers=config.n_layers,
            block=config.block,
            lm_head=config.lm_head,
            dtype=dtype.as_pt(),
            tie_word_embeddings=is_tied,
            block_overrides={i: norm_first for i, kind in enumerate(self.layer_types) if kind == RECURRENT},
            init_device="meta",
        )
        attending = [kind for kind in self.layer_types if kind != RECURRENT]
        self.windows = {
            kind: hf.sliding_window if kind == "sliding_attention" else None for kind in attending
        }
        self.ropes = {kind: rope_of(hf, kind, self.head_dim) for kind in self.windows}
        for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
            block.attention = self._mixer(block.attention, kind, hf, dtype)
        if family.gated:
            centre_norms(self)
        self.adapters = add_adapters(self, lora) if lora and lora.use_peft else []

    def _mixer(self, attention: Attention, kind: str, hf: PreTrainedConfig, dtype: DType) -> nn.Module:
        """What a layer has in the place of OLMo-core's attention."""
        if kind == RECURRENT:
            delta_net = OlmoDeltaNet if self.family.delta_net == "olmo" else QwenDeltaNet
            return delta_net(hf, device="meta", dtype=dtype.as_pt())
        attention.backend = PackedAttention()
        if self.ropes[kind] is None:
            attention.rope = None
        if self.family.qkv_bias:
            attention.w_out.bias = None
        return GatedAttention(attention) if self.family.gated else attention

    def forward(
        self, row: PackedRow, temperature: float, with_entropy: bool = False, extra: Extra | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logprobs of the row's targets, and their entropies or `extra`.

        The head is in here so that FSDP gathers it.
        """
        masks: dict[str, Any] = {
            kind: attention_mask(row, window, self._flex) for kind, window in self.windows.items()
        }
        masks |= {RECURRENT: Sequences.of(row)} if self.family.delta_net else {}
        if self._sequence_group is None:
            return self._logprobs(row, masks, temperature, with_entropy, extra)
        stretch = Stretch.of(row, self._sequence_group)
        logprobs, others = self._logprobs(stretch.row, masks, temperature, with_entropy, extra)
        return stretch.joined(logprobs), stretch.joined(others)

    def _logprobs(
        self,
        row: PackedRow,
        masks: dict[str, Any],
        temperature: float,
        with_entropy: bool,
        extra: Extra | None,
    ) -> tuple[Tensor, Tensor]:
        hidden_1SD = self.embeddings(row.tokens_S[None])
        # FSDP would cast them for a block's forward pass, but not when that is recomputed.
        dtype = hidden_1SD.dtype
        angles = {kind: rope.sin_cos(row.positions_S, dtype) for kind, rope in self.ropes.items() if rope}
        if self.adapters and torch.is_grad_enabled():
            hidden_1SD.requires_grad_()  # or the first block would compile to a graph of its own
        for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
            if kind == RECURRENT:
                getattr(block.attention, CHECKPOINTED, block.attention).sequences = masks[kind]
            else:
                block.attention.backend.mask = masks[kind]
            hidden_1SD = block(hidden_1SD, **angles.get(kind, {}))
        if isinstance(hidden_1SD, DTensor):  # between blocks, tensor parallelism splits the tokens
            whole_1SD = self.lm_head.norm(hidden_1SD).full_tensor(grad_placements=[Partial()])
            hidden_TD = whole_1SD[0].index_select(0, row.predictors_T)
        else:
            hidden_TD = self.lm_head.norm(hidden_1SD[0].index_select(0, row.predictors_T))
        weight_VD = self.lm_head.w_out.weight
        logprobs_T, entropy_T = token_logprobs(
            hidden_TD, weight_VD, row.targets_T, temperature, with_entropy, self.keeps_logits
        )
        return logprobs_T, extra(hidden_TD, weight_VD, row, logprobs_T) if extra else entropy_T

    def trained(self) -> dict[str, nn.Parameter]:
        """The parameters that are not frozen, named as in a checkpoint."""
        parameters = self.named_parameters()
        return {name.replace(f"{CHECKPOINTED}.", ""): p for name, p in parameters if p.requires_grad}

    def fsdp_units(self) -> list[FSDPModule]:
        """The modules whose weights are gathered together."""
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    def init_weights(self, *, device: torch.device, **_: Any) -> None:
        """Allocate only: drawing random weights is slow, and they would be overwritten."""
        self._flex = uses_flex(self._attention_backend, device)
        self.to_empty(device=device)
        if self.tie_word_embeddings:
            self._tie_weights()

    def apply_tp(self, tp_mesh: DeviceMesh, float8_enabled: bool | None = None) -> None:
        """Torch replaces the norms' parameters with trainable ones, even if they were frozen."""
        trained, self.takes_any_length = self.trained().keys(), False
        super().apply_tp(tp_mesh, float8_enabled)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in trained)

    def apply_cp(self, cp_mesh: DeviceMesh, **style: Any) -> None:
        super().apply_cp(cp_mesh, **style)
        self._sequence_group, self.takes_any_length = cp_mesh.get_group(), False

    def apply_compile(self) -> None:
        """One graph serves every block and step."""
        for wrapped in self.blocks.values():
            # FSDP hooks the block inside a checkpoint's wrapper, and hooks cannot be traced through.
            block = getattr(wrapped, CHECKPOINTED, wrapped)
            if self.takes_any_length:
                block.forward = partial(_at_any_length, torch.compile(block.forward))
            else:
                block.compile(dynamic=False)


def _at_any_length(forward: Callable[..., Tensor], hidden_1SD: Tensor, **angles_SK: Tensor) -> Tensor:
    """`dynamic=True` would also leave the model's widths open, which FlexAttention cannot compile."""
    maybe_mark_dynamic(hidden_1SD, 1)
    for angle_SK in angles_SK.values():
        maybe_mark_dynamic(angle_SK, 0)
    return forward(hidden_1SD, **angles_SK)
