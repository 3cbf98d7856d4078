"""`grpo rescore`: what the new rewards changed."""

import shlex
from typing import Any

import pyarrow as pa

from grpo_core.analysis.changes import Example, changes_of
from grpo_flows.cli.tables import print_table
from grpo_flows.cli.terminal import printable

_MAX_EXAMPLES, _EXAMPLE_CHARS = 12, 240


def show_changes(url: str, name: str) -> None:
    changes = changes_of(url, name)
    changed, samples = (sum(changes.by_dataset[column].to_pylist()) for column in ("changed", "samples"))
    print(f"{changed:,} of {samples:,} rewards changed.\n")
    print_table(pa.Table.from_pylist(list(map(_row, changes.by_dataset.to_pylist()))).to_batches())
    for example in changes.examples[:_MAX_EXAMPLES]:
        print(f"\n{printable(_describe(example))}")
    print(f"\nTo compare: grpo report {shlex.quote(url)} --rescored {name}")
    print(f"To train on it: grpo replay {shlex.quote(url)} --rescored {name}")


def _row(counts: dict[str, Any]) -> dict[str, Any]:
    """Narrow enough for a terminal."""
    means = [_reward(counts[f"mean_{when}"]) for when in ("before", "after")]
    plain = ("dataset", "samples", "changed", "now_solved", "now_unsolved", "errors")
    return {name.replace("_", "\n"): counts[name] for name in plain} | {
        "dataset": counts["dataset"] or "no verifier",
        "mean reward": " -> ".join(means),
        "trained on": f"{counts['trained_before']} -> {counts['trained_after']}",
    }


def _reward(value: float | None) -> str:
    return "error" if value is None else f"{value:.4g}"


def _describe(example: Example) -> str:
    before, after = _reward(example.before), _reward(example.after)
    change = f"step {example.step}: {before} -> {after}"
    response = f"response: {_ending(example.response)!r}"
    if not example.dataset:  # a row with no verifier has no ground truth to show
        return f"At {change}\n  prompt: {_ending(example.prompt)!r}\n  {response}"
    truth = ", ".join(example.ground_truth)[:_EXAMPLE_CHARS]
    return f"{example.dataset}, {change}\n  ground truth: {truth!r}\n  {response}"


def _ending(text: str) -> str:
    """A question or an answer is usually at the end."""
    return ("…" if len(text) > _EXAMPLE_CHARS else "") + text[-_EXAMPLE_CHARS:]
