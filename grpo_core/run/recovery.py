"""The rules of recovery. Nothing here waits, or knows of Ray: `grpo_core.cluster` acts on them."""

from dataclasses import dataclass

from grpo_core.errors import RunError

_MEMORY_SIGNS = ("out of memory", "low on memory", "free memory", "outofmemory")
_MEMORY_ADVICE = {
    "engine": "Lower --vllm_gpu_memory_utilization, or raise --vllm_tensor_parallel_size. If the cache is "
    "too small for one sample, raise either, or lower --response_length.",
    "learner": "Set --gradient_checkpointing, lower --pack_length towards the longest sample, raise "
    "--sequence_parallel_size, or use more learners. On a shared GPU, lower --vllm_gpu_memory_utilization.",
    "scorer": "Lower --num_reward_workers.",
    "sampler": "Lower --async_steps. Pass it to `grpo resume`, as `grpo train` could take it for a new run.",
}


@dataclass
class Pulse:
    """Counts silent checks, not seconds, so that a watcher which was itself frozen blames nobody."""

    timeout: float
    _silent_checks: int = 0

    @property
    def interval(self) -> float:
        """Seconds between checks."""
        return min(self.timeout / 10, 2.0)

    def is_gone(self, answered: bool) -> bool:
        """Call once an `interval`."""
        self._silent_checks = 0 if answered else self._silent_checks + 1
        return self._silent_checks * self.interval >= self.timeout


class Strikes:
    """A failure may be bad luck. A second one of the same part before the run has moved on is not."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, str]] = {}

    def add(self, part: str, step: int, reason: str) -> None:
        """Raises RunError if the run is to stop."""
        last_step, first = self._last.get(part, (None, ""))
        self._last[part] = (step, reason)
        if last_step == step:
            lines = [f"Step {step} has lost {part} twice, so the run stops.", first, reason]
            # The kernel kills a process that takes too much memory, and says nothing to it.
            if advice := memory_advice(part):
                lines.append(f"If memory ran out: {advice}")
            raise RunError("\n  ".join(lines))


def is_out_of_memory(message: str) -> bool:
    return any(sign in message.lower() for sign in _MEMORY_SIGNS)


def memory_advice(part: str) -> str | None:
    return next((advice for role, advice in _MEMORY_ADVICE.items() if role in part), None)
