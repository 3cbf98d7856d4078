"""`pilot_samples`: a group's first few samples are scored, and the rest are drawn only if those differ.

This is the screening of SPEED (arXiv:2506.09016). A pilot that ties is stored as a small group.
"""

import asyncio
from dataclasses import replace

from grpo_core.algorithm.filters import is_tie
from grpo_core.common.rollouts import Completion, Group, Prompt, Slot
from grpo_core.engines.interface import Request
from grpo_core.rewards.metrics import with_earlier_costs
from grpo_core.sampling.producer import GroupProducer, PendingGroup


def start_with_pilot(
    producer: GroupProducer, samples: int, slot: Slot, prompt: Prompt, request: Request, memory: str | None
) -> PendingGroup:
    """`request` is for the whole group, and `samples` of it are the pilot."""
    piloted = producer.start(slot, prompt, replace(request, samples=samples), memory, evolve=True).scored
    # No sample of the pilot has this index, so none shares a seed with the rest. These are urgent because
    # they would otherwise queue behind the pilots of later steps.
    seed = (*request.seed, request.samples)
    rest = replace(request, samples=request.samples - samples, seed=seed, urgent=True)

    async def generate() -> tuple[list[Completion], float]:
        pilot = await piloted
        others, seconds = ([], 0.0) if is_tie(pilot.rewards_G) else await producer.generate(prompt, rest)
        return [*pilot.completions, *others], pilot.generation_seconds + seconds

    async def score() -> Group:
        pilot = await piloted
        if is_tie(pilot.rewards_G):
            return pilot
        # The pilot is scored again, since a reward may depend on the rest of its group.
        whole = await producer.score(slot, prompt, generated, memory, evolve=True)
        scores = (*map(with_earlier_costs, whole.scores, pilot.scores), *whole.scores[samples:])
        return replace(whole, scores=scores, scoring_seconds=pilot.scoring_seconds + whole.scoring_seconds)

    generated = asyncio.create_task(generate())
    return PendingGroup(generated, asyncio.create_task(score()))
