"""The judges' budget counts evaluations as well as steps."""

import asyncio

import pytest
from support.sampling import PROMPTS, World

from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Score
from grpo_core.sampling.evaluation import cost_of_evaluations, evaluate


class Paying(World):
    """Each sample costs a dollar."""

    async def score(self, prompt, completions, memory, evolve):
        return [Score(float(index), {"cost/judge": 1.0}) for index in range(len(completions))]

    def evaluate(self, prompts, version):
        return evaluate(self.producer, prompts, version, (), self.config, self.folder.evaluations)


def test_an_evaluation_uses_up_the_budget_of_the_steps_after_it(tmp_path):
    async def go():
        world = Paying(tmp_path, async_steps=0, llm_judge_budget=10)
        await world.evaluate(PROMPTS, 0)
        assert cost_of_evaluations(world.folder.evaluations) == 10
        for work in (world.evaluate(PROMPTS, 1), world.run(1)):
            with pytest.raises(RunError, match="llm_judge_budget"):
                await work

    asyncio.run(go())


def test_an_evaluation_stops_once_the_budget_is_spent(tmp_path):
    async def go():
        world = Paying(tmp_path, llm_judge_budget=3)
        with pytest.raises(RunError, match="llm_judge_budget"):
            await world.evaluate(PROMPTS * 10, 0)
        await asyncio.sleep(0.05)
        assert world.producer.dollars < 50 and not world.folder.evaluations.steps()

    asyncio.run(go())
