"""The README of a pushed model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.naming import learning_settings, run_name

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FOLDERS = re.compile(r"(^|=)(/|~/|\.\.?/|[\w:+-]+://)([^?]*/)?(?P<name>[^/?]*)(\?.*)?$")


def model_card(config: RunConfig, metrics: Mapping[str, float]) -> str:
    base = config.model.model_name_or_path
    header = [
        "library_name: transformers",
        "pipeline_tag: text-generation",
        f"tags: [{config.objective.name}, grpo-flow]",
    ]
    if _HUB_ID.fullmatch(base) and not Path(base).exists():
        header.append(f"base_model: {json.dumps(base)}")
    given = in_strings(config.flat())  # As written, since a leading ./ is what tells a path from a Hub id.
    settings = {name: _public(name, given[name]) for name in learning_settings(config)}
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# `{run_name(config)}`",
        f"Trained with {config.objective.title} by grpo-flow, for {config.sizes.steps:,} steps "
        f"of {config.sizes.samples_per_step:,} samples.",
        "## Settings",
        "Those that affect learning and are not grpo-flow's defaults. Files are given without their folders.",
        _block({**settings, "seed": config.run.seed}),
    ]
    if metrics:
        rounded = {name: float(f"{value:.6g}") for name, value in sorted(metrics.items())}
        parts += ["## Final metrics", _block(rounded)]
    return "\n\n".join(parts) + "\n"


def _block(values: Mapping[str, Any]) -> str:
    """JSON escapes line breaks, so no name or value can end the fence and be read as Markdown or HTML."""
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
    return "\n".join(["```json", "{", ",\n".join(lines), "}", "```"])


def _public(name: str, value: Any) -> Any:
    """A path says who trained the model and where, and a URL may hold a password or a signature."""
    if isinstance(value, list):
        return [_public(name, item) for item in value]
    if isinstance(value, str) and name != "stop_strings":
        return _FOLDERS.sub(lambda path: path[1] + path["name"].rpartition("@")[2], value.rstrip("/"))
    return value
