"""Rows for environments: `builtin:running_total` and `builtin:wordle`."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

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
