"""A transformers model that reads packed rows, and leaves its head to ours.

S counts a row's tokens, T those in the loss, B its samples, D the model's width and V the vocabulary.
L counts layers, and K the experts that a token goes to.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from grpo_core.common.errors import InputError
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.attention import attention_kernel
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.backends.transformers.attention import PACKED, reading
from grpo_core.learner.backends.transformers.expert_load import ExpertLoad
from grpo_core.learner.backends.transformers.experts import ALIGNMENT, Mixture
from grpo_core.learner.blocks import Forward, at_any_length
from grpo_core.learner.lora import adapt
from grpo_core.learner.packing import PackedRow
from grpo_core.models import architecture
from grpo_core.models.file_format import ConvertedWeights, FileFormat
from grpo_core.models.shape import covered_targets, is_lora_target
from grpo_core.models.source import ModelSource

# What the model gets in place of logits. What it makes of them shows its scale and its soft cap.
_MARKERS = (2.0**-20, -24.0, 2.0**60)


@dataclass(frozen=True)
class Abilities:
    """What is exact for an architecture. `self_check.py` finds out."""

    packs: bool = False
    shares_prompts: bool = False
    replays_routing: bool = False


class TransformersPolicy(Policy):
    """Built on the meta device; `allocate` gives it memory, and `load_pretrained` fills that."""

    takes_any_length = True
    checks_engine = True

    def __init__(
        self, hf: PreTrainedConfig, dtype: torch.dtype = torch.float32, attention: str = "auto"
    ) -> None:
        super().__init__()
        self.model = model = architecture.text_model(hf)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        self._attention_backend, self._own_attention = attention, model.config._attn_implementation
        self.file_format = FileFormat(model)
        parents = {child: module for module in model.modules() for child in module.children()}
        experts = architecture.experts_by_layer(model)
        # Some mixtures' files hold layers for speculative decoding, which transformers does not build.
        unbuilt = experts and model._keys_to_ignore_on_load_unexpected
        self.has_untrained_tensors = architecture.has_towers(hf) or bool(self.stored_buffers() or unbuilt)
        self.mixtures = {layer: Mixture(parents[module], module) for layer, module in experts.items()}
        if self.mixtures:
            self.expert_share = architecture.experts_per_token(hf) / next(iter(self.mixtures.values())).count
        self._head_inputs: list[Tensor] = []
        model.get_output_embeddings().forward = self._in_place_of_head
        self.adopt(Abilities())

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return architecture.blocks_of(self.model)

    def adopt(self, abilities: Abilities) -> None:
        self.abilities = abilities
        self.can_pack, self.can_share_prompts = abilities.packs, abilities.shares_prompts
        self.model.config._attn_implementation = PACKED if abilities.packs else self._own_attention

    def allocate(self, device: torch.device) -> None:
        self._kernel = attention_kernel(self._attention_backend, device)
        self._load = ExpertLoad(self.mixtures.values(), device) if self.mixtures else None
        architecture.allocate(self.model, device, self.to_empty)

    def hidden_states(self, row: PackedRow, own: PackedRow) -> Tensor:
        if self.can_pack:
            tokens_BS, places_S = (
                row.tokens_S[None],
                torch.arange(len(row.tokens_S), device=row.tokens_S.device),
            )
        else:
            tokens_BS, places_S = _side_by_side(row)
        predictors_T = places_S[row.predictors_T]
        self._give_routing(row, predictors_T, tokens_BS.numel())
        positions = {"position_ids": row.positions_S[None]} if self.can_pack else {}
        with reading(row, self._kernel):
            markers = self.model(input_ids=tokens_BS, use_cache=False, return_dict=True, **positions).logits
        self._logit_scale, self.logit_cap = _scale_and_cap(markers)
        if self._load and torch.is_grad_enabled():
            self._load.add(predictors_T)
        return self._head_inputs.pop().flatten(0, 1).index_select(0, predictors_T)

    def _in_place_of_head(self, hidden_BSD: Tensor) -> Tensor:
        self._head_inputs[:] = [hidden_BSD]
        return torch.tensor([[_MARKERS]], dtype=torch.float64)  # on the CPU, so reading it waits for nothing

    def _give_routing(self, row: PackedRow, predictors_T: Tensor, tokens: int) -> None:
        given_SLK = None
        if self.abilities.replays_routing and row.routing_TLK.numel():
            is_known_T = row.routing_TLK[:, 0, 0] >= 0
            given_SLK = row.routing_TLK.new_full((tokens, *row.routing_TLK.shape[1:]), -1)
            given_SLK[predictors_T[is_known_T]] = row.routing_TLK[is_known_T]
        for layer, mixture in self.mixtures.items():
            mixture.given_SK = None if given_SLK is None else given_SLK[:, layer]

    def compile_forward(self, forward: Forward) -> Forward:
        """Only blocks that pack are known to hold no recurrent kernel, and to see rows of one shape."""
        return partial(at_any_length, torch.compile(forward)) if self.can_pack else forward

    def head_weight(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    def head_operands(self, hidden_TD: Tensor) -> tuple[Tensor, Tensor]:
        weight_VD, bias_V = self.head_weight(), self.model.get_output_embeddings().bias
        hidden_TD = hidden_TD.to(weight_VD.dtype)
        if bias_V is not None:  # as one more column, which meets a 1
            weight_VD = torch.cat((weight_VD, F.pad(bias_V[:, None], (0, ALIGNMENT - 1))), dim=1)
            hidden_TD = F.pad(hidden_TD, (0, ALIGNMENT), value=1.0)
        return hidden_TD * self._logit_scale, weight_VD

    def hf_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def stored_weights(self, source: ModelSource) -> ConvertedWeights:
        return ConvertedWeights(source, self.file_format)

    def as_in_files(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            yield from self.file_format.split(name, tensor).items()

    def check_trainable(self, source: ModelSource) -> None:
        """Raises InputError for what the miniature cannot show, since it is in the files or the sizes."""
        stored, first_names = self.stored_weights(source), dict[int, str]()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(id(parameter), name)
            is_stored_twice = first != name and stored.shape(name) is not None
            if is_stored_twice and not stored.read(name).bfloat16().equal(stored.read(first).bfloat16()):
                raise InputError(
                    f"The config of {source.name} ties {name} to {first}, but its files hold different ones. "
                    'Set "tie_word_embeddings": false in its config.json.'
                )
        for experts in architecture.experts_by_layer(self.model).values():
            if odd := [side for side in experts.down_proj.shape[1:] if side % ALIGNMENT]:
                raise InputError(
                    f"The experts of {source.name} are {odd[0]} wide, and grouped matrix products need a "
                    f"multiple of {ALIGNMENT}."
                )

    def add_lora(self, options: OptimizerConfig) -> None:
        targets, matrices = options.lora_target_modules, architecture.block_matrices(self.model)
        if not matrices:
            raise InputError("--use_peft adapts plain linear layers, and this model has none. Leave it out.")
        names = {path: path.rpartition(".")[2] for path in matrices}
        paths = [path for path, name in names.items() if is_lora_target(name, targets)]
        if missing := set(targets) - covered_targets(set(names.values()), targets):
            raise InputError(
                f"--lora_target_modules: the model has no {min(missing)} of its own. Leave the setting out "
                f"to adapt all its linear layers: {', '.join(sorted(set(names.values())))}."
            )
        self.requires_grad_(False)
        self.adapters = [adapt(self.model, path, options) for path in paths]

    def matrices(self) -> list[nn.Parameter]:
        stacks = [
            m for experts in architecture.experts_by_layer(self.model).values() for m in experts.parameters()
        ]
        in_stacks = set(map(id, stacks))  # where a bias has two dimensions
        return [p for p in self.blocks.parameters() if p.ndim == (3 if id(p) in in_stacks else 2)]

    def take_metrics(self) -> dict[str, float]:
        return self._load.take() if self._load else {}


def _side_by_side(row: PackedRow) -> tuple[Tensor, Tensor]:
    """The row's samples as a batch that is padded at its end, and where in that each of its tokens is."""
    starts_S = row.positions_S == 0
    tokens_BS = pad_sequence(
        list(row.tokens_S.tensor_split(starts_S.nonzero()[1:, 0].tolist())), batch_first=True
    )
    return tokens_BS, (starts_S.cumsum(dim=0) - 1) * tokens_BS.shape[1] + row.positions_S


def _scale_and_cap(markers: Any) -> tuple[float, float]:
    """Such that the model's logits are cap * tanh(scale * x / cap). A cap of 0 means none."""
    small, middle, large = markers.flatten().tolist()
    scale, cap = small / _MARKERS[0], large if large < _MARKERS[2] ** 0.5 else 0.0
    expected = cap * math.tanh(scale * _MARKERS[1] / cap) if cap else scale * _MARKERS[1]
    if not math.isclose(middle, expected, rel_tol=1e-4):
        raise NotImplementedError("it does more to its logits than scale and cap them")
    return scale, cap
