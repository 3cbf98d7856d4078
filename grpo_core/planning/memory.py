"""How much of a GPU the learner takes, and an engine may."""

from dataclasses import dataclass

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB

MAX_SAMPLES = 512  # decoded at once by one engine
BUILTIN_CACHE_BYTES, BUILTIN_SAMPLES = 4 * GIB, 128  # of the built-in engine, on any device
LONGEST_ROW = 16_384  # tokens; longer ones gain under 2%
HEADROOM = GIB  # kept free on a shared GPU, if it can be spared, in case the estimates fall short
CONTEXT_BYTES = GIB  # what a process costs before it allocates anything
# The least of a decode step's reading that grouping must spare. On an H100, 3 GiB only paid for itself.
GROUPING_BYTES = 6 * GIB

MEMORY_ADVICE = {
    "engine": "Lower --vllm_gpu_memory_utilization, or raise --vllm_tensor_parallel_size. If the cache is "
    "too small for one sample, raise either, or lower --response_length.",
    "learner": "Set --gradient_checkpointing, lower --pack_length towards the longest sample, raise "
    "--sequence_parallel_size, or use more learners. On a shared GPU, lower --vllm_gpu_memory_utilization.",
    "scorer": "Lower --num_reward_workers.",
    "sampler": "Lower --async_steps. Pass it to `grpo resume`, as `grpo train` could take it for a new run.",
}
"""By the role of the process that ran out."""


@dataclass(frozen=True)
class EngineMemory:
    utilization: float
    """The share of the device that must be free when the engine starts."""
    cache_bytes: int | None = None
    """The KV cache's size. None lets vLLM measure what is left of its share."""
    max_samples: int = MAX_SAMPLES
    misfit: str = ""
    """Why vLLM would not fit, if it would not."""


@dataclass(frozen=True)
class Rows:
    """The size of a learner's forward pass."""

    tokens: int
    least_tokens: int
    """A small step is cut into shorter rows, but none shorter than this."""
    keeps_logits: bool = False
    """For the backward pass, which otherwise computes them again."""


