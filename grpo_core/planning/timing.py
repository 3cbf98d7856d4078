"""A rough time for a step: good enough to rank the ways of running it, and to say hours from days."""

import math

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB, Speeds
from grpo_core.planning.layouts import engine_kind
from grpo_core.planning.memory import EngineSizes, LearnerMemory, Rows, Way, usual_response

# Roughly the shares of a card's peaks that a dense model reaches.
ARITHMETIC, READING, COPYING = 0.45, 0.75, 0.6
ROW_COST = 400  # tokens; a row's fixed work, such as summing gradients, takes as long as training on these
DECODE_SECONDS = 8e-5  # for each layer of a decode step, however small its batch
TURN_SECONDS = 1.0  # to unmap and map the memory of both sides
SHARING_COST = 0.15  # of the time, for each further GPU that works on the same tokens
# The least of a decode step's reading that grouping must spare, to repay the 0.1 ms of finding the groups.
GROUPING_BYTES = GIB


class Timing:
    def __init__(self, config: RunConfig, shape: ModelShape, speeds: Speeds, value: int) -> None:
        self._config, self._shape, sizes = config, shape, config.sizes
        self._can_group = value == 2 and _may_decode_in_groups(config, shape)
        self._learner, self._engine = LearnerMemory(config, shape, value), EngineSizes(config, shape, value)
        self._flops = speeds.flops * ARITHMETIC / (1 if value == 2 else 8)
        self._reading, self._copying = speeds.memory_bytes * READING, speeds.host_bytes * COPYING
        if config.objective.samples:
            self._response = usual_response(sizes)
            self._prompts = sizes.samples_per_step / sizes.samples_per_group * sizes.prompt_length
            self._context = sizes.prompt_length + self._response / 2
        else:
            self._response, self._prompts = sizes.max_sample_length / 2, 0
            self._context = self._response / 2
        self._responses = sizes.samples_per_step * self._response
        routing, in_blocks = shape.routing, shape.parameters - shape.embedding_parameters
        active = in_blocks * (0.03 + 0.97 * routing.chosen / routing.experts if routing else 1)
        attention = shape.layers * shape.width * self._context
        self._forward_flops = 2 * (active + shape.vocabulary * shape.width + attention)  # of a token

    def learner_seconds(self, way: Way, rows: Rows) -> float:
        options, learners = self._config.optimizer, self._config.learners
        recomputed = 1 - rows.share_kept * learners.activation_memory_budget
        passes = options.num_epochs * (
            (2 if options.use_peft else 3) + recomputed + 0.1 * rows.offloads_inputs
        )
        tokens = (self._prompts * self._rows_of_a_group(rows) + self._responses) * (
            1 + ROW_COST / rows.tokens
        )
        ranks = min(learners.world_size, max(tokens / rows.least_tokens, 1) * learners.ranks_per_row)
        flops = tokens * self._forward_flops * (passes + self._config.keeps_reference)
        sharing = 1 + SHARING_COST * ((learners.world_size > 1) + (learners.ranks_per_row - 1) ** 0.5)
        moved = (
            self._learner.optimizer() * way.offloads_optimizer * options.num_epochs * options.num_mini_batches
        )
        moved += self._learner.unchanging * way.parks_weights
        return flops * sharing / ranks / self._flops + moved / self._copying

    def _rows_of_a_group(self, rows: Rows) -> float:
        """Each holds the prompt again."""
        sizes = self._config.sizes
        can_share = self._config.learners.share_prompts and not self._shape.is_recurrent
        beside_prompt = (rows.tokens - sizes.prompt_length) // self._response if can_share else 1
        return math.ceil(sizes.samples_per_group / max(beside_prompt, 1))

    def engine_seconds(self, way: Way, cache_bytes: float, max_samples: int) -> float:
        engines, sizes, usual = self._config.engines, self._config.sizes, self._engine.usual_cache()
        count, width = engines.count, engines.width
        batch = max(min(max_samples, sizes.samples_in_flight / count, cache_bytes / usual), 1)
        slowest = sizes.response_length / (self._config.sampling.async_steps + 1)  # a step waits for this one
        decodes = max(self._responses / count / batch, slowest)
        each = self._engine.weights / self._reading + DECODE_SECONDS * self._shape.layers
        spared = self._repeated_prompt() * self.decodes_in_groups(max_samples)
        reading = self._responses / count * (self._engine.cache(self._context) - spared) / self._reading
        computed = (self._prompts + self._responses) / count
        turn = 0.0
        if way.takes_turns:  # samples in flight lose their cache, and are read again
            computed += batch * usual / self._engine.cache(1) / 2 * bool(self._config.sampling.async_steps)
            turn = TURN_SECONDS + 2 * self._engine.weights / self._copying
        arithmetic = computed * self._forward_flops / width / self._flops
        return (decodes * each + reading + arithmetic) * (1 + SHARING_COST * (width - 1) ** 0.5) + turn

    def decodes_in_groups(self, max_samples: int) -> bool:
        """Whether a group's samples share their reading of its prompt: as asked, or else if faster."""
        engines = self._config.engines
        if engines.vllm_grouped_decode is not None:
            return engines.vllm_grouped_decode
        samples = min(self._config.sizes.samples_in_flight / engines.count, max_samples)
        return self._can_group and samples * self._repeated_prompt() > GROUPING_BYTES

    def _repeated_prompt(self) -> float:
        """Bytes of the cache that a sample reads for each token, and that its group need not."""
        sizes = self._config.sizes
        return (1 - 1 / sizes.samples_per_group) * self._engine.cache(sizes.prompt_length)


def _may_decode_in_groups(config: RunConfig, shape: ModelShape) -> bool:
    engines = config.engines
    shares_cache = config.objective.samples and engines.vllm_enable_prefix_caching and not shape.is_recurrent
    waits_for_python = engines.vllm_enforce_eager or engines.deterministic
    has_kernel = engine_kind(engines, on_gpu=True) == "vllm" and not config.sampling.has_fp8_cache
    return shares_cache and has_kernel and not waits_for_python
