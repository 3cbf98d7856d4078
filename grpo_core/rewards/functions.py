"""Finds the user's reward functions, on the driver."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from grpo_core.common.errors import InputError
from grpo_core.common.user_code import CodeReference, UserCode, find_code, loading


@dataclass(frozen=True)
class RewardFunction:
    """A user's function, in a form that can be sent to another machine."""

    name: str
    """In parts and metrics. No two of a run's functions have the same."""
    weight: float
    code: UserCode
    per_group: bool
    is_async: bool


def find_function(reference: str, weight: float) -> RewardFunction:
    """Loads `file.py`, `file.py:function` or `module:function` once, to see that it will work."""
    with loading("reward_functions", reference):
        code = find_code(CodeReference.parse(reference))
        function = code.load()
        return RewardFunction(
            name=(Path(code.target).stem if reference.endswith(".py") else code.attribute).lower(),
            weight=weight,
            code=code.with_all_sources(),
            per_group=_only_argument(function, code.attribute) == "samples",
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        )


def _only_argument(function: Callable, what: str) -> str:
    try:
        signature = inspect.signature(function)
        if "completions" not in signature.parameters:
            (parameter,) = signature.bind(None).arguments
            return parameter
    except (TypeError, ValueError):
        raise InputError(f"{what} must take one argument: `sample`, or `samples` for a whole group") from None
    raise InputError(
        f"{what} takes `completions`, as in TRL. Here, take `samples`, and read each one's "
        "`response` and `row`"
    )
