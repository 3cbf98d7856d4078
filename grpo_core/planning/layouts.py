"""Where learners and engines run, and which ways a model's shape or the hardware does not allow."""

from dataclasses import dataclass

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.hardware import EngineConfig, LearnerConfig
from grpo_core.models.quantising import GROUP_SIZES
from grpo_core.models.shape import ModelShape, Routing


@dataclass(frozen=True)
class Layout:
    """The `auto` settings, resolved."""

    on_gpu: bool
    shared: bool
    """Each GPU holds one learner and one engine."""
    engine: str | None
    transport: str
    learners: int = 1
    engines: int = 1
    engine_width: int = 1
    ranks_per_row: int = 1

    @property
    def gpus(self) -> int:
        """That it takes, or would if it were on GPUs."""
        return self.learners + self.engines * self.engine_width * (not self.shared)

    def __str__(self) -> str:
        learners = _counted(self.learners, "learner")
        learners += f" ({self.ranks_per_row} to a row)" * (self.ranks_per_row > 1)
        engines = _counted(self.engines, "vLLM engine" if self.engine == "vllm" else "built-in engine")
        engines += f" ({self.engine_width} GPUs each)" * (self.engine_width > 1)
        place = _counted(self.gpus, "shared GPU" if self.shared else "GPU") if self.on_gpu else "the CPU"
        return (
            f"{place}, with {' and '.join([learners] * bool(self.learners) + [engines] * bool(self.engines))}"
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def choose_layout(config: RunConfig, gpus: int, with_engines: bool = True) -> Layout:
    """For the numbers of learners and engines in `config`, which `splits.py` chooses."""
    on_gpu = gpus > 0 if config.cluster.device == "auto" else config.cluster.device == "gpu"
    engines, trains = config.engines, config.objective.trains
    learners, together = (config.learners.world_size, config.learners.ranks_per_row) if trains else (0, 1)
    if not with_engines:
        return Layout(on_gpu, False, None, "cpu", learners, 0, 1, together)
    shared = on_gpu and shares_gpus(config, gpus)
    if problems := _engine_problems(config, on_gpu, shared):
        raise InputError("\n".join(problems))
    kind, transport = engine_kind(engines, on_gpu), engines.weight_transport
    if transport == "auto":
        transport = "ipc" if shared else "broadcast"
    return Layout(on_gpu, shared, kind, transport, learners, engines.count, engines.width, together)


def check_layout(config: RunConfig, shape: ModelShape | None, with_engines: bool = True) -> None:
    """What holds on every cluster, and without a `shape`, for every model."""
    problems = []
    if config.model.load_in_4bit and shape and not shape.takes_four_bits:
        problems.append(
            "load_in_4bit takes only dense models with the matrices of Llama or Phi-3, "
            f"in widths that are multiples of {min(GROUP_SIZES)}."
        )
    if config.objective.trains:
        problems += _learner_model_problems(config.learners, shape) if shape else []
        if config.optimizer.optimizer_type == "adamw_8bit" and config.learners.tensor_parallel_size > 1:
            problems.append("optimizer_type adamw_8bit cannot go with tensor_parallel_size.")
        if config.learners.offload_activations and config.learners.gradient_checkpointing is False:
            problems.append("offload_activations needs gradient_checkpointing, which is false.")
        if config.optimizer.use_peft and config.loss.ref_policy_update_freq:
            problems.append("ref_policy_update_freq cannot go with use_peft, whose reference is frozen.")
        if config.model.load_in_4bit and not config.optimizer.use_peft:
            problems.append("load_in_4bit needs use_peft: weights in 4 bits cannot be trained.")
        if config.model.load_in_4bit and config.learners.tensor_parallel_size > 1:
            problems.append("load_in_4bit cannot go with tensor_parallel_size: each learner holds the base.")
    if with_engines:
        on_gpu = config.cluster.device != "cpu"
        shared = on_gpu and shares_gpus(config)
        problems += _engine_model_problems(config.engines, shape) if shape else []
        problems += _engine_problems(config, on_gpu, shared)
    if problems:
        raise InputError("\n".join(problems))


def _engine_problems(config: RunConfig, on_gpu: bool, shared: bool) -> list[str]:
    """With any model. `shared` is for an engine on the learner's GPU."""
    engines, problems = config.engines, []
    is_builtin = engine_kind(engines, on_gpu) == "builtin"
    if engines.width > 1 and is_builtin:
        problems.append("vllm_tensor_parallel_size needs vLLM, but the engine is the built-in one.")
    if config.model.model_dtype == "float32" and on_gpu and not is_builtin:
        problems += float32_problems(config, "model_dtype is float32")
    if engines.vllm_grouped_decode:
        if is_builtin or not on_gpu:
            problems.append("vllm_grouped_decode needs vLLM on a GPU.")
        if not engines.vllm_enable_prefix_caching:
            problems.append("vllm_grouped_decode needs vllm_enable_prefix_caching.")
    if engines.vllm_compile and engines.vllm_enforce_eager:
        problems.append("vllm_compile cannot go with vllm_enforce_eager.")
    if config.sampling.has_fp8_cache:
        if is_builtin or not on_gpu:
            problems.append("vllm_kv_cache_dtype fp8 needs vLLM on a GPU.")
        if engines.vllm_grouped_decode:
            problems.append("vllm_kv_cache_dtype fp8 cannot go with vllm_grouped_decode.")
        if config.objective.trains and not (config.loss.use_rho_correction or config.loss.use_vllm_logprobs):
            problems.append("vllm_kv_cache_dtype fp8 needs use_rho_correction, or it biases the gradient.")
    if engines.vllm_enable_sleep_mode and not (config.objective.trains and (shared or not on_gpu)):
        problems.append("vllm_enable_sleep_mode needs the learner and the engine on one GPU.")
    if config.objective.trains:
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


def float32_problems(config: RunConfig, cause: str) -> list[str]:
    """For a vLLM that computes in float32 on a GPU."""
    flags = {
        "--load_in_4bit": config.model.load_in_4bit,
        "--vllm_kv_cache_dtype fp8": config.sampling.has_fp8_cache,
        "--vllm_grouped_decode": config.engines.vllm_grouped_decode,
    }
    return [f"{flag} needs bfloat16 in vLLM, but {cause}." for flag, is_given in flags.items() if is_given]


def _engine_model_problems(engines: EngineConfig, shape: ModelShape) -> list[str]:
    width, problems = engines.width, []
    heads, key_heads, mlp = shape.splits.values()
    if heads % width or mlp % width or (key_heads % width and width % key_heads):  # vLLM copies key heads
        problems.append(
            f"vllm_tensor_parallel_size ({width}) must divide the model's num_attention_heads ({heads}) and "
            f"intermediate_size ({mlp}), and divide or be a multiple of num_key_value_heads ({key_heads})."
        )
    if engines.vllm_grouped_decode and shape.is_recurrent:
        problems.append("vllm_grouped_decode cannot go with recurrent layers, whose samples share no cache.")
    return problems


def _learner_model_problems(learners: LearnerConfig, shape: ModelShape) -> list[str]:
    if learners.learner_backend == "olmo_core" and not shape.in_olmo_core:
        return ["learner_backend olmo_core lacks this model's architecture. Leave the setting at auto."]
    if learners.ranks_per_row > 1 and learner_backend(learners, shape) == "transformers":
        return ["tensor_parallel_size and sequence_parallel_size must be 1 on the transformers back end."]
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


def engine_kind(engines: EngineConfig, on_gpu: bool) -> str:
    """`engine`, with `auto` resolved."""
    return engines.engine if engines.engine != "auto" else "vllm" if on_gpu else "builtin"


def learner_backend(learners: LearnerConfig, shape: ModelShape) -> str:
    """`learner_backend`, with `auto` resolved."""
    usual = "olmo_core" if shape.in_olmo_core else "transformers"
    return usual if learners.learner_backend == "auto" else learners.learner_backend


def stored_routing(config: RunConfig, shape: ModelShape) -> Routing | None:
    """What the engines are to report of each token, for the log."""
    is_replayed = config.engines.routing_replay and config.objective.samples and config.objective.trains
    return shape.routing if is_replayed else None


def shares_gpus(config: RunConfig, gpus: int | None = None) -> bool:
    """With only one GPU, a learner and an engine need no telling."""
    if not (config.objective.samples and config.objective.trains and config.can_share_gpus):
        return False
    return config.engines.must_share or gpus == config.learners.world_size == config.engines.count == 1
