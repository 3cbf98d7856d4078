"""The driver's view of generation: the sampler, and the engines and the scorer that work for it."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.actors import EngineActor, SamplerActor, ScorerActor
from grpo_core.cluster.placement import ActorOptions, Placement
from grpo_core.cluster.planner import Planner
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.supervisor import Supervisor, WorkerManager
from grpo_core.cluster.turns import Turns
from grpo_core.cluster.waiting import wait_for
from grpo_core.common.errors import GrpoError, ProcessLost
from grpo_core.common.rollouts import Sample, TopTokens
from grpo_core.run.setup import RunSetup
from grpo_core.sampling.sampler import SamplingRound

logger = logging.getLogger("grpo")

CLOSE_SECONDS = 2


class Sampling:
    """Each method blocks until its work is done. After ProcessLost, call it again."""

    def __init__(
        self,
        setup: RunSetup,
        placement: Placement,
        planner: Planner,
        turns: Turns,
        supervisor: Supervisor,
        want_weights: Callable[[], None],
    ) -> None:
        self._setup, self._planner, self._turns, self._supervisor = setup, planner, turns, supervisor
        self._placement = placement
        # Where nothing trains, an engine serves the weights that it loaded.
        on_new_engine = want_weights if setup.objective.trains else lambda: self.serve(self.engines())
        self._engines = [
            WorkerManager(
                supervisor,
                "engine",
                partial(self._spawn, EngineActor, options),
                partial(self._start_engine, index),
                on_new_engine,
                can_wait=lambda: bool(self.engines()),
                index=index,
            )
            for index, options in enumerate(placement.engines)
        ]
        scorer, sampler = (
            partial(self._spawn, shell, placement.beside_driver) for shell in (ScorerActor, SamplerActor)
        )
        self._scorer = WorkerManager(supervisor, "scorer", scorer, self._start_scorer, self._connect_sampler)
        self._sampler = WorkerManager(
            supervisor, "sampler", sampler, self._start_sampler, self._connect_sampler
        )
        self.managers = [
            *self._engines,
            *[self._scorer, self._sampler] * setup.objective.generates,
        ] * setup.objective.needs_engines
        self._serving: set[WorkerGroup] = set()  # engines that have been given weights
        self._version: int | None = None  # up to which the sampler may admit prompts
        self._connected: set[tuple[WorkerGroup, WorkerGroup]] = set()  # (sampler, engine or scorer)
        self._lock = threading.Lock()

    def engines(self) -> list[WorkerGroup]:
        return [group for manager in self._engines if (group := manager.ready)]

    def serve(self, engines: list[WorkerGroup]) -> None:
        """The sampler may now use these engines."""
        with self._lock:
            self._serving = {group for group in (*self._serving, *engines) if not group.lost.done()}
        self._connect_sampler()

    def advance(self, version: int, queued_samples: int) -> None:
        """Admit prompts to be sampled from `version`."""
        self._version, waiting_for_scorer = version, 0
        what = f"the admission of prompts for policy version {version}"
        with suppress(ProcessLost):
            if scorer := self._scorer.ready:
                waiting_for_scorer = scorer.call(what, "waiting_samples")
        self._call(what, "advance", version, queued_samples, waiting_for_scorer)

    def give_way(self) -> None:
        """Leave a shared GPU to the learner until the next sync, which costs less than taking turns with it.

        This does not wait, so the engine's last steps overlap the learner's reading. Tools, agents and stop
        strings leave gaps in the engine's work for the learner to fill, and a draining engine must go on.
        """
        sampling, episodes = self._setup.config.sampling, self._setup.inputs.episodes
        has_gaps = episodes.tools or episodes.agent or sampling.stop_strings
        if self._planner.plan.layout.shared and sampling.inflight_updates and not has_gaps:
            for engine in self.engines():
                engine.submit("give_way")

    def generate(self, sampling_round: SamplingRound) -> None:
        self._call(f"generation for step {sampling_round.step}", "generate", sampling_round)

    def score(self, sampling_round: SamplingRound) -> None:
        self._call(f"scoring for step {sampling_round.step}", "score", sampling_round)
        self._show_warnings()

    def filter(self, sampling_round: SamplingRound) -> int:
        return self._call(f"the commit of step {sampling_round.step}", "filter", sampling_round)

    def evaluate(self, version: int) -> dict[str, float]:
        prompts = self._setup.inputs.eval_prompts
        metrics = self._call(f"the evaluation of policy version {version}", "evaluate", prompts, version)
        self._show_warnings()
        return metrics

    def top_tokens(self, step: int, samples: Sequence[Sample]) -> list[TopTokens]:
        """For distillation, which needs no sampler: each engine reads a share of the samples."""
        while not (engines := self.engines()):
            self._supervisor.pause()
        shares = [samples[index :: len(engines)] for index in range(len(engines))]
        calls = [engine.submit("top_tokens", share) for engine, share in zip(engines, shares, strict=True)]
        what = f"the teacher's logprobs for step {step}"
        tops = [engine.wait_or_replace(what, refs)[0] for engine, refs in zip(engines, calls, strict=True)]
        return [tops[index % len(engines)][index // len(engines)] for index in range(len(samples))]

    def close(self) -> None:
        """Tools may hold something outside their process, so the sampler is asked before it is killed."""
        with suppress(GrpoError):
            if sampler := self._sampler.ready:
                wait_for("the sampler's end", sampler.submit("close"), CLOSE_SECONDS)

    def _call(self, what: str, method: str, *args: Any) -> Any:
        return self._sampler.group().call(what, method, *args)

    def _show_warnings(self) -> None:
        for manager in (
            (self._sampler, self._scorer) if self._setup.inputs.episodes.agent else (self._scorer,)
        ):
            with suppress(ProcessLost):
                if group := manager.ready:
                    for warning in group.call(f"the warnings of {group.name}", "take_warnings"):
                        logger.warning(warning)

    def _connect_sampler(self) -> None:
        """Tell the sampler of the engines and the scorer that it has not met."""
        with self._lock:
            if not (sampler := self._sampler.ready):
                return
            workers = dict.fromkeys(self._serving, "add_engine")
            if scorer := self._scorer.ready:
                workers[scorer] = "add_scorer"
            for worker, method in workers.items():
                if (sampler, worker) not in self._connected:
                    sampler.submit(method, worker.actors[0])
            self._connected = {(sampler, worker) for worker in workers}

    def _spawn(self, shell: type, options: ActorOptions) -> list:
        return [self._placement.spares.pop(shell, None) or spawn(shell, options)]

    def _start_engine(self, index: int, group: WorkerGroup) -> None:
        config, inputs = self._placement.config, self._setup.inputs
        steps = max(self._setup.stored_steps, self._supervisor.step)
        seed = config.run.seed + steps * len(self._engines) + index  # a new engine repeats no stream
        what = f"the start of {group.name}"
        group.call(what, "import_libraries", config, self._planner.plan.layout.engine)
        with self._turns.of_the_engines(only=index):
            args = (config, inputs.source, inputs.shape, self._planner.plan, seed)
            for warning in group.call(what, "start", *args):
                logger.warning(warning)
            self._turns.send_to_sleep([group])

    def _start_scorer(self, group: WorkerGroup) -> None:
        group.call("the start of the scorer", "start", self._setup.inputs.scoring)

    def _start_sampler(self, group: WorkerGroup) -> None:
        what, setup, inputs = "the start of the sampler", self._setup, self._setup.inputs
        for engine in self.engines():
            with suppress(ProcessLost):
                engine.call(what, "abandon")  # the requests of the sampler before
        args = (inputs.prompts, inputs.stop_token_ids, inputs.episodes, inputs.scoring.hashes)
        group.call(what, "start", setup.config, setup.folder, len(self._engines), *args)
        if self._version is not None:
            group.call(what, "advance", self._version, 0, 0)
