"""How much of a GPU the learner takes, and an engine may."""

from dataclasses import dataclass, field
from typing import Any, Self

from grpo_core.config import RunConfig
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.errors import InputError

GIB = 2**30
MAX_SAMPLES = 512  # decoded at once by one engine
CONTEXT_BYTES = GIB  # what a process costs before it allocates anything


@dataclass(frozen=True)
class EngineMemory:
    utilization: float
    """The share of the device that must be free when the engine starts."""
    cache_bytes: int | None = None
    """The KV cache's size. None lets vLLM measure what is left of its share."""
    max_samples: int = MAX_SAMPLES


@dataclass(frozen=True)
class ModelShape:
    vocabulary: int
    parameters: int
    embedding_parameters: int
    """Of the embedding and the head."""
    activations_per_token: int
    """Values that the blocks keep for the backward pass."""
    cache_per_token: int
    """Values in the KV cache."""
    adapter_widths: dict[str, int] = field(default_factory=dict)
    """For each kind of matrix, the parameters of its LoRA adapters at rank 1."""
    least_share_kept: float = 0.2
    """Of the activations, when all are recomputed: the blocks' inputs, and one block's with gradients."""
    state_per_sample: int = 0
    """Bytes that vLLM's cache holds for a sample of any length, if the model has recurrent layers."""

    def adapter_parameters(self, options: OptimizerConfig) -> int:
        return options.lora_r * sum(
            self.adapter_widths.get(name, 0) for name in set(options.lora_target_modules)
        )

    @classmethod
    def of(cls, hf: Any) -> Self:
        """Exact for the attention-only families that can be trained, and near enough for other models."""
        width, layers, heads = hf.hidden_size, hf.num_hidden_layers, hf.num_attention_heads
        head = getattr(hf, "head_dim", None) or width // heads
        queries, keys = head * heads, head * getattr(hf, "num_key_value_heads", heads)
        mlp = getattr(hf, "intermediate_size", 4 * width)
        block = width * (2 * queries + 2 * keys + 3 * mlp)
        embeddings = width * hf.vocab_size * (1 if getattr(hf, "tie_word_embeddings", False) else 2)
        activations = 4 * width + 3 * queries + 3 * keys + 3 * mlp
        sides = {"q": queries, "k": keys, "v": keys, "o": queries, "gate": mlp, "up": mlp, "down": mlp}
        adapters = {f"{name}_proj": layers * (width + side) for name, side in sides.items()}
        parameters, state = layers * block + embeddings, 0
        if recurrent := (getattr(hf, "layer_types", None) or []).count("linear_attention"):
            delta_keys = hf.linear_num_key_heads * hf.linear_key_head_dim
            delta_values = hf.linear_num_value_heads * hf.linear_value_head_dim
            parameters += recurrent * width * (2 * delta_keys + 3 * delta_values - 2 * queries - 2 * keys)
            # Every layer takes whole pages, which fit a state in float32, rounded up to 16 tokens' cache.
            convolved = hf.linear_conv_kernel_dim * (2 * delta_keys + delta_values)
            state = 4 * layers * (hf.linear_key_head_dim * delta_values + convolved + 16 * keys)
        least = min(width / activations + 2 / layers, 1.0)
        return cls(
            hf.vocab_size,
            parameters,
            embeddings,
            layers * activations,
            (layers - recurrent) * 2 * keys,
            adapters,
            least,
            state,
        )


def learner_bytes(shape: ModelShape, config: RunConfig) -> int:
    """An estimate of one learner's peak on a GPU."""
    learners, value = config.learners, _value_bytes(config, on_gpu=True)
    tokens = config.micro_batch_tokens(on_gpu=True)
    # FSDP's buffers for its largest unit: two in float32, or for a frozen one two as it is kept.
    gathered = 2 * value if config.optimizer.use_peft else 8
    parts = (
        _model_bytes(shape, config) / learners.shard_degree,
        shape.activations_per_token * tokens * value * _share_kept(shape, learners) / learners.ranks_per_row,
        gathered * shape.embedding_parameters / learners.tensor_parallel_size,
        2 * min(tokens * shape.vocabulary, 2**28) * value,  # a chunk of logits, and its gradient
        min(shape.parameters * value, GIB),  # the bucket that carries weights
    )
    return int(1.03 * sum(parts)) + CONTEXT_BYTES  # the allocator wastes a little


def engine_memory(shape: ModelShape, config: RunConfig, gpu_bytes: int | None, shared: bool) -> EngineMemory:
    """`gpu_bytes` is None on a CPU. On a shared GPU the cache's size is fixed in advance, since vLLM's
    own measurement would count whatever the learner allocates meanwhile."""
    asked = config.engines.vllm_gpu_memory_utilization
    value = _value_bytes(config, on_gpu=gpu_bytes is not None)
    longest = config.max_request_length
    outstanding = (config.sampling.async_steps + 1) * config.samples_per_step
    fixed, least = _engine_parts(shape, config, value)
    most = max(
        outstanding * (longest * shape.cache_per_token * value + shape.state_per_sample), least, GIB // 4
    )

    def samples_in(cache: float) -> int:
        """vLLM will not start unless the cache has a state for every sample that it may decode."""
        state = shape.state_per_sample // config.engines.vllm_tensor_parallel_size
        return min(max(int(cache // state), 1), MAX_SAMPLES) if state else MAX_SAMPLES

    if gpu_bytes is None:
        cache = max(min(most, 4 * GIB), least)
        return EngineMemory(0.05, cache, samples_in(cache))
    if not shared:
        return EngineMemory(asked or 0.9, None, samples_in((asked or 0.9) * gpu_bytes - fixed))

    learner = learner_bytes(shape, config)
    cache = int(asked * gpu_bytes) - fixed if asked else min(gpu_bytes - learner - fixed, most)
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
        "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing."
    )


def least_engine_bytes(shape: ModelShape, config: RunConfig) -> int:
    """On each of an engine's GPUs."""
    return sum(_engine_parts(shape, config, _value_bytes(config, on_gpu=True)))


def _engine_parts(shape: ModelShape, config: RunConfig, value: int) -> tuple[int, int]:
    """For one GPU: all but the cache, and the least cache."""
    width = config.engines.vllm_tensor_parallel_size
    sampling = 8 * MAX_SAMPLES * shape.vocabulary * 4  # several float32 copies of the logits
    context = CONTEXT_BYTES * 3 // 2  # CUDA graphs and activations too
    cache = 2 * ((config.max_request_length + 256) * shape.cache_per_token * value + shape.state_per_sample)
    return shape.parameters * value // width + sampling + context, cache // width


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
    return 2 if config.dtype_name(on_gpu) == "bfloat16" else 4
