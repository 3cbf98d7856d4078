"""An environment of your own, for running_total.yaml. docs/tools.md walks through it."""

import re

from grpo_core.envs import StepResult


class RunningTotal:
    """The prompt asks for the sum of two numbers. Each right answer is met with one more number to add."""

    def reset(self, numbers: list[int]) -> None:
        self.numbers, self.added = numbers, 2

    def respond(self, text: str) -> StepResult:
        answer = re.findall(r"\d+", text)[-1:]
        is_right = answer == [str(sum(self.numbers[: self.added]))]
        share = (self.added - 2 + is_right) / (len(self.numbers) - 1)
        if not is_right or self.added == len(self.numbers):
            return StepResult("Right." if is_right else "Wrong.", share, True, {"solved": is_right})
        self.added += 1
        return StepResult(f"Now add {self.numbers[self.added - 1]} to that.", share)
