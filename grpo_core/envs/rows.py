"""A row's `tools` and `env_config` cells, however its file holds them, and what they come to."""

import json
import math
import re
from dataclasses import asdict, dataclass
from typing import Any, Self

from grpo_core.common.parsing import parse_literal


@dataclass(frozen=True)
class Setup:
    """The tools and environments of one prompt's episodes."""

    tools: dict[str, dict[str, Any]]
    """The arguments of each one's `reset`, by its name."""
    functions: list[str]
    """What the model may call."""
    max_steps: int | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def read_allowed(cell: Any) -> list[str] | None:
    """The names in `tools`. None, for a blank cell, allows all; an empty list allows none."""
    value = _parsed(cell, "tools")
    if value is None or value == {}:
        return None
    if isinstance(value, str):
        return re.findall(r"[^\s,;]+", value)
    names = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):  # a schema, as in data for supervised training
            item = (item["function"] if isinstance(item.get("function"), dict) else item).get("name")
        if not isinstance(item, str):
            raise ValueError(f"'tools' must be a list of names, not {str(value)[:80]}")
        names.append(item.strip())
    return names


def read_environments(cell: Any) -> tuple[dict[str, dict[str, Any]], int | None]:
    """From `env_config`: the arguments of each environment by its name, and the row's `max_steps`."""
    value = _parsed(cell, "env_config")
    entries = [_filled(entry) for entry in (value if isinstance(value, list) else [value])]
    limits = [entry.pop("max_steps") for entry in entries if "max_steps" in entry]
    if len(entries) == 1 and "env_configs" in entries[0]:
        inner = _parsed(entries[0].pop("env_configs"), "env_configs")
        entries += map(_filled, inner if isinstance(inner, list) else [inner])
        inner_limits = [entry.pop("max_steps") for entry in entries if "max_steps" in entry]
        limits = limits or inner_limits
    environments: dict[str, dict[str, Any]] = {}
    for entry in filter(None, entries):
        name = entry.pop("env_name", None)
        if not isinstance(name, str):
            raise ValueError(f"an entry of 'env_config' has no env_name: {str(entry)[:80]}")
        if environments.setdefault(name.strip(), entry) is not entry:
            raise ValueError(f"'env_config' names {name} twice")
    # pandas makes 6.0 of a 6 in a column with blanks.
    if wrong := [limit for limit in limits if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(limit))]:
        raise ValueError(f"max_steps in 'env_config' must be a whole number above 0, not {wrong[0]!r}")
    return environments, max((int(float(limit)) for limit in limits), default=None)


def _filled(entry: Any) -> dict[str, Any]:
    """Parquet gives every row the keys of all rows, as null."""
    if not isinstance(entry, dict | None):
        raise ValueError(
            f'\'env_config\' must be like {{"env_name": "wordle", ...}}, not {str(entry)[:80]!r}'
        )
    return {key: value for key, value in (entry or {}).items() if value is not None}


def _parsed(cell: Any, column: str) -> Any:
    """A CSV cell holds a list or an object as JSON, or as Python's `repr` when pandas wrote it."""
    if not isinstance(cell, str):
        return None if isinstance(cell, float) and math.isnan(cell) else cell
    text = cell.strip()
    if text.lower() in ("", "null", "none"):
        return None
    if not text.startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # NumPy prints an array of names with no commas, which Python would read as one joined name.
        if (value := parse_literal(re.sub(r"'\s+'", "', '", text) if column == "tools" else text)) is None:
            raise ValueError(f"{column!r} is not valid JSON: {error}") from None
        return value
