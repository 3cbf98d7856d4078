"""What a back end provides: a model that gives hidden states, and a way to shard it with FSDP2.

The head, LoRA, updates, checkpoints and exports are written once, over these two classes.
T counts a row's tokens in the loss, D is the model's width and V the vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.head import Extra, token_logprobs
from grpo_core.learner.lora import LoraLinear, add_adapters
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.sequence import SequenceShard

CHECKPOINTED = "_checkpoint_wrapped_module"  # what activation checkpointing adds to a module's path


class Policy(nn.Module, ABC):
    """A model that turns packed rows into logprobs."""

    blocks: nn.Module
    """Holds every layer between the embedding and the head."""
    can_share_prompts: bool
    takes_any_length: bool
    """Otherwise a GPU's rows are all padded to one length."""
    has_other_towers: bool
    """Such as one for images, which is not trained."""
    keeps_logits = False
    adapters: Sequence[LoraLinear] = ()
    sequence_group: dist.ProcessGroup | None = None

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
        """A parameter's name in the model's Hugging Face files."""

    def forward(
        self, row: PackedRow, temperature: float, with_entropy: bool = False, extra: Extra | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logprobs of the row's targets, and their entropies or `extra`.

        The head is in here so that FSDP gathers it.
        """
        shard = None if self.sequence_group is None else SequenceShard.of(row, self.sequence_group)
        own = shard.row if shard else row
        hidden_TD, weight_VD = self.hidden_states(row, own), self.head_weight()
        logprobs_T, entropy_T = token_logprobs(
            hidden_TD, weight_VD, own.targets_T, temperature, with_entropy, self.keeps_logits
        )
        others_T = extra(hidden_TD, weight_VD, own, logprobs_T) if extra else entropy_T
        return (shard.joined(logprobs_T), shard.joined(others_T)) if shard else (logprobs_T, others_T)

    def add_lora(self, options: OptimizerConfig) -> None:
        self.adapters = add_adapters(self, self.hf_name, options)

    def trained(self) -> dict[str, nn.Parameter]:
        """The parameters that are not frozen, named as in a checkpoint."""
        parameters = self.named_parameters()
        return {name.replace(f"{CHECKPOINTED}.", ""): p for name, p in parameters if p.requires_grad}

    def fsdp_units(self) -> list[FSDPModule]:
        """The modules whose weights are gathered together."""
        return [module for module in self.modules() if isinstance(module, FSDPModule)]


class TrainBackend(ABC):
    """Builds and shards the model that `hf` describes."""

    def __init__(self, hf: PreTrainedConfig) -> None:
        self.hf = hf

    @abstractmethod
    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        """On the meta device. `attention` is the setting `attention_backend`."""

    @abstractmethod
    def shard(
        self,
        policy: Policy,
        learners: LearnerConfig,
        options: OptimizerConfig,
        compute: torch.dtype,
        device: torch.device,
    ) -> torch.optim.Optimizer:
        """Shards, compiles and allocates the policy in place, and returns its optimiser. A collective."""

    @abstractmethod
    def shard_reference(self, reference: Policy) -> None:
        """As the policy was, with no optimiser."""
