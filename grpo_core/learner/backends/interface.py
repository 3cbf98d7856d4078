"""What a back end provides: a model that gives hidden states, and a way to shard it with FSDP2.

The head, LoRA, recomputation, the optimiser, checkpoints and exports are written once, over these classes.
T counts a row's tokens in the loss, D is the model's width and V the vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.blocks import Blocks, Forward
from grpo_core.learner.head import Extra, token_logprobs
from grpo_core.learner.lora import Adapter, add_adapters
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.sequence import SequenceShard
from grpo_core.models.source import ModelSource
from grpo_core.models.stored_weights import StoredWeights, Weights


class Policy(nn.Module, ABC):
    """A model that turns packed rows into logprobs."""

    blocks: nn.Module
    """Its children are the layers between the embedding and the head."""
    can_pack = True
    """Otherwise a row holds one sample, or one group where the loss needs it whole."""
    can_share_prompts: bool
    takes_any_length: bool
    """Otherwise a GPU's rows are all padded to one length."""
    has_untrained_tensors: bool
    """Such as a tower for images, which an export must copy from the starting model."""
    has_known_blocks = False
    """Otherwise their code may be anything, and is not fit for `sum_within_products`."""
    checks_engine = False
    """Whether training stops if its logprobs are not the engine's at the start."""
    expert_share = 1.0
    """Of a mixture's experts, that a token goes through."""
    logit_cap = 0.0
    keeps_logits = False
    adapters: Sequence[Adapter] = ()
    sequence_group: dist.ProcessGroup | None = None
    block_runner: Blocks | None = None

    @abstractmethod
    def hidden_states(self, row: PackedRow, own: PackedRow) -> Tensor:
        """`hidden_TD` at `own.predictors_T`, after the last norm.

        `own` is `row`, except under sequence parallelism, where it is this rank's shard of it.
        """

    @abstractmethod
    def head_weight(self) -> Tensor:
        """`weight_VD`, which must belong to the root FSDP unit."""

    @abstractmethod
    def hf_name(self, name: str) -> str:
        """A parameter's name in transformers."""

    @abstractmethod
    def compile_forward(self, forward: Forward) -> Forward:
        """Of a block. One graph should serve every block and step."""

    def head_operands(self, hidden_TD: Tensor) -> tuple[Tensor, Tensor]:
        """`hidden_TD` and `weight_VD`, whose product is the logits before any cap."""
        return hidden_TD, self.head_weight()

    def stored_weights(self, source: ModelSource) -> Weights:
        """A model's files, by the names that `hf_name` gives."""
        return StoredWeights(source)

    def as_in_files(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        """From those names, to the tensors that an export holds and vLLM takes."""
        return weights

    def stored_buffers(self) -> dict[str, Tensor]:
        """Tensors that are read from the files but never trained, such as a router's bias."""
        stored = self.state_dict().keys()
        return {self.hf_name(name): buffer for name, buffer in self.named_buffers() if name in stored}

    def matrices(self) -> list[nn.Parameter]:
        """Those that Muon updates."""
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]

    def take_metrics(self) -> dict[str, float]:
        """Of the training passes since the last call. A collective."""
        return {}

    def forward(
        self, row: PackedRow, temperature: float, with_entropy: bool = False, extra: Extra | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logprobs of the row's targets, and their entropies or `extra`.

        The head is in here so that FSDP gathers it.
        """
        shard = None if self.sequence_group is None else SequenceShard.of(row, self.sequence_group)
        own = shard.row if shard else row
        if self.block_runner:
            self.block_runner.expect(len(row.tokens_S))
        hidden_TD, weight_VD = self.head_operands(self.hidden_states(row, own))
        logprobs_T, entropy_T = token_logprobs(
            hidden_TD, weight_VD, own.targets_T, temperature, with_entropy, self.keeps_logits, self.logit_cap
        )
        others_T = extra(hidden_TD, weight_VD, own, logprobs_T, self.logit_cap) if extra else entropy_T
        return (shard.joined(logprobs_T), shard.joined(others_T)) if shard else (logprobs_T, others_T)

    def add_lora(self, options: OptimizerConfig) -> None:
        self.adapters = add_adapters(self, self.hf_name, options)

    def trained(self) -> dict[str, nn.Parameter]:
        """The parameters that are not frozen, named as in a checkpoint."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def reshard(self) -> None:
        """After forward passes alone: it is the backward pass that would let go of gathered weights."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


class TrainBackend(ABC):
    """Builds and shards the model that `hf` describes."""

    def __init__(self, hf: PreTrainedConfig) -> None:
        self.hf = hf

    @abstractmethod
    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        """On the meta device. `attention` is the setting `attention_backend`."""

    @abstractmethod
    def shard(
        self, policy: Policy, learners: LearnerConfig, compute: torch.dtype, device: torch.device
    ) -> None:
        """Gives the policy its memory, in place, and shards it if there are several ranks. A collective."""

    def check_loaded(self, policy: Policy) -> None:  # noqa: B027
        """Raises RunError if the policy, now that it has its weights, computes wrongly. A collective."""
