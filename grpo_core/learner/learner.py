"""One learner rank: trains on committed steps, and saves, exports and hands out its weights."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.learner.agreement import check_agreement
from grpo_core.learner.checkpointing import Checkpointer
from grpo_core.learner.conversion import gather_adapters, gather_weights, open_weights
from grpo_core.learner.export import export_model
from grpo_core.learner.four_bit import four_bit_layers
from grpo_core.learner.state import TrainState
from grpo_core.learner.updates import sample_logprobs
from grpo_core.models.source import ModelSource
from grpo_core.planning.plan import Plan
from grpo_core.store.folder import RunFolder
from grpo_core.weights.process_groups import Address, join_store
from grpo_core.weights.transports import BUCKET_BYTES

NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Update:
    """How an objective turns a stored step into new weights."""

    samples: Callable[[pa.Table], Sequence[Sample]]
    train: Callable[[TrainState, Sequence[Sample], int, RunConfig], dict[str, float]]
    """Takes the step's samples, number and stored settings, and returns its metrics."""
    columns: list[str] | None = None
    """Those that `samples` reads. None: all."""
    warm_up: Callable[[TrainState], None] | None = None
    """Compiles the passes while the engines are starting."""


def use_expandable_segments(expandable: bool) -> None:
    """Without them, rows of many lengths break the GPU's memory into pieces that no tensor fits."""
    if "expandable_segments:False" not in os.environ.get("PYTORCH_ALLOC_CONF", ""):
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")


