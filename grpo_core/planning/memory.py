"""How much memory a learner and an engine take, on a GPU and on its host."""

import math
from dataclasses import dataclass

from grpo_core.config import RunConfig
from grpo_core.config.run_config import Sizes
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB
from grpo_core.planning.layouts import engine_kind
from grpo_core.weights.contents import sends_only_adapters

MAX_SAMPLES = 512  # decoded at once by one engine
PREFILL_TOKENS = 8192  # read at once by one engine
BUILTIN_CACHE_BYTES, BUILTIN_SAMPLES = 4 * GIB, 128  # of the built-in engine, on any device
STAGES, STAGED_VALUES = 3, 2**23  # an optimiser in host memory has so many batches on the GPU, of this size
CONTEXT_BYTES = GIB * 7 // 8  # of a GPU, that a process costs beyond its tensors
GRAPH_BYTES = 24 * 2**20  # of an engine's CUDA graphs, for each layer, at the largest batch
PARKING_BYTES = GIB // 2  # of a GPU, that a learner was measured to hold on to after parking its weights
PROCESS_BYTES = 3 * GIB  # of host memory, for a learner, an engine, or all the other processes
FOUR_BIT_BYTES = 4.375 / 8  # for a weight, with its share of a scale and a zero point

MEMORY_ADVICE = {
    "engine": "Raise --vllm_tensor_parallel_size, or lower --response_length.",
    "learner": "Use more learners, --use_peft or shorter samples. `grpo plan` names what would fit.",
    "scorer": "Lower --num_reward_workers.",
    "sampler": "Lower --async_steps. Pass it to `grpo resume`, as `grpo train` could take it for a new run.",
}
"""By the role of the process that ran out."""


@dataclass(frozen=True)
class Way:
    """What leaves the GPU, and when. None of it changes the mathematics."""

    offloads_optimizer: bool = False
    """Moments, and one rank's master weights, are kept in host memory."""
    takes_turns: bool = False
    """The engine sleeps while the learner works."""
    parks_weights: bool = False
    """The learner's frozen weights are in host memory while the engine works, so the GPU holds one copy."""


@dataclass(frozen=True)
class Rows:
    """The size of a learner's forward pass, and what it keeps for the backward pass."""

    tokens: int
    least_tokens: int
    """A small step is cut into shorter rows, but none shorter than this."""
    keeps_logits: bool = False
    share_kept: float = 1.0
    """Of the blocks, in a row of `tokens`. The others are recomputed from their inputs."""
    offloads_inputs: bool = False
    """Those inputs wait in host memory."""


@dataclass(frozen=True)
class EngineMemory:
    utilization: float
    """The share of the device that vLLM must find free, once it has made its own context."""
    cache_bytes: int | None = None
    """The KV cache's size. None lets vLLM measure what is left of its share."""
    max_samples: int = MAX_SAMPLES
    sleeps: bool = False


