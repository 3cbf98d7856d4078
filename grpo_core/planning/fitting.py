"""The ways in which a run could use its GPUs' memory, and the fastest of them that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB, Hardware
from grpo_core.planning.layouts import Layout
from grpo_core.planning.memory import (
    MAX_SAMPLES,
    PROCESS_BYTES,
    EngineMemory,
    EngineSizes,
    LearnerMemory,
    Rows,
    Way,
)
from grpo_core.planning.timing import Timing

LONGEST_ROW = 16_384  # tokens; longer ones gain under 2%
HEADROOM = GIB  # kept free, if it can be spared, in case the estimates fall short
SETBACK = 0.85  # of the memory is planned for again, each time that it has run out
DOUBT = 1.1  # times are rough, so each further means of saving memory must seem to gain this much
USUAL_NODE = 8  # GPUs. Engines fill those that the learners leave.
BATCHES = (MAX_SAMPLES, 128, 32)  # of an engine. Smaller ones need less room for their logits.


@dataclass(frozen=True)
class Fit:
    way: Way
    rows: Rows
    engine: EngineMemory
    learner_bytes: int
    """One learner's peak on its GPU."""
    engine_bytes: int
    """On each of an engine's GPUs, with its cache."""
    gpu_bytes: int
    """The peak of the fullest GPU."""
    host_bytes: int
    """Of the fullest node."""
    step_seconds: float


def shortest_rows(config: RunConfig, on_gpu: bool) -> int:
    """In tokens."""
    row = config.learners.pack_length or max(config.sizes.max_sample_length, 4096 if on_gpu else 512)
    return row * config.learners.per_device_train_batch_size


