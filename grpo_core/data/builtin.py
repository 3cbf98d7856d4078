"""The `builtin:` sources: sums that a small model learns to state briefly, and rows for two environments."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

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
_Item = TypeVar("_Item")

_WORDS = """
    about actor adult agent alarm album alive angle apple arrow award badge baker beach bench berry birth
    black blade blank blend block board bonus brain brave bread brick bride brown brush cabin cable camel
    candy cargo chain chair chalk charm cheap chess chest chief child civil claim class clean clerk cliff
    climb clock cloud coach coast coral count court crane cream crown curve daily dance delay depth diary
    dough draft drama dream dress drink drive eagle early earth elbow empty enjoy equal event extra faith
    fancy feast fence fever field flame flash fleet float floor flour flute focus force frame fresh frost
    fruit ghost giant glass globe glove grace grain grape grass green group guard guest guide habit happy
    heart heavy honey horse hotel human image index ivory jelly jewel joint judge juice knife label large
    laugh layer learn lemon level light linen local lucky lunch magic major maple march match medal metal
    model money month motor mount mouse mouth music nerve night noise north novel nurse ocean offer olive
    onion orbit order organ paint panel paper party peace pearl phone piano pilot pitch place plain plant
    plate point pound power price pride prize proof queen quick quiet radio range raven reply ridge river
    robot round royal salad scale scene score shade shape sharp sheep shelf shirt shore skill sleep smile
    smoke snake solid sound south space spice spoon sport stage stamp steam stone storm story sugar sweet
    table teach thumb tiger toast tooth torch tower track trade train trust truth uncle union urban value
    video visit voice wagon watch water whale wheat wheel white woman world write yacht young zebra
"""
_WORDLE_RULES = (
    "Let's play Wordle. Find my English word of five letters in six guesses. Give one guess a turn, as in "
    "<guess>house</guess>. I will mark each letter: G is in the right place, Y belongs in another place, "
    "and X is not in the word."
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
    chosen = _part(list(itertools.combinations(_OPERANDS, 2)), _NUM_HELD_OUT_PAIRS, "test")
    held_out = chosen + [(b, a) for a, b in chosen]
    if split == "test":
        # Shifted in the second half, so that the two orders of a pair are worded differently.
        cycle = [_WORDINGS[(i + 3 * (i // len(chosen))) % len(_WORDINGS)] for i in range(len(held_out))]
        problems = list(zip(held_out, cycle, strict=True))
    else:
        others = [pair for pair in itertools.product(_OPERANDS, _OPERANDS) if pair not in held_out]
        problems = list(itertools.product(others, _WORDINGS))
    return [(wording.format(a=a, b=b), a, b) for (a, b), wording in problems]


def running_total_rows(split: str) -> list[dict[str, Any]]:
    """Four numbers from 1 to 6, which take three turns to add. `test` holds 128 of the 1,296 sequences."""
    return [
        _row(f"What is {first}+{second}?", env_name="running_total", numbers=[first, second, *rest])
        for first, second, *rest in _part(list(itertools.product(range(1, 7), repeat=4)), 128, split)
    ]


def wordle_rows(split: str) -> list[dict[str, Any]]:
    """Common words, of which `test` holds 32."""
    return [
        _row(_WORDLE_RULES, env_name="wordle", max_steps=6, word=w) for w in _part(_WORDS.split(), 32, split)
    ]


def _row(prompt: str, **env_config: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "env_config": env_config}


def _part(items: Sequence[_Item], held_out: int, split: str) -> list[_Item]:
    order = np.random.RandomState(0).permutation(len(items))  # NumPy promises that this stream never changes.
    return [items[i] for i in (order[:held_out] if split == "test" else order[held_out:])]


BUILT_IN = {
    "builtin:addition": addition_rows,
    "builtin:addition_answers": addition_pair_rows,
    "builtin:running_total": running_total_rows,
    "builtin:wordle": wordle_rows,
}
