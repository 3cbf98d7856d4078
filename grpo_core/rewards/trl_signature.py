"""Calling a reward that is written for TRL: with a list for each keyword, and a list of numbers back."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from grpo_core.rewards.sample import TextSample

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")


def is_for_trl(signature: inspect.Signature) -> bool:
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    names = signature.parameters.keys() & {"completions", "completion_ids", "prompts"}
    return bool(names) or kinds == [inspect.Parameter.VAR_KEYWORD]


def required_keywords(signature: inspect.Signature) -> tuple[str, ...]:
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return tuple(p.name for p in named if p.default is p.empty)


class TrlCall:
    """Of one function, on one group."""

    def __init__(self, samples: Sequence[TextSample]) -> None:
        self._logged: list[dict[str, Any]] = [{} for _ in samples]
        columns = list(map(_columns, samples))
        self.keywords: dict[str, Any] = {name: [row.get(name) for row in columns] for name in columns[0]}
        self.keywords |= {"log_extra": self._log_extra, "log_metric": self._log_metric}

    def make(self, function: Callable) -> Any:
        """The result for `_group_verdicts`, or an awaitable of it."""
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        results = function(**{k: v for k, v in self.keywords.items() if takes_all or k in parameters})
        return self._awaited(results) if inspect.isawaitable(results) else self._with_logged(results)

    async def _awaited(self, results: Any) -> Any:
        return self._with_logged(await results)

    def _with_logged(self, results: Any) -> Any:
        if isinstance(results, Mapping | str) or not isinstance(results, Iterable):
            return results  # and is reported as not a list
        # To TRL, NaN says that the reward does not apply, as None does.
        rewards = [None if isinstance(one, Real) and math.isnan(one) else one for one in results]
        if not any(self._logged) or len(rewards) != len(self._logged):
            return rewards
        return [logged | {"reward": reward} for reward, logged in zip(rewards, self._logged, strict=True)]

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        for logged, value in zip(self._logged, values, strict=True):
            logged[column] = value

    def _log_metric(self, name: str, value: float) -> None:
        self._log_extra(name, [value] * len(self._logged))


def _columns(sample: TextSample) -> dict[str, Any]:
    row = {name: value for name, value in sample.row.items() if name not in _NOT_COLUMNS}
    if sample.datasets:  # the row no longer has these two
        row = {"dataset": sample.datasets[0], "ground_truth": sample.ground_truth} | row
    if sample.response_tokens is not None:
        row["completion_ids"] = list(sample.response_tokens)
    # The two differ by more than an opening tag only if a tool wrote a part, which must earn nothing.
    own = sample.own_text
    text = sample.response if own is None or own.endswith(sample.response) else own
    if _is_conversation(sample):
        return row | {"prompts": sample.messages, "completions": [{"role": "assistant", "content": text}]}
    return row | {"prompts": sample.prompt, "completions": text}


def _is_conversation(sample: TextSample) -> bool:
    """Whether the data gave the prompt as messages, and not as the text of a column."""
    if not sample.messages:  # as an agent's row may not
        return False
    return isinstance(sample.row.get("prompt"), list) or sample.prompt not in sample.row.values()