def join_ranks(
    address: Address, rank: int, world_size: int, device: torch.device, timeout: timedelta
) -> None:
    """Start the default process group, which FSDP shards over."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        use_expandable_segments(True)
    # One rank has nothing to exchange, and NCCL's buffers would take some of its memory.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and world_size > 1 else "gloo"
    # The groups of a device mesh are made with no timeout, and would get torch's 10 or 30 minutes.
    c10d: Any = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    store = join_store(address, timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


class Learner:
    """Every rank must get the same calls in the same order. Any call may be repeated."""

    def __init__(
        self,
        config: RunConfig,
        update: Update,
        source: ModelSource,
        folder: RunFolder,
        device: torch.device,
        plan: Plan,
        version: int = 0,
    ) -> None:
        """Starts from the newest sound checkpoint up to `version`, or failing that from `source`."""
        self._update, self._folder, self._engine = update, folder, plan.layout.engine
        self._sends_adapters = plan.sends_adapters
        self._shares_gpus = plan.layout.shared
        self._checkpointer = Checkpointer(folder, config.checkpoints, config.cluster)
        self.state = TrainState(config, source, device, plan)
        version, self.damaged_checkpoints = self._checkpointer.choose(version)
        if version:
            self.state.load(folder.checkpoints.url(version))
        with self.state.on_device():
            if update.warm_up and self.state.compiles:
                update.warm_up(self.state)
        self.version: int | None = version  # None while an update is half done
        self._saved_version = version
        self._last_metrics: dict[str, float] = {}

    def train(self, step: int) -> dict[str, float]:
        """Uses the step's commit and nothing else, so it does the same live and when catching up."""
        if self.version == step + 1:
            return self._last_metrics
        self._expect(step)
        self._checkpointer.raise_if_failed()
        table, footer = self._folder.rollouts.read(step, self._update.columns)
        samples, config = self._update.samples(table), footer.config
        with self.state.on_device():
            may_differ = self.state.policy.checks_engine or config.sampling.has_fp8_cache
            if step == 0 and may_differ and self._samples_its_first_step():
                check_agreement(self.state, samples, config.sampling.temperature)
            self.version = None
            self._last_metrics = footer.metrics | self._update.train(self.state, samples, step, config)
        self.version = step + 1
        return self._last_metrics

    def _samples_its_first_step(self) -> bool:
        """A replay's was sampled elsewhere, and so may a branch's have been."""
        record = self._folder.read_record()
        is_inherited = record and record.origin and record.origin.kept_steps
        return self.state.config.objective.samples and self._engine is not None and not is_inherited

    def logprobs(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        with self.state.on_device():
            return sample_logprobs(self.state, samples, of_reference=False)

    def reference_logprobs(self, samples: Sequence[Sample], release: bool) -> NDArray[np.float64]:
        """Until the first update the policy is the starting model, and no second copy is needed."""
        if self.version != 0:
            self.state.load_reference()
        logprobs = sample_logprobs(self.state, samples, of_reference=True)
        if release:
            self.state.release_reference()
        return logprobs

    def checkpoint(self, version: int, wait: bool = True) -> None:
        """Unless told to wait, returns while the shards are still on their way to the run folder."""
        self._expect(version)
        if version != self._saved_version:
            self._checkpointer.begin(version, self.state.save)
            self._saved_version = version
        if wait:
            self._checkpointer.finish()

    def export(self, version: int, name: str, stop_token_ids: tuple[int, ...]) -> None:
        """Write a Hugging Face model to the folder `name` of the run."""
        dtype, storage = str(self.state.dtype).removeprefix("torch."), self._folder.storage
        policy, source = self.state.policy, self.state.source

        def write(trained: NamedTensors) -> None:
            rest = open_weights(policy, source).untrained() if policy.has_untrained_tensors else ()
            export_model(chain(policy.as_in_files(trained), rest), dtype, stop_token_ids, storage, name)

        self.gather(version, write)

    def send(self, version: int, send: Callable[[Iterable[tuple[str, Tensor]]], None]) -> None:
        """The built-in engine takes transformers' own tensors, and vLLM those of the model's files."""
        self._expect(version)
        state = self.state
        if self._sends_adapters:
            weights = gather_adapters(state.policy, state.dtype)
        else:
            weights = gather_weights(state.policy, state.dtype, state.optimizer.masters, state.device)
        self._stream(
            weights,
            lambda w: send(state.policy.as_in_files(w) if self._engine == "vllm" else w),
            on_every_rank=self._shares_gpus,  # each then has an engine of its own
        )

    def gather(self, version: int, consume: Callable[[NamedTensors], None]) -> None:
        """Streams the whole weights through `consume`, on the first rank."""
        self._expect(version)
        self._stream(
            gather_weights(self.state.policy, self.state.dtype, self.state.optimizer.masters), consume
        )

    def _stream(
        self, weights: NamedTensors, consume: Callable[[NamedTensors], None], on_every_rank: bool = False
    ) -> None:
        try:
            if on_every_rank or dist.get_rank() == 0:
                consume(weights)
        finally:
            deque(weights, maxlen=0)  # even after a failure, or the other ranks would wait for ever

    def bucket_buffer(self) -> Tensor:
        """Room for a bucket of weights: at least the largest tensor, at most all that a sync sends."""
        policy = self.state.policy
        sizes = [factor.numel() for factor in policy.trained().values()]
        if not self._sends_adapters:
            sizes = [parameter.numel() for parameter in policy.parameters()]
            sizes += [layer.in_features * layer.out_features for _, layer in four_bit_layers(policy)]
        usual = BUCKET_BYTES[self.state.device.type] // self.state.dtype.itemsize
        length = min(max(usual, *sizes), sum(sizes))
        if self.state.device.type != "cuda":
            return torch.empty(length, dtype=self.state.dtype)
        # To map an expandable segment, another process needs the right to trace this one.
        use_expandable_segments(False)
        self._buffer_pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._buffer_pool):
            buffer = torch.empty(length, dtype=self.state.dtype, device=self.state.device)
        use_expandable_segments(True)
        return buffer

    def _expect(self, version: int) -> None:
        if self.version is None:
            raise RunError("An update failed half way, so these weights cannot be used.")
        if self.version != version:
            raise RunError(
                f"The learner has trained {self.version} steps, but was asked to act after {version}."
            )