class Fitter:
    """For a model that computes with `value` bytes a number. Settings that the user gave are kept."""

    def __init__(
        self, config: RunConfig, shape: ModelShape, hardware: Hardware, layout: Layout, value: int
    ) -> None:
        self._config, self._shape, self._hardware, self._layout = config, shape, hardware, layout
        self._learner, self._engine = LearnerMemory(config, shape, value), EngineSizes(config, shape, value)
        self._timing, self._value = Timing(config, shape, hardware.gpu.speeds, value), value
        self._trains, self._asked = config.objective.trains, config.engines.vllm_gpu_memory_utilization

    def fastest(self, setbacks: int = 0) -> Fit:
        """If none fits, the one that comes nearest."""
        room = self._hardware.gpu.memory_bytes * SETBACK**setbacks - HEADROOM
        fits = [
            self._fit(way, rows, samples, room)
            for way in self._ways()
            for rows in self._rows(way, room)
            for samples in BATCHES
        ]
        # A host that is short even for the ways that offload nothing must not rule those out.
        on_host = max(self._hardware.host_bytes or math.inf, min(fit.host_bytes for fit in fits))
        possible = [fit for fit in fits if fit.host_bytes <= on_host]
        if fitting := [fit for fit in possible if fit.gpu_bytes <= room]:
            return min(fitting, key=_doubted_seconds)
        return min(possible, key=lambda fit: fit.gpu_bytes)

    def _ways(self) -> Iterator[Way]:
        learners, engines = self._config.learners, self._config.engines
        can_sleep = self._layout.shared and self._layout.engine == "vllm"
        can_park = learners.world_size == 1 and self._learner.unchanging > 0
        for turns, offloads in product(
            _choices(engines.vllm_enable_sleep_mode, can_sleep),
            _choices(learners.offload_optimizer, self._trains),
        ):
            yield from (Way(offloads, turns, parks) for parks in _choices(None, turns and can_park))

    def _rows(self, way: Way, room: float) -> Iterator[Rows]:
        learners, least = self._config.learners, shortest_rows(self._config, on_gpu=True)
        recomputes = learners.gradient_checkpointing or learners.offload_activations
        plain = self._longest_rows(way, room, least)
        if not recomputes:
            yield plain
        for tokens in self._lengths(least):
            if not recomputes and tokens > plain.tokens:
                yield Rows(tokens, least)
            if learners.gradient_checkpointing is False:
                continue
            if not recomputes:
                yield from (Rows(tokens, least, share_kept=twelfths / 12) for twelfths in range(11, 0, -1))
            for offloads in _choices(learners.offload_activations, True):
                yield Rows(tokens, least, share_kept=0, offloads_inputs=offloads)

    def _lengths(self, least: int) -> list[int]:
        """Every row repeats its group's prompt, so room for more of a group can be worth any recomputing."""
        sizes = self._config.sizes
        if not (self._can_lengthen() and self._config.objective.samples):
            return [least]
        responses = (math.ceil(sizes.samples_per_group / rows) for rows in (4, 2, 1))
        lengths = {
            math.ceil((sizes.prompt_length + n * sizes.response_length) / 512) * 512 for n in responses
        }
        return [
            least,
            *(tokens for tokens in sorted(lengths) if least < tokens <= max(LONGEST_ROW, 2 * least)),
        ]

    def _can_lengthen(self) -> bool:
        """In the other cases a row is padded to its full length, or its memory is harder to foresee."""
        learners = self._config.learners
        is_plain = learners.compile_model and learners.ranks_per_row == 1 and not self._shape.is_recurrent
        return (
            is_plain
            and not learners.pack_length
            and learners.attention_backend != "sdpa"
            and self._value == 2
        )

    def _longest_rows(self, way: Way, room: float, least: int) -> Rows:
        """With nothing recomputed, and as long as the memory suits."""
        shortest = Rows(least, least)
        if not self._can_lengthen():
            return shortest
        needed = self._learner.peak(way, shortest)
        if not self._layout.shared or way.takes_turns:
            room *= 0.87
        elif self._asked:
            room = 0.97 * room - self._asked * self._hardware.gpu.total_bytes
        else:  # a larger cache gains more than a longer row, until it holds a full batch
            spare = room - needed - self._engine.without_cache(MAX_SAMPLES) - self._engine.least_cache()
            full_batch = min(self._config.sizes.samples_in_flight, MAX_SAMPLES) * self._engine.usual_cache()
            room = needed + max(spare - full_batch, spare / 8)
        longer = (Rows(tokens, least, keeps_logits=True) for tokens in range(LONGEST_ROW, least - 1, -512))
        return next((rows for rows in longer if self._learner.peak(way, rows) <= room), shortest)

    def _fit(self, way: Way, rows: Rows, samples: int, room: float) -> Fit:
        config, shared, sizes = self._config, self._layout.shared, self._engine
        learner = self._learner.peak(way, rows) * self._trains
        learner_seconds = self._timing.learner_seconds(way, rows) * self._trains
        per_node = max(config.learners.per_node) * self._trains
        host = PROCESS_BYTES + per_node * self._learner.on_host(way, rows)
        if self._layout.engine is None:
            return Fit(way, rows, EngineMemory(0), int(learner), 0, int(learner), int(host), learner_seconds)

        beside = (self._learner.idle(way) if way.takes_turns else learner) * shared
        fixed, total = sizes.without_cache(samples), self._hardware.gpu.total_bytes
        unmeasured = sizes.asleep(samples)  # vLLM's share leaves out its context and its graphs
        if self._asked:
            cache = self._asked * total - fixed
        elif shared:
            cache = min(room - beside - fixed - 1, sizes.most_cache())
        else:
            cache = min(0.9 * total + unmeasured, room - 1) - fixed
        cache = max(cache, sizes.least_cache())
        engine, samples = fixed + cache, sizes.samples_in(cache, samples)
        if shared:  # the cache's size is fixed, or vLLM would measure the learner's memory too
            memory = EngineMemory((sizes.weights + cache) / total, int(cache), samples, way.takes_turns)
        else:
            memory = EngineMemory(max((engine - unmeasured) / total, self._asked or 0), None, samples)
        gpu = max(beside + engine, learner + sizes.asleep(samples) * way.takes_turns)
        beside_learners = min(config.engines.count, max(USUAL_NODE - per_node, 0) // config.engines.width)
        host += sizes.on_host(way) * (per_node if shared else beside_learners)
        engine_seconds = self._timing.engine_seconds(way, cache, samples)
        overlaps = config.sampling.async_steps and not shared
        seconds = max(learner_seconds, engine_seconds) if overlaps else learner_seconds + engine_seconds
        return Fit(way, rows, memory, int(learner), int(engine), int(gpu), int(host), seconds)


def _choices(setting: bool | None, is_possible: bool) -> tuple[bool, ...]:
    return (setting,) if setting is not None else (False, True) if is_possible else (False,)


def _doubted_seconds(fit: Fit) -> float:
    way, rows = fit.way, fit.rows
    means = way.offloads_optimizer + way.takes_turns + (rows.share_kept < 1) + rows.offloads_inputs
    return fit.step_seconds * DOUBT ** (means + 0.1 * (fit.engine.max_samples < MAX_SAMPLES))
