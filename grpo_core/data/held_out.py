"""Keeps the rows that a run is evaluated on out of its training, whichever files they came from."""

import logging
from typing import TypeVar

import numpy as np

from grpo_core.common.errors import InputError
from grpo_core.data.joined import Joined

logger = logging.getLogger("grpo")

Rows = TypeVar("Rows", bound=Joined)


def without_held_out(train: Rows, held_out: Rows, has_begun: bool = False) -> Rows:
    """A run that `has_begun` is never left with nothing to go on with."""
    if not (train and held_out):
        return train
    is_held_out = np.isin(train.keys(), held_out.keys())
    if is_held_out.all():
        problem = f"All {len(train):,} training rows are also in dataset_mixer_eval_list"
        if has_begun:
            logger.warning(f"{problem}, so the evaluation measures only what was trained on.")
            return train
        raise InputError(
            f"{problem}, which leaves none to train on. To hold out part of one file, give "
            "--dataset_mixer_list_splits 'train[:-100]' and --dataset_mixer_eval_list_splits 'train[-100:]'."
        )
    if count := int(is_held_out.sum()):
        logger.warning(f"Took {count:,} of {len(train):,} rows out of training, as they equal held-out ones.")
    return train.without(is_held_out)
