"""The `ifeval` and `ifeval_old` verifiers: reads a ground truth's constraints, and counts those met."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from grpo_core.common.parsing import parse_literal
from grpo_core.rewards.tags import without_answer_tags
from grpo_core.rewards.verifiers import ifeval_old
from grpo_core.rewards.verifiers.ifeval_constraints import CONSTRAINTS
from grpo_core.rewards.verifiers.stated import Reply

Constraint = Callable[[str], bool]


def share_met(reply: Reply, constraints: list[Constraint]) -> float:
    if not (answer := without_answer_tags(reply.text)):
        return 0.0
    return sum(meets(answer) for meets in constraints) / len(constraints)


def read_constraints(ground_truth: str) -> list[Constraint]:
    """From `[{"instruction_id": [...], "kwargs": [...]}]`. The list's item may itself be JSON text."""
    match parse_literal(ground_truth):
        case [str(text), *_]:
            described = parse_literal(text)
        case [described, *_] | described:
            pass
    match described:
        case [] | {"instruction_id": []}:
            raise ValueError("it lists no constraint, so no response could score")
        case {"instruction_id": [*names], "kwargs": [*arguments]}:
            if len(names) != len(arguments):
                raise ValueError(f"instruction_id has {len(names)} entries but kwargs has {len(arguments)}")
            return [_bind(CONSTRAINTS, *pair) for pair in zip(names, arguments, strict=True)]
    raise ValueError(f'expected [{{"instruction_id": [...], "kwargs": [...]}}], not {ground_truth[:60]!r}')


def read_old_constraint(ground_truth: str) -> list[Constraint]:
    """From `{"func_name": ..., ...arguments}`."""
    described = parse_literal(ground_truth)
    if not isinstance(described, dict):
        raise ValueError(f'expected {{"func_name": ..., ...}}, not {ground_truth[:60]!r}')
    return [_bind(ifeval_old.CONSTRAINTS, described.get("func_name"), described)]


def _bind(known: Mapping[str, Callable[..., bool]], name: Any, given: Any) -> Constraint:
    """Arguments that the constraint does not take are ignored: tables give every row all of them, as null."""
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name), known, n=1)
        raise ValueError(f"unknown constraint {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
    if not isinstance(given := given or {}, dict):
        raise ValueError(f"the kwargs of {name} must be an object or null, not {given!r:.60}")
    arguments = {}
    for parameter, kind in _parameters(known[name]).items():
        if given.get(parameter) is None:
            raise ValueError(f"{name} needs the argument {parameter!r}")
        try:
            arguments[parameter] = kind.validate_python(given[parameter])
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ValueError(f"{name} has {parameter}={given[parameter]!r:.60}: {problem}") from None
    return functools.partial(known[name], **arguments)


@functools.cache
def _parameters(constraint: Callable[..., bool]) -> dict[str, TypeAdapter]:
    """A constraint's annotations say what its arguments may be."""
    _text, *parameters = inspect.signature(constraint).parameters.values()
    config: Any = {"coerce_numbers_to_str": True}
    return {parameter.name: TypeAdapter(parameter.annotation, config=config) for parameter in parameters}
