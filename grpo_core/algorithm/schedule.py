"""Learning-rate schedules, counted in optimiser updates."""

import math

from grpo_core.config.algorithm import OptimizerConfig

COSINE_FLOOR = 0.1  # of the peak, as in open-instruct


def learning_rate(update: int, total_updates: int, config: OptimizerConfig) -> float:
    """The rate of update number `update`, from 0. No update is wasted on a rate of 0."""
    peak = config.peak_rate()
    warmup = int(config.warmup_ratio * total_updates)
    if update < warmup:
        return peak * (update + 1) / warmup
    progress = (update - warmup) / (total_updates - warmup)
    match config.lr_scheduler_type:
        case "constant":
            share = 1.0
        case "linear":
            share = 1 - progress
        case "cosine":
            share = COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * progress)) / 2
    return peak * share
