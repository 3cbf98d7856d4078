"""The nodes and the disk that a run will need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.models.four_bit import is_four_bit, is_w4a16
from grpo_core.models.shape import ModelShape
from grpo_core.planning.layouts import Layout, stored_routing
from grpo_core.planning.memory import weight_bytes

BYTES_PER_STORED_TOKEN = 6  # with its logprob, as benchmarks/store.py measures it
_MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2.1, "muon": 4}  # for each trained parameter


@dataclass(frozen=True)
class Disk:
    """The most, in bytes."""

    checkpoint: int
    checkpoints: int
    """All that exist at once."""
    exports: int
    log: int

    @property
    def in_output_dir(self) -> int:
        return self.checkpoints + self.exports + self.log


def disk_needs(config: RunConfig, shape: ModelShape, steps: int) -> Disk:
    saving, options = config.checkpoints, config.optimizer
    log = steps * step_bytes(config, shape)
    if not config.objective.trains:
        return Disk(0, 0, 0, log)
    is_float32 = config.model.model_dtype == "float32" or config.cluster.device == "cpu"
    export = shape.parameters * (4 if is_float32 else 2)
    exports = export * (math.ceil(steps / saving.save_freq) if saving.save_freq > 0 else 1)
    if saving.checkpoint_state_freq <= 0:
        return Disk(0, 0, exports, log)
    trained = shape.adapter_parameters(options) if options.use_peft else shape.parameters
    copies = 2 if config.loss.ref_policy_update_freq else 1  # of the weights, in float32
    checkpoint = int(trained * (4 * copies + _MOMENT_BYTES[options.optimizer_type]))
    if saving.keep_last_n_checkpoints < 0:
        count = math.ceil(steps / saving.checkpoint_state_freq)
    else:  # a new one is whole before the oldest goes
        keeps_best = saving.keep_best_checkpoint and bool(config.data.dataset_mixer_eval_list)
        count = max(saving.keep_last_n_checkpoints, 1) + 1 + keeps_best
    return Disk(checkpoint, checkpoint * min(count, steps), exports, log)


def model_bytes(config: RunConfig, shape: ModelShape, quantization: Mapping[str, Any]) -> int:
    """Of the starting model and any copy in our 4-bit format, in a cache on each node."""
    full, loaded = 2 * shape.parameters, int(weight_bytes(config, shape, 2))
    stored = loaded if is_four_bit(quantization) else full
    return stored + loaded * (config.model.load_in_4bit and not is_w4a16(quantization))


def step_bytes(config: RunConfig, shape: ModelShape | None) -> int:
    """If every sample is as long as it may be, and none is drawn again."""
    sizes = config.sizes
    if not config.objective.samples:
        entries = 1 + config.supervised.distill_top_k * config.objective.is_teacher
        return sizes.samples_per_step * sizes.max_sample_length * entries * BYTES_PER_STORED_TOKEN
    prompts = config.sampling.num_unique_prompts_rollout * sizes.prompt_length
    responses = sizes.samples_per_step * sizes.response_length
    routing = stored_routing(config, shape) if shape else None
    return (prompts + responses) * BYTES_PER_STORED_TOKEN + responses * (
        routing.bytes_per_token if routing else 0
    )


def count_nodes(config: RunConfig, layout: Layout, gpus_per_node: int) -> int:
    """Each entry of `num_learners_per_node` has a node. Engines with GPUs of their own fill what is left."""
    learners = config.learners.per_node if layout.learners else []
    engines, width = layout.engines * (not layout.shared), layout.engine_width
    nodes = sum(math.ceil(ranks / gpus_per_node) for ranks in learners)
    remaining = max(0, engines - sum(-ranks % gpus_per_node // width for ranks in learners))
    if width > gpus_per_node:
        return nodes + remaining * math.ceil(width / gpus_per_node)
    return nodes + math.ceil(remaining / (gpus_per_node // width))
