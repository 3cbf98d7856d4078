"""Holding the learner to the engine's logprobs, in the one step where both surely have the same weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Sample
from grpo_core.learner.rows import rows_of_whole_groups
from grpo_core.learner.state import TrainState

TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.15}  # mean nats a token
SAMPLES = 32


@torch.no_grad()
def check_agreement(state: TrainState, samples: Sequence[Sample], temperature: float) -> None:
    """Before the first update. A collective, which raises RunError on every rank or on none."""
    sums = torch.zeros(2, device=state.device)
    alone = [replace(sample, group_id=index) for index, sample in enumerate(samples[:SAMPLES])]
    for _, row in rows_of_whole_groups(state, alone)[1]:
        gap_T = (state.policy(row, temperature)[0] - row.engine_logprobs_T).abs()
        is_sampled_T = row.engine_logprobs_T != 0  # a tool's tokens may be in the loss
        sums += torch.stack((gap_T[is_sampled_T].sum(), is_sampled_T.sum()))
    state.reshard()
    dist.all_reduce(sums)
    gap, tolerance = (sums[0] / sums[1].clamp(min=1)).item(), TOLERANCE[state.dtype]
    if not gap <= tolerance:
        cures = "--model_dtype float32, --vllm_enforce_eager or --engine builtin"
        if state.config.sampling.has_fp8_cache:  # whose range is too narrow for some models' keys
            cures = "--vllm_kv_cache_dtype auto"
        raise RunError(
            f"With the same weights, the engine's and the learner's logprobs differ by {gap:.2g} a token, "
            f"and the limit is {tolerance:.2g}. They do not compute the same model, so nothing was trained. "
            f"Under a new --run_name, try {cures}."
        )
