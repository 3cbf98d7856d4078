"""Trouble that raises no error, and shows only in the metrics of step after step."""

import re
from collections.abc import Mapping
from statistics import median

from grpo_core.common.errors import RunError

MAX_SKIPPED_STEPS = 10
WINDOW_STEPS = 5
HARMLESS_GAP = 0.1  # nats a token. bfloat16 kernels alone give 0.01 to 0.05.
GAP = "debug/vllm_vs_local_logprob_diff_mean"
_FAILURES = re.compile(r"tools/[^/]+/failure_rate")


class MetricWarnings:
    def __init__(self, is_replay: bool = False) -> None:
        self._is_replay = is_replay
        self._skipped_in_a_row = 0
        self._gaps: list[float] = []
        self._reported_gap = HARMLESS_GAP / 2
        self._failing_tools = {"aggregate", "malformed"}  # not functions, and those already reported

    def check(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        """Warnings. Raises RunError if the run has stopped learning."""
        skipped = self._skipped(step, metrics["optim/skipped_updates"])
        return [*skipped, *self._gap(step, metrics), *self._tools(step, metrics)]

    def _tools(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        rates = {name.split("/")[1]: rate for name, rate in metrics.items() if _FAILURES.fullmatch(name)}
        failing = sorted({name for name, rate in rates.items() if rate == 1} - self._failing_tools)
        self._failing_tools.update(failing)
        return [
            f"In step {step}, every call of {name} failed. If its own code raised, the log says where."
            for name in failing
        ]

    def _skipped(self, step: int, skipped: float) -> list[str]:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row == MAX_SKIPPED_STEPS:
            raise RunError(
                f"Steps {step - MAX_SKIPPED_STEPS + 1} to {step} all had a loss or gradient that was not "
                "finite. The policy has probably diverged, and needs a lower --learning_rate. "
                "A GRPO run can go back with `grpo train --from RUN --step N`."
            )
        return [f"Step {step} skipped an update: its loss or gradient was not finite."] if skipped else []

    def _gap(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        """Speaks when the gap passes what is harmless, and again each time that it doubles."""
        if GAP not in metrics:
            return []
        self._gaps = [*self._gaps, metrics[GAP]][-WINDOW_STEPS:]
        if len(self._gaps) < WINDOW_STEPS or not (gap := median(self._gaps)) > 2 * self._reported_gap:
            return []
        self._reported_gap = gap
        if self._is_replay:
            cause = (
                "The replay has drifted from the policy that sampled its rollouts, which now teach it less."
            )
        elif (lag := metrics.get("num_steps_off_policy", 0)) >= 0.5:
            cause = (
                f"The samples are {lag:.1f} steps old, so the policy is probably moving too fast for that: "
                "lower --learning_rate or --async_steps."
            )
        else:
            cause = (
                "Both have the same weights, so they compute them differently: try --model_dtype float32, "
                "--vllm_enforce_eager or --engine builtin to find out which is wrong."
            )
        return [f"At step {step}, engine and learner logprobs differ by {gap:.2f} a token. {cause}"]
