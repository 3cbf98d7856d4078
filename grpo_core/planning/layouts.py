"""Which ways of running a model its shape or the hardware does not allow."""

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape


def check_layout(
    config: RunConfig,
    shape: ModelShape | None,
    with_learners: bool = True,
    with_engines: bool = True,
    gpus: int | None = None,
) -> None:
    """Without a `shape`, it checks what holds for every model, and without `gpus`, for every cluster."""
    problems = _learner_problems(config, shape) if with_learners else []
    if with_engines:
        # Until the machine is known, suppose that it has GPUs, and as many as suit the transport.
        on_gpu = config.cluster.device != "cpu"
        gpus = gpus or (1 if config.engines.weight_transport == "ipc" else 2)
        shared = on_gpu and shares_a_gpu(config, gpus)
        problems += _engine_model_problems(config, shape) if shape else []
        problems += engine_problems(config, on_gpu, shared, with_learners)
    if problems:
        raise InputError("\n".join(problems))


def engine_problems(config: RunConfig, on_gpu: bool, shared: bool, with_learners: bool) -> list[str]:
    """With any model. `shared` is for an engine on the learner's GPU."""
    engines, problems = config.engines, []
    is_builtin = engine_kind(config, on_gpu) == "builtin"
    if engines.vllm_tensor_parallel_size > 1 and is_builtin:
        problems.append("vllm_tensor_parallel_size needs vLLM, but the engine is the built-in one.")
    if engines.vllm_grouped_decode:
        if is_builtin or not on_gpu:
            problems.append("vllm_grouped_decode needs vLLM on a GPU.")
        if not engines.vllm_enable_prefix_caching:
            problems.append("vllm_grouped_decode needs vllm_enable_prefix_caching.")
        if config.model.model_dtype == "float32":
            problems.append("vllm_grouped_decode cannot go with model_dtype float32.")
    if with_learners:
        if engines.weight_transport == "ipc" and not shared:
            found = "they are apart" if on_gpu else "the run has no GPU"
            problems.append(
                f"weight_transport ipc needs the learner and the engine on one GPU, but {found}. "
                "Leave it at auto."
            )
        if engines.weight_transport == "broadcast" and shared:
            problems.append(
                "weight_transport broadcast needs the learner and the engine on different GPUs, "
                "but they share one. Leave it at auto."
            )
    return problems


def _engine_model_problems(config: RunConfig, shape: ModelShape) -> list[str]:
    width, problems = config.engines.vllm_tensor_parallel_size, []
    heads, key_heads, mlp = shape.splits.values()
    if heads % width or mlp % width or (key_heads % width and width % key_heads):  # vLLM copies key heads
        problems.append(
            f"vllm_tensor_parallel_size ({width}) must divide the model's num_attention_heads ({heads}) and "
            f"intermediate_size ({mlp}), and divide or be a multiple of num_key_value_heads ({key_heads})."
        )
    if config.engines.vllm_grouped_decode and shape.is_recurrent:
        problems.append("vllm_grouped_decode cannot go with recurrent layers, whose samples share no cache.")
    return problems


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


def engine_kind(config: RunConfig, on_gpu: bool) -> str:
    """`engine`, with `auto` resolved."""
    return config.engines.engine if config.engines.engine != "auto" else "vllm" if on_gpu else "builtin"


def shares_a_gpu(config: RunConfig, gpus: int) -> bool:
    """Whether a learner and an engine sit on one of so many GPUs. With only one, they need no telling."""
    engines = config.engines
    needed = config.learners.world_size + engines.vllm_num_engines * engines.vllm_tensor_parallel_size
    return config.objective.samples and needed == 2 and (engines.single_gpu_mode or gpus == 1)
