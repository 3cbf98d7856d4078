"""How much of a GPU the learner takes, and an engine may."""

from dataclasses import dataclass

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.gpus import dtype_name

GIB = 2**30
MAX_SAMPLES = 512  # decoded at once by one engine
LONGEST_ROW = 16_384  # tokens; longer ones gain under 2%
HEADROOM = GIB  # kept free on a shared GPU, if it can be spared, in case the estimates fall short
CONTEXT_BYTES = GIB  # what a process costs before it allocates anything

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


@dataclass(frozen=True)
class Rows:
    """The size of a learner's forward pass."""

    tokens: int
    keeps_logits: bool = False
    """For the backward pass, which otherwise computes them again."""


def plan_rows(shape: ModelShape, config: RunConfig, gpu_bytes: int | None, shared: bool) -> Rows:
    """Unless `pack_length` is set, as long as the memory allows. `gpu_bytes` is None on a CPU.

    Each row's gradient is added to the last's, which takes as long as training on about 400 tokens.
    """
    least, learners = Rows(micro_batch_tokens(config, on_gpu=gpu_bytes is not None)), config.learners
    # In these cases a row is padded to its full length, or its memory is harder to foresee.
    is_plain = learners.compile_model and learners.ranks_per_row == 1 and not shape.is_recurrent
    is_plain = is_plain and learners.attention_backend != "sdpa" and _value_bytes(config, on_gpu=True) == 2
    if gpu_bytes is None or learners.pack_length or not is_plain:
        return least
    needed = learner_bytes(shape, config, least)
    if not shared:
        room = 0.85 * gpu_bytes
    elif asked := config.engines.vllm_gpu_memory_utilization:
        room = (0.95 - asked) * gpu_bytes
    else:  # a larger cache gains more than a longer row, until it holds a full batch
        spare = gpu_bytes - needed - least_engine_bytes(shape, config)
        room = needed + max(spare - _usual_cache_bytes(shape, config), spare / 8)
    longer = (Rows(tokens, keeps_logits=True) for tokens in range(LONGEST_ROW, least.tokens - 1, -512))
    return next((rows for rows in longer if learner_bytes(shape, config, rows) <= room), least)


def learner_bytes(shape: ModelShape, config: RunConfig, rows: Rows | None = None) -> int:
    """An estimate of one learner's peak on a GPU, by default with the shortest rows that it would take."""
    learners, value = config.learners, _value_bytes(config, on_gpu=True)
    tokens = rows.tokens if rows else micro_batch_tokens(config, on_gpu=True)
    chunk = min(tokens * shape.vocabulary, 2**28)
    # FSDP's buffers for its largest unit: two in float32, or for a frozen one two as it is kept.
    gathered = 2 * value if config.optimizer.use_peft else 8
    parts = (
        _model_bytes(shape, config) / learners.shard_degree,
        shape.activations_per_token * tokens * value * _share_kept(shape, learners) / learners.ranks_per_row,
        gathered * shape.embedding_parameters / learners.tensor_parallel_size,
        (tokens * shape.vocabulary if rows and rows.keeps_logits else chunk) * value,
        chunk * value,  # the gradient of a chunk of logits
        min(shape.parameters * value, GIB),  # the bucket that carries weights
    )
    return int(1.03 * sum(parts)) + CONTEXT_BYTES  # the allocator wastes a little


