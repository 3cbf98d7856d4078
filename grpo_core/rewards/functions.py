"""Finds the user's reward functions, on the driver."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from grpo_core.common.errors import InputError
from grpo_core.common.user_code import CodeReference, UserCode, find_code, loading
from grpo_core.rewards.trl_signature import is_for_trl, required_keywords


@dataclass(frozen=True)
class RewardFunction:
    """A user's function, in a form that can be sent to another machine."""

    name: str
    """In parts and metrics. No two of a run's functions have the same."""
    weight: float
    code: UserCode
    per_group: bool
    is_async: bool
    trl_keywords: tuple[str, ...] | None = None
    """If it has TRL's signature, the keywords that it cannot do without."""


def find_function(reference: str, weight: float) -> RewardFunction:
    """Loads `file.py`, `file.py:function` or `module:function` once, to see that it will work."""
    with loading("reward_functions", reference):
        code = find_code(CodeReference.parse(reference))
        function = code.load()
        signature = _signature(function, code.attribute)
        for_trl = is_for_trl(signature)
        return RewardFunction(
            name=(Path(code.target).stem if reference.endswith(".py") else code.attribute).lower(),
            weight=weight,
            code=code.with_all_sources(),
            per_group=for_trl or "samples" in signature.bind(None).arguments,
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            trl_keywords=required_keywords(signature) if for_trl else None,
        )


def _signature(function: Callable, what: str) -> inspect.Signature:
    try:
        if not is_for_trl(signature := inspect.signature(function)):
            signature.bind(None)
    except (TypeError, ValueError):
        raise InputError(
            f"{what} must take one argument, which is `sample` or for a whole group `samples`, "
            "or else `completions` and keywords, as in TRL"
        ) from None
    return signature
