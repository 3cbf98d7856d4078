"""An OLMo-core transformer, shaped by a Hugging Face config, that reads packed rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from olmo_core.config import DType
from olmo_core.nn.attention import Attention
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.transformer import Transformer, TransformerBlockType, TransformerConfig
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from transformers import PreTrainedConfig

from grpo_core.learner.attention import PackedAttention, attention_kernel, attention_mask
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.backends.olmo_core.delta_net import OlmoDeltaNet, QwenDeltaNet, Sequences
from grpo_core.learner.backends.olmo_core.layers import GatedAttention, centre_norms, rope_of
from grpo_core.learner.blocks import at_any_length
from grpo_core.learner.packing import PackedRow
from grpo_core.models.families import FAMILIES
from grpo_core.models.tensor_names import TEXT_PREFIX

RECURRENT = "linear_attention"  # a layer's type
# From OLMo-core's names to Hugging Face's.
_ROOT_MODULES = {"embeddings": "model.embed_tokens", "lm_head.norm": "model.norm", "lm_head.w_out": "lm_head"}
_BLOCK_MODULES = {
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_NORMS_BEFORE = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_NORMS_AFTER = {
    "attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "post_feedforward_layernorm",
}


class OlmoPolicy(Policy, Transformer):
    """Built on the meta device; `init_weights` allocates it, and `load_pretrained` fills it."""

    embeddings: Any
    blocks: Any
    lm_head: Any
    has_known_blocks = True

    def __init__(
        self, hf: PreTrainedConfig, torch_dtype: torch.dtype = torch.float32, attention: str = "auto"
    ) -> None:
        self._attention_backend, dtype = attention, DType.from_pt(torch_dtype)
        self.family = family = FAMILIES[hf.model_type]
        # A recurrent layer reads the row in order, so one response would see the one before.
        self.can_share_prompts = self.takes_any_length = not family.delta_net
        self.has_untrained_tensors = hf.get_text_config() is not hf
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
        Transformer.__init__(
            self,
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
        # As in transformers. A tied head's row for an end token that also pads then learns only when to stop.
        self.embeddings.padding_idx = hf.pad_token_id
        attending = [kind for kind in self.layer_types if kind != RECURRENT]
        self.windows = {
            kind: hf.sliding_window if kind == "sliding_attention" else None for kind in attending
        }
        self.ropes = {kind: rope_of(hf, kind, self.head_dim) for kind in self.windows}
        for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
            block.attention = self._mixer(block.attention, kind, hf, dtype)
        if family.gated:
            centre_norms(self)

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

    def hidden_states(self, row: PackedRow, own: PackedRow) -> Tensor:
        masks: dict[str, Any] = {
            kind: attention_mask(row, window, self._kernel) for kind, window in self.windows.items()
        }
        masks |= {RECURRENT: Sequences.of(row)} if self.family.delta_net else {}
        hidden_1SD = self.embeddings(own.tokens_S[None])
        dtype = hidden_1SD.dtype
        angles = {kind: rope.sin_cos(own.positions_S, dtype) for kind, rope in self.ropes.items() if rope}
        if self.adapters and torch.is_grad_enabled():
            hidden_1SD.requires_grad_()  # or the first block would compile to a graph of its own
        for block, kind in zip(self.blocks.values(), self.layer_types, strict=True):
            if kind == RECURRENT:
                block.attention.sequences = masks[kind]
            else:
                block.attention.backend.mask = masks[kind]
            hidden_1SD = block(hidden_1SD, **angles.get(kind, {}))
        if isinstance(hidden_1SD, DTensor):  # between blocks, tensor parallelism splits the tokens
            whole_1SD = self.lm_head.norm(hidden_1SD).full_tensor(grad_placements=[Partial()])
            return whole_1SD[0].index_select(0, own.predictors_T)
        return self.lm_head.norm(hidden_1SD[0].index_select(0, own.predictors_T))

    def head_weight(self) -> Tensor:
        return self.lm_head.w_out.weight

    def hf_name(self, name: str) -> str:
        module, _, leaf = name.rpartition(".")
        if module in _ROOT_MODULES:
            path = _ROOT_MODULES[module]
        else:
            _, layer, inner = module.split(".", 2)
            is_recurrent = self.layer_types[int(layer)] == RECURRENT
            norms = _NORMS_AFTER if self.family.norm_after and not is_recurrent else _NORMS_BEFORE
            theirs = (_BLOCK_MODULES | norms).get(inner) or inner.replace("attention", "linear_attn", 1)
            path = f"model.layers.{layer}.{theirs}"
        return f"{path}.{leaf}".replace("model.", TEXT_PREFIX if self.has_untrained_tensors else "model.", 1)

    def init_weights(self, *, device: torch.device, **_: Any) -> None:
        """Allocate only: drawing random weights is slow, and they would be overwritten."""
        self._kernel = attention_kernel(self._attention_backend, device)
        self.to_empty(device=device)
        if self.tie_word_embeddings:
            self.lm_head.w_out.weight = self.embeddings.weight

    def apply_tp(self, tp_mesh: DeviceMesh, float8_enabled: bool | None = None) -> None:
        """Torch replaces the norms' parameters with trainable ones, even if they were frozen."""
        trained, self.takes_any_length = self.trained().keys(), False
        super().apply_tp(tp_mesh, float8_enabled)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in trained)

    def apply_cp(self, cp_mesh: DeviceMesh, **style: Any) -> None:
        super().apply_cp(cp_mesh, **style)
        self.sequence_group, self.takes_any_length = cp_mesh.get_group(), False

    def compile_forward(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if self.takes_any_length:
            return partial(at_any_length, torch.compile(forward))
        return torch.compile(forward, dynamic=False)
