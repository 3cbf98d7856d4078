"""A group's episodes, each played by the user's function against the endpoint."""

import json
import os
from dataclasses import replace

from grpo_core.common.rollouts import Completion, Prompt
from grpo_core.common.slots import Slots
from grpo_core.data.rendering import row_kwargs
from grpo_core.data.rows import Columns
from grpo_core.engines.interface import Request
from grpo_core.sampling.agents.endpoint import Endpoint
from grpo_core.sampling.agents.episode import AgentEpisode, Serving
from grpo_core.sampling.agents.worker import Job, Outcome
from grpo_core.sampling.agents.workers import WorkerLost, Workers
from grpo_core.sampling.chat import Chat
from grpo_core.sampling.episode import Generate, all_or_none
from grpo_core.sampling.episode_setup import EpisodeSpec

MAX_DEFAULT_WORKERS = 8
SHARED_ATTEMPTS = 3


class AgentRunner:
    """Takes the place of `EpisodeRunner`. Construct it inside the event loop that will call it."""

    def __init__(self, spec: EpisodeSpec) -> None:
        assert spec.agent and spec.chat
        self._config = config = spec.config
        usual = min(len(os.sched_getaffinity(0)) // 2 or 1, MAX_DEFAULT_WORKERS)
        self._workers = Workers(spec.agent, config.num_agent_workers or usual)
        self._serving = Serving(config, Chat(spec.chat), spec.prompt_length, self._notify)
        self._endpoint = Endpoint(config.endpoint_host)
        self._places = Slots(spec.episodes_at_once)
        self._topics: set[str] = set()
        self._warnings: list[str] = []

    @property
    def waiting_samples(self) -> int:
        return self._places.waiting

    async def rollout(self, generate: Generate, prompt: Prompt, request: Request) -> list[Completion]:
        row = Columns(json.loads(prompt.columns))
        for name, values in (("dataset", prompt.datasets), ("ground_truth", prompt.ground_truths)):
            if values and name not in row:  # it was taken out for the verifiers
                row[name] = values[0]
        requests = [replace(request, seed=(*request.seed, sample)) for sample in range(request.samples)]
        return await all_or_none(self._episode(generate, row, one) for one in requests)

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    async def close(self) -> None:
        self._workers.close()
        await self._endpoint.close()

    async def _episode(self, generate: Generate, row: Columns, request: Request) -> Completion:
        """One that loses its process through another's fault begins again: alone, if nobody knows whose."""
        kwargs, shared_attempts = row_kwargs(row.get("chat_template_kwargs")), SHARED_ATTEMPTS
        async with self._places.take():
            while True:
                episode = AgentEpisode(self._serving, generate, request, kwargs)
                try:
                    outcome = await self._play(episode, row, is_alone=not shared_attempts)
                except WorkerLost as lost:
                    if shared_attempts and not lost.is_to_blame:
                        shared_attempts = 0 if lost.is_to_blame is None else shared_attempts - 1
                        self._notify("lost", f"An agent {lost}, so the other episodes there began again.")
                        continue
                    outcome = Outcome(error=f"The agent {lost}.", blame="agent")
                completion = episode.completion(outcome)
                if completion.error:
                    self._notify("error", f"An episode has no reward. {completion.error}")
                elif completion.agent and (failure := completion.agent.failure):
                    self._notify("failure", f"An episode failed through the policy's doing. {failure}")
                return completion

    async def _play(self, episode: AgentEpisode, row: Columns, is_alone: bool) -> Outcome:
        async with self._workers.lone() if is_alone else self._workers.shared() as worker:
            with self._endpoint.key_for(episode) as key:
                outcome = await worker.play(Job(dict(row), self._endpoint.url, key), episode.idle)
        limit = f"{self._config.tool_timeout:g} s (--tool_timeout)"
        return outcome or Outcome(
            error=f"The agent neither made a call nor returned in {limit}.", blame="agent"
        )

    def _notify(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._warnings.append(f"{text.removesuffix('.')}. This is shown only once.")
