"""Which ways of running a model on GPUs its shape does not allow."""

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.models.shape import ModelShape


def check_layout(
    config: RunConfig, shape: ModelShape | None, with_learners: bool = True, with_engines: bool = True
) -> None:
    """Without a `shape`, it checks what holds for every model."""
    problems = _learner_problems(config, shape) if with_learners else []
    problems += _engine_problems(config, shape) if with_engines else []
    if problems:
        raise InputError("\n".join(problems))


def engine_width_problem(config: RunConfig, on_gpu: bool) -> str | None:
    if config.engines.vllm_tensor_parallel_size > 1 and config.engine_kind(on_gpu) != "vllm":
        return "vllm_tensor_parallel_size needs vLLM, but the engine is the built-in one."
    return None


def _engine_problems(config: RunConfig, shape: ModelShape | None) -> list[str]:
    engines = config.engines
    problems = _engine_splits(engines.vllm_tensor_parallel_size, shape) if shape else []
    if problem := engine_width_problem(config, on_gpu=config.cluster.device != "cpu"):  # `auto` may find one
        problems.append(problem)
    if engines.vllm_grouped_decode and (conflict := _against_grouped_decode(config, shape)):
        problems.append(f"vllm_grouped_decode cannot go with {conflict}.")
    return problems


def _engine_splits(width: int, shape: ModelShape) -> list[str]:
    heads, key_heads, mlp = shape.splits.values()
    if heads % width or mlp % width or (key_heads % width and width % key_heads):  # vLLM copies key heads
        return [
            f"vllm_tensor_parallel_size ({width}) must divide the model's num_attention_heads ({heads}) and "
            f"intermediate_size ({mlp}), and divide or be a multiple of num_key_value_heads ({key_heads})."
        ]
    return []


def _against_grouped_decode(config: RunConfig, shape: ModelShape | None) -> str | None:
    if shape and shape.is_recurrent:
        return "a model with recurrent layers, whose samples share no cache"
    if not config.engines.vllm_enable_prefix_caching:
        return "vllm_enable_prefix_caching false"
    if config.engines.engine == "builtin":
        return "engine builtin"
    if config.cluster.device == "cpu":
        return "device cpu"
    return "model_dtype float32" if config.model.model_dtype == "float32" else None


def _learner_problems(config: RunConfig, shape: ModelShape | None) -> list[str]:
    problems = _learner_splits(config, shape) if shape else []
    if config.optimizer.use_peft and config.loss.ref_policy_update_freq:
        problems.append("ref_policy_update_freq cannot go with use_peft, whose reference is frozen.")
    return problems


def _learner_splits(config: RunConfig, shape: ModelShape) -> list[str]:
    learners = config.learners
    tensor = ("tensor_parallel_size", learners.tensor_parallel_size)
    both = ("tensor_parallel_size x sequence_parallel_size", learners.ranks_per_row)
    needs = {"num_attention_heads": both, "num_key_value_heads": tensor, "intermediate_size": tensor}
    problems = [
        f"{setting} ({ranks}) must divide the model's {size} ({shape.splits[size]})."
        for size, (setting, ranks) in needs.items()
        if shape.splits[size] % ranks
    ]
    if shape.is_recurrent and learners.ranks_per_row > 1:
        problems.append("tensor_parallel_size and sequence_parallel_size must be 1 for recurrent layers.")
    return problems