class LearnerMemory:
    """Estimates, in bytes for one rank, of a model that computes with `value` bytes a number."""

    def __init__(self, config: RunConfig, shape: ModelShape, value: int) -> None:
        self._learners, self._shape, self._value = config.learners, shape, value
        self._is_sharded, options = config.learners.world_size > 1, config.optimizer
        self._is_frozen = options.use_peft
        shards = config.learners.shard_degree
        self._trained = (shape.adapter_parameters(options) if options.use_peft else shape.parameters) / shards
        self.has_masters = value == 2 and not self._is_sharded
        """Apart from the weights that compute."""
        self.unchanging = 0.0
        """Frozen weights, or a reference that never moves."""
        self._moving_reference = 0.0
        if options.use_peft:  # 4-bit weights are not sharded
            holders = 1 if config.model.load_in_4bit else shards
            self.unchanging = weight_bytes(config, shape, value) / holders
        elif config.keeps_reference and config.loss.ref_policy_update_freq:
            self._moving_reference = self._trained
        elif config.keeps_reference:
            self.unchanging = self._trained * value
        self._moments = self._trained * (2.1 if options.optimizer_type == "adamw_8bit" else 8)
        if options.optimizer_type == "muon":
            with_adamw = 0 if options.use_peft else shape.embedding_parameters / shards
            self._moments -= 4 * (self._trained - with_adamw)
        largest_matrix = shape.width * shape.splits.get("intermediate_size", 0) * value
        self._dequantised = 3 * largest_matrix * config.model.load_in_4bit
        self._bucket = _bucket_bytes(config, shape, value) if config.objective.needs_engines else 0
        self._sending = _sending_bytes(config, shape, value)

    def optimizer(self) -> float:
        """All that may be kept in host memory."""
        return self._moments + 4 * (self._trained + self._moving_reference) * self.has_masters

    def idle(self, way: Way) -> float:
        """While the engine has its turn, which begins with a sync."""
        parked = (self.unchanging - PARKING_BYTES) * way.parks_weights
        return self._lasting(way) - parked + self._sending

    def peak(self, way: Way, rows: Rows) -> float:
        staged = STAGES * STAGED_VALUES * 16 * way.offloads_optimizer
        passing = (
            4 * self._trained + self._gathered() + self._backward_pass(rows) + staged + self._dequantised
        )
        return self._lasting(way) + 1.05 * max(passing, self._sending)  # the allocator's waste

    def on_host(self, way: Way, rows: Rows) -> float:
        moved = self.optimizer() * way.offloads_optimizer + self.unchanging * way.parks_weights
        return PROCESS_BYTES + moved + (self._pinned_inputs(rows) if rows.offloads_inputs else 0)

    def _lasting(self, way: Way) -> float:
        weights = (self._trained + self._moving_reference) * (2 if self.has_masters else 4)
        kept = self.unchanging + self.optimizer() * (not way.offloads_optimizer)
        return 1.01 * (weights + kept + self._bucket) + CONTEXT_BYTES * (1 + self._is_sharded)  # NCCL's too

    def _pinned_inputs(self, rows: Rows) -> float:
        """torch rounds each up to a power of two, and also keeps the smaller ones of shorter rows."""
        layers = self._shape.layers
        return 2 * layers * 2 ** math.ceil(math.log2(self._inputs(rows) / layers))

    def _gathered(self) -> float:
        """FSDP's buffers for its largest unit: two in float32, or for a frozen one two as it is kept."""
        shape = self._shape
        # OLMo-core gathers the embedding apart from the head.
        outside = shape.vocabulary * shape.width if shape.in_olmo_core else shape.embedding_parameters
        unit = max(outside, shape.block_parameters)
        each = 2 * self._value if self._is_frozen else 8
        return each * unit / self._learners.tensor_parallel_size * self._is_sharded

    def _backward_pass(self, rows: Rows) -> float:
        """It begins at the head, with all that the forward pass kept, and ends at the embedding."""
        shape, learners, value = self._shape, self._learners, self._value
        every_block = shape.activations_per_token * rows.tokens * value / learners.ranks_per_row
        block, share = every_block / shape.layers, self._share_kept_of_a_block()
        inputs = self._inputs(rows) * (not rows.offloads_inputs)
        kept = inputs + every_block * share * rows.share_kept
        chunk = min(rows.tokens * shape.vocabulary, 2**28)
        logits = ((rows.tokens * shape.vocabulary if rows.keeps_logits else chunk) + chunk) * value
        head_gradient = 0 if self._is_frozen else shape.vocabulary * shape.width * value
        stream = 4 * rows.tokens * shape.width * value  # hidden states around the last norm, with gradients
        gradients = 0.65 * block  # of one block's activations, that are alive at once
        at_the_head, in_the_last_block = kept + stream + logits, kept + gradients + block * (share < 1)
        recomputing = inputs + gradients + block * max(share, 1)  # the blocks that were kept are freed by now
        return head_gradient + max(at_the_head, in_the_last_block, recomputing, 2 * head_gradient)

    def _inputs(self, rows: Rows) -> float:
        tokens = rows.tokens / self._learners.ranks_per_row
        return (1 - rows.share_kept) * self._shape.layers * tokens * self._shape.width * self._value

    def _share_kept_of_a_block(self) -> float:
        """One that is not recomputed as a whole. Uncompiled norms and rotations keep float32 values too."""
        learners, shape = self._learners, self._shape
        least = shape.layers * shape.width / shape.activations_per_token
        if learners.compile_model and learners.activation_memory_budget < 1:
            return least + learners.activation_memory_budget * (1 - least)
        whole = 1.0 if learners.compile_model else 2.0
        return least + (whole - least) * (1 - 0.3 * len(set(learners.gradient_checkpointing_modules)))