def engine_memory(shape: ModelShape, config: RunConfig, gpu_bytes: int | None, shared: bool) -> EngineMemory:
    """`gpu_bytes` is None on a CPU. On a shared GPU the cache's size is fixed in advance, since vLLM's
    own measurement would count whatever the learner allocates meanwhile."""
    asked = config.engines.vllm_gpu_memory_utilization
    value = _value_bytes(config, on_gpu=gpu_bytes is not None)
    longest = config.sizes.max_request_length
    fixed, least = _engine_parts(shape, config, value)
    per_sample = longest * shape.cache_per_token * value + shape.state_per_sample
    most = max(config.sizes.samples_in_flight * per_sample, least, GIB // 4)

    def samples_in(cache: float) -> int:
        """vLLM will not start unless the cache has a state for every sample that it may decode."""
        state = shape.state_per_sample // config.engines.vllm_tensor_parallel_size
        return min(max(int(cache // state), 1), MAX_SAMPLES) if state else MAX_SAMPLES

    if gpu_bytes is None:
        cache = max(min(most, 4 * GIB), least)
        return EngineMemory(0.05, cache, samples_in(cache))
    if not shared:
        share, weights = asked or 0.9, shape.parameters * value / config.engines.vllm_tensor_parallel_size
        if weights > share * gpu_bytes:
            raise InputError(
                f"An engine's weights take {weights / GIB:.0f} GiB of each GPU, and it may use only "
                f"{share * gpu_bytes / GIB:.0f}. Raise --vllm_tensor_parallel_size or "
                "--vllm_gpu_memory_utilization."
            )
        return EngineMemory(share, None, samples_in(share * gpu_bytes - fixed))

    learner = learner_bytes(shape, config, plan_rows(shape, config, gpu_bytes, shared))
    left = gpu_bytes - learner - fixed
    cache = int(asked * gpu_bytes) - fixed if asked else min(max(left - HEADROOM, min(left, least)), most)
    if cache >= least:
        return EngineMemory((fixed + cache) / gpu_bytes, cache, samples_in(cache))
    if asked:
        advice = "Raise --vllm_gpu_memory_utilization."
    elif (value if config.optimizer.use_peft else 18) * shape.parameters + fixed + least > gpu_bytes:
        advice = "The weights and optimiser alone are too large: use more GPUs, LoRA or a smaller model."
    else:
        advice = "Lower --pack_length or --activation_memory_budget, or set --vllm_gpu_memory_utilization."
    raise InputError(
        f"The learner needs about {learner / GIB:.0f} GiB and the engine at least "
        f"{(fixed + least) / GIB:.0f}, of a GPU with {gpu_bytes / GIB:.0f}. {advice} "
        "Or pass --device cpu."
    )


def least_engine_bytes(shape: ModelShape, config: RunConfig) -> int:
    """On each of an engine's GPUs."""
    return sum(_engine_parts(shape, config, _value_bytes(config, on_gpu=True)))


def _engine_parts(shape: ModelShape, config: RunConfig, value: int) -> tuple[int, int]:
    """For one GPU: all but the cache, and the least cache."""
    width = config.engines.vllm_tensor_parallel_size
    sampling = 8 * MAX_SAMPLES * shape.vocabulary * 4  # several float32 copies of the logits
    context = CONTEXT_BYTES * 3 // 2  # CUDA graphs and activations too
    cache = 2 * (
        (config.sizes.max_request_length + 256) * shape.cache_per_token * value + shape.state_per_sample
    )
    return shape.parameters * value // width + sampling + context, cache // width


def _usual_cache_bytes(shape: ModelShape, config: RunConfig) -> float:
    """Of a full batch, if a running response has a third of its limit on average."""
    tokens = config.sizes.prompt_length / config.sampling.num_samples_per_prompt_rollout
    tokens += max(config.sizes.response_length / 3, min(config.sizes.response_length, 256))
    return min(config.sizes.samples_in_flight, MAX_SAMPLES) * tokens * shape.cache_per_token * 2


def _model_bytes(shape: ModelShape, config: RunConfig) -> int:
    """Of the weights, gradients, optimiser and reference, over all the ranks of a replica."""
    options, value = config.optimizer, _value_bytes(config, on_gpu=True)
    if options.use_peft:
        return shape.parameters * value + shape.adapter_parameters(options) * (16 + value)
    per_parameter = 16 + value  # float32 weights, gradients and two moments; the copy that computes
    if config.keeps_reference:
        per_parameter += 4 if config.loss.ref_policy_update_freq else value
    one_moment = shape.parameters - shape.embedding_parameters if options.optimizer_type == "muon" else 0
    return shape.parameters * per_parameter - 4 * one_moment


def _share_kept(shape: ModelShape, learners: LearnerConfig) -> float:
    """Of the activations."""
    least = shape.least_share_kept
    if learners.compile_model and learners.activation_memory_budget < 1:
        return least + learners.activation_memory_budget * (1 - least)
    # Uncompiled norms and rotations keep their float32 intermediates as well.
    whole = 1.0 if learners.compile_model else 2.0
    if modules := set(learners.gradient_checkpointing_modules):
        return least + (whole - least) * (1 - 0.3 * len(modules))
    return least if learners.gradient_checkpointing else whole


def _value_bytes(config: RunConfig, on_gpu: bool) -> int:
    return 2 if dtype_name(config, on_gpu) == "bfloat16" else 4


def micro_batch_tokens(config: RunConfig, on_gpu: bool) -> int:
    """The fewest tokens that one forward pass of one learner has room for."""
    row = config.learners.pack_length or max(config.sizes.max_sample_length, 4096 if on_gpu else 512)
    return row * config.learners.per_device_train_batch_size
