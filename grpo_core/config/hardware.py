"""Settings that change where and how fast a run goes, but not what it learns."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from grpo_core.config.section import Section


class LearnerConfig(Section):
    """The processes that hold the model and its optimiser."""

    num_learners_per_node: list[PositiveInt] | None = Field(None, min_length=1)
    """Learner ranks on each node, one GPU each: `8 8` is two nodes of eight. Unset, the run chooses."""
    fsdp_shard_degree: int | None = Field(None, ge=1)
    """Ranks that share one copy of the model. Unset, all ranks of a replica do."""
    fsdp_num_replicas: int | None = Field(None, ge=1)
    """Copies of the model. Unset, it follows from `fsdp_shard_degree`, or is 1."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Learner ranks that split each matrix between them, and work on the same rows."""
    sequence_parallel_size: int | None = Field(None, ge=1)
    """Learner ranks that split each row between them (Ulysses). Unset: 1, unless a sample needs more."""
    pack_length: int | None = Field(None, ge=2)
    """Tokens in a packed row. Unset: as many as the memory suits, and at least the longest sample."""
    per_device_train_batch_size: int = Field(1, ge=1)
    """Rows in one forward pass."""
    share_prompts: bool = True
    """Compute a group's prompt once per row, not once per sample. The gradient is the same."""
    compile_model: bool = True
    """Compile the transformer blocks, on a GPU."""
    activation_memory_budget: float = Field(1.0, ge=0, le=1)
    """The share of activations kept for the backward pass; the rest are recomputed. Needs compiling."""
    gradient_checkpointing: bool | None = None
    """Recompute every block in the backward pass, or none. Unset: as many as the memory demands."""
    gradient_checkpointing_modules: list[Literal["attention", "feed_forward"]] = Field(default_factory=list)
    """Recompute only these parts of each block, unless `activation_memory_budget` is in force."""
    offload_activations: bool | None = None
    """Keep the inputs of recomputed blocks in host memory. Unset: only if nothing else fits."""
    offload_optimizer: bool | None = None
    """Keep the optimiser's state in host memory. Unset: if the run needs that, or is faster for it."""
    attention_backend: Literal["auto", "flex", "sdpa"] = "auto"
    """`auto` is our own kernels or FlexAttention on an A100 or any later GPU, and otherwise SDPA."""
    learner_backend: Literal["auto", "olmo_core", "transformers"] = "auto"
    """The library that builds the model. `auto` is OLMo-core for its families, and otherwise transformers."""

    @property
    def per_node(self) -> list[int]:
        """Until the run has chosen, the fewest that the other settings allow."""
        fewest = (self.fsdp_shard_degree or self.ranks_per_row) * (self.fsdp_num_replicas or 1)
        return self.num_learners_per_node or [fewest]

    @property
    def world_size(self) -> int:
        return sum(self.per_node)

    @property
    def sequence_ranks(self) -> int:
        return self.sequence_parallel_size or 1

    @property
    def shard_degree(self) -> int:
        return self.fsdp_shard_degree or self.world_size // (self.fsdp_num_replicas or 1)

    @property
    def ranks_per_row(self) -> int:
        return self.tensor_parallel_size * self.sequence_ranks

    @model_validator(mode="after")
    def _ranks_form_a_grid(self) -> Self:
        replicas = self.fsdp_num_replicas or self.world_size // self.shard_degree
        if self.shard_degree * replicas != self.world_size:
            raise ValueError(
                f"fsdp_shard_degree ({self.fsdp_shard_degree or 'unset'}) times fsdp_num_replicas "
                f"({self.fsdp_num_replicas or 'unset'}) must make the {self.world_size} learners "
                "of num_learners_per_node"
            )
        if self.shard_degree % self.ranks_per_row:
            raise ValueError(
                f"tensor_parallel_size x sequence_parallel_size ({self.ranks_per_row}) must divide the "
                f"{self.shard_degree} learners that share a copy of the model (num_learners_per_node, "
                "fsdp_shard_degree and fsdp_num_replicas set that)"
            )
        return self


class EngineConfig(Section):
    """The processes that generate."""

    engine: Literal["auto", "vllm", "builtin"] = "auto"
    """`auto` is vLLM where there is a GPU, and otherwise the built-in engine."""
    vllm_num_engines: int | None = Field(None, ge=1)
    """How many engines, of either kind. Unset, the run chooses."""
    vllm_tensor_parallel_size: int | None = Field(None, ge=1)
    """GPUs for each vLLM engine, on one node. Unset, the run chooses."""
    vllm_gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """An engine's share of its GPU. Unset: 0.9, or on a shared GPU what the learner leaves."""
    vllm_enable_sleep_mode: bool | None = None
    """Free a shared GPU of the engine while the learner trains. Unset: if that is needed, or faster."""
    vllm_compile: bool | None = None
    """Compile vLLM's model, on a GPU. Unset: with tools or an agent, or if the run is planned to be long."""
    vllm_enforce_eager: bool = False
    """Skip vLLM's compiling and CUDA graphs: it starts sooner and generates more slowly."""
    vllm_enable_prefix_caching: bool = True
    """Let vLLM prefill a prompt once for its whole group."""
    vllm_grouped_decode: bool | None = None
    """Let a group's samples share their reading of its prompt. Unset: if the prompts are long enough."""
    deterministic: bool = False
    """Generate one group at a time, each sample from its own seed. Slower, and repeatable on a CPU if
    `async_steps` is 0."""
    routing_replay: bool = True
    """For a mixture of experts, store the experts that the engine chose, and train through the same ones."""
    share_gpus: bool | None = None
    """Put an engine on each learner's GPU. Unset: if that is faster, or there are too few GPUs."""
    single_gpu_mode: bool = False
    """Use one GPU, which the learner and the engine share, however many are idle."""
    weight_transport: Literal["auto", "ipc", "broadcast", "cpu"] = "auto"
    """`auto` is CUDA IPC on a shared GPU, and otherwise a broadcast. `cpu` goes through Ray, slowly."""

    @property
    def count(self) -> int:
        return self.vllm_num_engines or 1

    @property
    def width(self) -> int:
        """The GPUs of each engine."""
        return self.vllm_tensor_parallel_size or 1

    @property
    def must_share(self) -> bool:
        """Whether a setting puts the engines on the learners' GPUs."""
        implied = self.single_gpu_mode or self.weight_transport == "ipc" or self.vllm_enable_sleep_mode
        return bool(implied or self.share_gpus)


class ClusterConfig(Section):
    """Ray, and how long to wait before giving something up."""

    ray_address: str | None = None
    """A Ray cluster to join. Unset, `RAY_ADDRESS` is used, or else a private one is started."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` uses GPUs if Ray has any at the start. `gpu` waits for a cluster's, which may be yet to join."""
    resource_timeout: float = Field(1200.0, gt=0)
    """Seconds to wait for a cluster to free the GPUs that the run needs."""
    task_timeout: float = Field(7200.0, gt=0)
    """Seconds that any one task, or the start of the actors, may take."""
    heartbeat_timeout: float = Field(120.0, ge=1)
    """Seconds of silence after which an actor is replaced, or a driver loses the run."""
    storage_timeout: float = Field(600.0, ge=0)
    """Seconds for which a failing read or write of the run folder is tried again."""

    @property
    def transfer_timeout(self) -> float:
        """Seconds for a bucket of weights. A frozen process is found sooner, and gets the blame."""
        return 2 * self.heartbeat_timeout
