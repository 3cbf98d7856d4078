"""`builtin:addition`, the quick start's task: sums that a small model learns to state briefly."""

import itertools
from typing import Any

import numpy as np

_OPERANDS = range(13)
_NUM_HELD_OUT_PAIRS = 24
_WORDINGS = (
    "What is {a}+{b}?",
    "Add {a} and {b}.",
    "Compute {a}+{b}.",
    "What is {a} plus {b}? Be brief.",
    "What is {a}+{b}? Answer briefly.",
    "Sum of {a} and {b}? Short answer.",
)


def addition_rows(split: str) -> list[dict[str, Any]]:
    return [
        {"messages": [{"role": "user", "content": question}], "dataset": "gsm8k", "ground_truth": str(a + b)}
        for question, a, b in _problems(split)
    ]


def addition_pair_rows(split: str) -> list[dict[str, Any]]:
    """The same sums with a right answer for SFT, and for DPO also one that is off by one or two."""
    rows = []
    for index, (question, a, b) in enumerate(_problems(split)):
        wrong = a + b + ((1, -1, 2, -2)[index % 4] if a + b > 1 else 1)
        right = f"{a}+{b} is {a + b}."
        rows.append(
            {"prompt": question, "completion": right, "chosen": right, "rejected": f"{a}+{b} is {wrong}."}
        )
    return rows


def _problems(split: str) -> list[tuple[str, int, int]]:
    """`test` holds 24 pairs in both orders, one wording each; `train` every wording of all other pairs."""
    pairs = list(itertools.combinations(_OPERANDS, 2))
    # RandomState, because NumPy promises that its stream never changes.
    chosen = [pairs[i] for i in np.random.RandomState(0).permutation(len(pairs))[:_NUM_HELD_OUT_PAIRS]]
    held_out = chosen + [(b, a) for a, b in chosen]
    if split == "test":
        # Shifted in the second half, so that the two orders of a pair are worded differently.
        cycle = [_WORDINGS[(i + 3 * (i // len(chosen))) % len(_WORDINGS)] for i in range(len(held_out))]
        problems = list(zip(held_out, cycle, strict=True))
    else:
        others = [pair for pair in itertools.product(_OPERANDS, repeat=2) if pair not in held_out]
        problems = list(itertools.product(others, _WORDINGS))
    return [(wording.format(a=a, b=b), a, b) for (a, b), wording in problems]