class MemoryModel:
    """Estimates, in bytes on one device, for a model that computes in `dtype`."""

    def __init__(self, config: RunConfig, shape: ModelShape, dtype: str) -> None:
        self._config, self._shape, self._sizes = config, shape, config.sizes
        self._value = 2 if dtype == "bfloat16" else 4  # bytes
        self._asked = config.engines.vllm_gpu_memory_utilization
        self._engine_gpus = config.engines.vllm_tensor_parallel_size

    def shortest_rows(self, on_gpu: bool = True) -> Rows:
        learners = self._config.learners
        row = learners.pack_length or max(self._sizes.max_sample_length, 4096 if on_gpu else 512)
        tokens = row * learners.per_device_train_batch_size
        return Rows(tokens, tokens)

    def longest_rows(self, gpu_bytes: int, shared: bool) -> Rows:
        """Unless `pack_length` is set, as long as the memory allows.

        Each row's gradient is added to the last's, which takes as long as training on about 400 tokens.
        """
        least, learners = self.shortest_rows(), self._config.learners
        # In these cases a row is padded to its full length, or its memory is harder to foresee.
        is_plain = learners.compile_model and learners.ranks_per_row == 1 and not self._shape.is_recurrent
        is_plain = is_plain and learners.attention_backend != "sdpa" and self._value == 2
        if learners.pack_length or not is_plain:
            return least
        needed = self.learner_bytes(least)
        if not shared:
            room = 0.85 * gpu_bytes
        elif self._asked:
            room = (0.95 - self._asked) * gpu_bytes
        else:  # a larger cache gains more than a longer row, until it holds a full batch
            spare = gpu_bytes - needed - sum(self.engine_parts())
            room = needed + max(spare - self._usual_cache_bytes(), spare / 8)
        lengths = range(LONGEST_ROW, least.tokens - 1, -512)
        longer = (Rows(tokens, least.tokens, keeps_logits=True) for tokens in lengths)
        return next((rows for rows in longer if self.learner_bytes(rows) <= room), least)

    def learner_bytes(self, rows: Rows) -> int:
        shape, learners, value, tokens = self._shape, self._config.learners, self._value, rows.tokens
        chunk = min(tokens * shape.vocabulary, 2**28)
        # FSDP's buffers for its largest unit: two in float32, or for a frozen one two as it is kept.
        gathered = 2 * value if self._config.optimizer.use_peft else 8
        parts = (
            self._model_bytes() / learners.shard_degree,
            shape.activations_per_token * tokens * value * self._share_kept() / learners.ranks_per_row,
            gathered
            * max(shape.embedding_parameters, shape.block_parameters)
            / learners.tensor_parallel_size,
            (tokens * shape.vocabulary if rows.keeps_logits else chunk) * value,
            chunk * value,  # the gradient of a chunk of logits
            min(shape.parameters * value, GIB),  # the bucket that carries weights
        )
        return int(1.03 * sum(parts)) + CONTEXT_BYTES  # the allocator wastes a little

    def engine_parts(self) -> tuple[int, int]:
        """All but the cache, and the least cache."""
        weights = self._shape.parameters * self._value // self._engine_gpus
        sampling = 8 * MAX_SAMPLES * self._shape.vocabulary * 4  # several float32 copies of the logits
        context = CONTEXT_BYTES * 3 // 2  # CUDA graphs and activations too
        cache = 2 * self._sample_bytes(self._sizes.max_request_length + 256)
        return weights + sampling + context, cache // self._engine_gpus

    def engine_on_cpu(self) -> EngineMemory:
        cache = max(min(self._most_cache_bytes(), 4 * GIB), self.engine_parts()[1])
        return EngineMemory(0.05, cache, self._samples_in(cache))

    def engine_alone(self, gpu_bytes: int) -> EngineMemory:
        share, weights = self._asked or 0.9, self._shape.parameters * self._value / self._engine_gpus
        if weights <= share * gpu_bytes:
            return EngineMemory(share, None, self._samples_in(share * gpu_bytes - self.engine_parts()[0]))
        return EngineMemory(
            share,
            misfit=f"An engine's weights take {weights / GIB:.0f} GiB of each GPU, and it may use only "
            f"{share * gpu_bytes / GIB:.0f}. Raise --vllm_tensor_parallel_size or "
            "--vllm_gpu_memory_utilization.",
        )

    def engine_beside_learner(self, gpu_bytes: int, rows: Rows) -> EngineMemory:
        """The cache's size is fixed in advance, since vLLM would measure what the learner allocates too."""
        learner, (fixed, least) = self.learner_bytes(rows), self.engine_parts()
        left = gpu_bytes - learner - fixed
        if self._asked:
            cache = int(self._asked * gpu_bytes) - fixed
        else:
            cache = min(max(left - HEADROOM, min(left, least)), self._most_cache_bytes())
        if cache >= least:
            return EngineMemory((fixed + cache) / gpu_bytes, cache, self._samples_in(cache))
        per_parameter = self._value if self._config.optimizer.use_peft else 18
        if self._asked:
            advice = "Raise --vllm_gpu_memory_utilization."
        elif per_parameter * self._shape.parameters + fixed + least > gpu_bytes:
            advice = "The weights and optimiser alone are too large: use more GPUs, LoRA or a smaller model."
        else:
            advice = (
                "Lower --pack_length or --activation_memory_budget, or set --vllm_gpu_memory_utilization."
            )
        return EngineMemory(
            0,
            misfit=f"The learner needs about {learner / GIB:.0f} GiB and the engine at least "
            f"{(fixed + least) / GIB:.0f}, of a GPU with {gpu_bytes / GIB:.0f}. {advice} "
            "Or pass --device cpu.",
        )

    def gains_from_groups(self) -> bool:
        engines, sizes = self._config.engines, self._sizes
        if not (self._config.objective.samples and engines.vllm_enable_prefix_caching):
            return False
        if self._shape.is_recurrent or self._value == 4:  # FlashAttention does not take float32
            return False
        if engines.vllm_enforce_eager or engines.deterministic:  # the GPU is not the limit then
            return False
        samples = min(sizes.samples_in_flight / engines.vllm_num_engines, MAX_SAMPLES)
        repeats = samples * (1 - 1 / sizes.samples_per_group)
        return repeats * self._sample_bytes(sizes.prompt_length) / self._engine_gpus > GROUPING_BYTES

    def _sample_bytes(self, tokens: int) -> int:
        """Of the cache."""
        return tokens * self._shape.cache_per_token * self._value + self._shape.state_per_sample

    def _most_cache_bytes(self) -> int:
        full = self._sizes.samples_in_flight * self._sample_bytes(self._sizes.max_request_length)
        return max(full, self.engine_parts()[1], GIB // 4)

    def _usual_cache_bytes(self) -> float:
        """Of a full batch, if a running response has a third of its limit on average."""
        sizes = self._sizes
        tokens = sizes.prompt_length / sizes.samples_per_group
        tokens += max(sizes.response_length / 3, min(sizes.response_length, 256))
        return min(sizes.samples_in_flight, MAX_SAMPLES) * tokens * self._shape.cache_per_token * 2

    def _samples_in(self, cache: float) -> int:
        """vLLM will not start unless the cache has a state for every sample that it may decode."""
        state = self._shape.state_per_sample // self._engine_gpus
        return min(max(int(cache // state), 1), MAX_SAMPLES) if state else MAX_SAMPLES

    def _model_bytes(self) -> int:
        """Of the weights, gradients, optimiser and reference, over all the ranks of a replica."""
        shape, options, value = self._shape, self._config.optimizer, self._value
        if options.use_peft:
            return shape.parameters * value + shape.adapter_parameters(options) * (16 + value)
        per_parameter = 16 + value  # float32 weights, gradients and two moments; the copy that computes
        if self._config.keeps_reference:
            per_parameter += 4 if self._config.loss.ref_policy_update_freq else value
        one_moment = shape.parameters - shape.embedding_parameters if options.optimizer_type == "muon" else 0
        return shape.parameters * per_parameter - 4 * one_moment

    def _share_kept(self) -> float:
        """Of the activations."""
        least, learners = self._shape.least_share_kept, self._config.learners
        if learners.compile_model and learners.activation_memory_budget < 1:
            return least + learners.activation_memory_budget * (1 - least)
        # Uncompiled norms and rotations keep their float32 intermediates as well.
        whole = 1.0 if learners.compile_model else 2.0
        if modules := set(learners.gradient_checkpointing_modules):
            return least + (whole - least) * (1 - 0.3 * len(modules))
        return least if learners.gradient_checkpointing else whole