class EngineSizes:
    """Estimates, in bytes on each of an engine's devices."""

    def __init__(self, config: RunConfig, shape: ModelShape, value: int) -> None:
        self._shape, self._sizes, self._value = shape, config.sizes, value
        self._devices, self._has_graphs = config.engines.width, not config.engines.vllm_enforce_eager
        self._cached_value = 1 if config.sampling.has_fp8_cache else value
        kind = engine_kind(config.engines, on_gpu=True)
        self._is_builtin, self._has_adapters = kind == "builtin", sends_only_adapters(config, shape, kind)
        # The built-in engine dequantises a 4-bit base, and vLLM pads the adapters of a fused layer.
        base = shape.parameters * value if self._is_builtin else weight_bytes(config, shape, value)
        adapters = 2 * shape.adapter_parameters(config.optimizer) * value * self._has_adapters
        self.weights = (base + adapters) / self._devices

    def asleep(self, max_samples: int) -> float:
        """Its CUDA graphs stay. There is one for each of a range of batches, and adapters add kernels."""
        graphs = GRAPH_BYTES * self._shape.layers * (max_samples / MAX_SAMPLES) ** 0.25
        return CONTEXT_BYTES + graphs * self._has_graphs * (1.5 if self._has_adapters else 1)

    def without_cache(self, max_samples: int) -> float:
        shape = self._shape
        sampling = 4 * max_samples * shape.vocabulary * 4  # several float32 copies of the logits
        block = PREFILL_TOKENS * shape.activations_per_token / shape.layers * self._value / self._devices
        prefill = 2 * block  # vLLM's allocator keeps the blocks of shorter batches too
        # The blocks' activations are freed before the logits are made, which then take their place.
        return 1.04 * self.weights + max(sampling, prefill) + self.asleep(max_samples)

    def cache(self, tokens: float) -> float:
        """Of one sample."""
        whole = tokens * self._shape.cache_per_token * self._cached_value + self._shape.state_per_sample
        return whole / self._devices

    def least_cache(self) -> float:
        """vLLM will not start without room for the longest sample. The built-in engine's limit is fixed."""
        longest = self.cache(self._sizes.max_request_length + 256) * (2 if self._shape.is_recurrent else 1)
        builtin = min(min(self._sizes.samples_in_flight, BUILTIN_SAMPLES) * longest, BUILTIN_CACHE_BYTES)
        return max(longest, builtin * self._is_builtin)

    def most_cache(self) -> float:
        full = self._sizes.samples_in_flight * self.cache(self._sizes.max_request_length)
        return max(full, 2 * self.least_cache(), GIB // 4)

    def usual_cache(self) -> float:
        """Of one running sample, which has a share of its prompt."""
        sizes = self._sizes
        return self.cache(sizes.prompt_length / sizes.samples_per_group + usual_response(sizes))

    def samples_in(self, cache: float, most: int = MAX_SAMPLES) -> int:
        """vLLM will not start unless the cache has a state for every sample that it may decode."""
        return min(max(int(cache // self.cache(0)), 1), most) if self._shape.is_recurrent else most

    def on_host(self, way: Way) -> float:
        return PROCESS_BYTES + 1.5 * self.weights * way.takes_turns  # page-locked blocks are rounded up


def usual_response(sizes: Sizes) -> float:
    """In tokens: a third of the limit, but a short limit is mostly reached."""
    return max(sizes.response_length / 3, min(sizes.response_length, 512))


def weight_bytes(config: RunConfig, shape: ModelShape, value: int) -> float:
    in_blocks = shape.parameters - shape.embedding_parameters
    each = FOUR_BIT_BYTES if config.model.load_in_4bit else value
    return shape.embedding_parameters * value + in_blocks * each


def _bucket_bytes(config: RunConfig, shape: ModelShape, value: int) -> float:
    """What carries weights to the engines: at least the largest tensor, and at most all that is sent."""
    if sends_only_adapters(config, shape, engine_kind(config.engines, on_gpu=True)):
        return min(GIB, shape.adapter_parameters(config.optimizer) * value)
    return min(max(GIB, shape.vocabulary * shape.width * value), shape.parameters * value)


def _sending_bytes(config: RunConfig, shape: ModelShape, value: int) -> float:
    """What a sync makes on the way to the bucket, one tensor at a time."""
    engine = engine_kind(config.engines, on_gpu=True)
    if not config.objective.needs_engines or sends_only_adapters(config, shape, engine):
        return 0
    # A fused gate and up projection, or the experts' stack of them, is two thirds of a block.
    matrix = max(shape.width * shape.splits.get("intermediate_size", 0), shape.block_parameters * 2 / 3)
    gathered = 2 * value * max(matrix, shape.vocabulary * shape.width) * (config.learners.world_size > 1)
    merged = (2 * 4 + value) * matrix * config.optimizer.use_peft  # in float32, beside its operand
    return max(gathered, merged)
