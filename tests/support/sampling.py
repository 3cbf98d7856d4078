"""A sampler with a scripted engine and scorer."""

import asyncio
import random

import numpy as np

from grpo_core import RunConfig
from grpo_core.common.rollouts import Completion, Prompt, Score
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import Sampler, SamplingRound
from grpo_core.store.folder import RunFolder

PROMPTS = [Prompt(f"p{i}", np.array([i], np.int32), ("d",), ("t",)) for i in range(10)]
BASE = {"num_unique_prompts_rollout": 3, "num_samples_per_prompt_rollout": 2, "total_episodes": 6 * 8}


class World:
    """A sampler over scripted engines, which finish in a random order, and a scripted reward."""

    def __init__(self, url, reward=lambda number, index: index, engines=1, **leaves):
        self.config, self.folder = RunConfig().with_settings(BASE | leaves), RunFolder(str(url))
        self.version, self.requests, self.reward = 0, [], reward
        self.random = random.Random(self.config.run.seed)
        self.producer = GroupProducer([self.engine(index) for index in range(engines)], self.score)
        self.sampler = Sampler(self.config, PROMPTS, (), self.producer, self.folder.rollouts)

    def engine(self, index):
        async def generate(request):
            self.requests.append((index, request))
            versions = np.array([self.version], np.int32)
            for _ in range(self.random.randrange(1, 20)):
                await asyncio.sleep(0)
            return [Completion(request.prompt_P, np.zeros(1, np.float32), versions, "stop")] * request.samples

        return generate

    async def score(self, prompt, completions, memory, evolve):
        rewards = [self.reward(int(prompt.tokens_P[0]), index) for index in range(len(completions))]
        return [Score(reward, error="the judge is down" if reward is None else None) for reward in rewards]

    async def run(self, until, repeat=1, early=False):
        """As the flow does, with each call made `repeat` times at once. `early` samples before the sync."""
        for step in range(len(self.folder.rollouts.steps()), until):
            self.version = max(step - 1, 0) if early else step
            sampling_round, missing = SamplingRound(step, 0), True
            await asyncio.gather(*(self.sampler.advance(self.version) for _ in range(repeat)))
            while missing:
                for call in (self.sampler.generate, self.sampler.score, self.sampler.filter):
                    (missing,) = set(await asyncio.gather(*(call(sampling_round) for _ in range(repeat))))
                sampling_round = SamplingRound(step, sampling_round.round + 1)
        return self

    def rows(self):
        log = self.folder.rollouts
        return [row for step in log.steps() for row in log.read(step)[0].to_pylist()]
