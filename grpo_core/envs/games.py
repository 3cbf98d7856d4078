"""Three small environments, with open-instruct's rewards."""

import collections
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import StringConstraints

from grpo_core.envs.interface import StepResult

_USUAL_TARGET, _WORDLE_TURNS = 5, 6


class Counter:
    """Count from 0 to a target, one step at a time."""

    def __init__(self, target: int = _USUAL_TARGET) -> None:
        self._default = target

    def reset(self, target: int | None = None) -> None:
        self._count, self._target = 0, self._default if target is None else target

    def increment(self) -> StepResult:
        """Add 1 to the counter."""
        return self._move(1)

    def decrement(self) -> StepResult:
        """Take 1 from the counter."""
        return self._move(-1)

    def submit(self) -> StepResult:
        """Finish, once the counter is at the target."""
        solved = self._count == self._target
        text = "Correct." if solved else f"Wrong: the counter is at {self._count}, not {self._target}."
        return StepResult(text, 1.0 if solved else -0.5, done=True, metadata={"solved": solved})

    def _move(self, by: int) -> StepResult:
        self._count += by
        return StepResult(f"The counter is at {self._count}.", -0.1, metadata={"solved": False})


class GuessNumber:
    """Find a secret number, being told whether each guess is too low or too high."""

    def __init__(self, min_val: int = 1, max_val: int = 100) -> None:
        if min_val >= max_val:
            raise ValueError("min_val must be less than max_val")
        self._range = max_val - min_val

    def reset(self, number: int) -> None:
        self._secret = number

    def guess(self, number: int) -> StepResult:
        """Guess the secret number.

        Args:
            number: Your guess.
        """
        solved = number == self._secret
        text = "Correct." if solved else f"{number} is too {'low' if number < self._secret else 'high'}."
        reward = 1 - min(abs(number - self._secret), self._range) / self._range
        return StepResult(text, reward, done=solved, metadata={"solved": solved})


class Wordle:
    """Six turns to find a word of five letters. The whole reward comes with the last."""

    def reset(self, word: Annotated[str, StringConstraints(pattern=r"^\s*[A-Za-z]{5}\s*$")]) -> None:
        self._word, self._turns, self._tagged, self._marks = word.strip().upper(), 0, 0, ""

    def respond(self, text: str) -> StepResult:
        self._turns += 1
        tags = re.findall(r"<guess>([^<]*)</guess>", text.rpartition("</think>")[2])
        self._tagged += bool(tags)
        guess = tags[-1].strip().strip("[]").upper() if tags else ""
        if re.fullmatch("[A-Z]{5}", guess):
            self._marks = marks(guess, self._word)
            reply = f"{' '.join(guess)}\n{' '.join(self._marks)}"
        else:
            reply = "That is not a guess. Write one word of five letters, as in <guess>house</guess>."
        solved = guess == self._word
        if not solved and self._turns < _WORDLE_TURNS:
            left = _WORDLE_TURNS - self._turns
            return StepResult(f"{reply}\nGuesses left: {left}", metadata={"solved": False})
        near = 0.2 * self._marks.count("G") + 0.1 * self._marks.count("Y")
        reward = (1 + 1 / self._turns if solved else near) + 0.2 * self._tagged / self._turns
        outcome = "You won." if solved else "You lost."
        return StepResult(f"{reply}\n{outcome}", reward, done=True, metadata={"solved": solved})


def steps_to_finish(game: str, arguments: Mapping[str, Any]) -> int:
    """With fewer, the counter cannot be won, and a lost Wordle earns nothing for coming close."""
    if game == "counter":
        with suppress(TypeError, ValueError):  # `reset` says what is wrong with it
            return abs(int(arguments.get("target", _USUAL_TARGET))) + 1
    return _WORDLE_TURNS if game == "wordle" else 0


def marks(guess: str, word: str) -> str:
    """G: the right place. Y: elsewhere in the word, and not yet accounted for. X: neither."""
    pairs = list(zip(guess, word, strict=True))
    unmatched = collections.Counter(wanted for given, wanted in pairs if given != wanted)
    found = ""
    for given, wanted in pairs:
        found += "G" if given == wanted else "Y" if unmatched[given] > 0 else "X"
        unmatched[given] -= given != wanted
    return found
