"""The driver's part in moving weights: after each step, and whenever an engine or the learner is new."""

import threading
from contextlib import suppress
from typing import Any

from ray.actor import ActorHandle

from grpo_core.cluster.actor_group import WorkerGroup, first_loss
from grpo_core.cluster.learners import Learners
from grpo_core.cluster.placement import Placement
from grpo_core.cluster.sampling import Sampling
from grpo_core.cluster.supervisor import Supervisor
from grpo_core.cluster.turns import Turns
from grpo_core.cluster.waiting import WaitTimeout, raise_any
from grpo_core.common.errors import ProcessLost, RunError
from grpo_core.engines.interface import Progress


class WeightSync:
    """An engine serves nothing from the start of an update until one has been completed."""

    def __init__(
        self,
        placement: Placement,
        learners: Learners,
        sampling: Sampling,
        turns: Turns,
        supervisor: Supervisor,
        wanted: threading.Event,
    ) -> None:
        """A new engine or learner sets `wanted`, and gets a sync as soon as the learner is free."""
        self._learners, self._sampling, self._supervisor = learners, sampling, supervisor
        self._turns, self._drain = turns, not placement.config.sampling.inflight_updates
        self._is_shared = placement.plan.layout.shared
        self._connected: list[WorkerGroup] = []  # the learner and the engines that share a transport
        self._progress: dict[WorkerGroup, Progress] = {}
        self._reported_tokens = 0
        self._has_begun = False
        self._wanted = wanted
        supervisor.stopped.add_done_callback(lambda _: wanted.set())
        supervisor.run("sync", self._sync_when_wanted)

    def sync(self) -> dict[str, float]:
        """Returns the engines' metrics since the last call. After ProcessLost, call it again."""
        self._has_begun = True
        self._sync()
        before, self._reported_tokens = self._reported_tokens, sum(p.tokens for p in self._progress.values())
        latest = filter(None, map(self._progress.get, self._sampling.engines()))
        pause = max((progress.pause_seconds or 0.0 for progress in latest), default=0.0)
        return {"engine_tokens": self._reported_tokens - before, "time/generation_paused": pause}

    @property
    def queued_samples(self) -> int:
        """That waited for room at the last sync. It is 0 if any engine could have taken more."""
        queues = [self._progress[e].queued if e in self._progress else 0 for e in self._sampling.engines()]
        return min(queues, default=0) * len(queues)

    def _sync_when_wanted(self) -> None:
        """The flow may be waiting for a step that only the newcomer can generate."""
        while self._wanted.wait():
            self._wanted.clear()
            raise_any([self._supervisor.stopped])
            while self._has_begun:
                with suppress(ProcessLost):
                    self._sync()
                    break

    def _sync(self) -> None:
        with self._learners.turn() as learner, self._turns.of_the_engines():
            if not (engines := self._sampling.engines()):
                return  # their replacements will ask
            version = self._learners.version
            what = f"the sync of policy version {version}"
            _on_each(engines, what, "begin_update", self._drain)
            self._send(what, learner, engines, version)
            self._progress = self._progress | _on_each(engines, what, "finish_update", version)
            self._sampling.serve(engines)

    def _send(self, what: str, learner: WorkerGroup, engines: list[WorkerGroup], version: int) -> None:
        everyone, alarms = [learner, *engines], [engine.lost for engine in engines]
        was_connected, self._connected = self._connected == everyone, []
        try:
            if not was_connected:
                pairs = self._senders(what, learner, engines)
                learner.wait(what, [rank.connect.remote(handles) for rank, handles in pairs], alarms)
            learner.wait(what, learner.submit("send_weights", version), alarms)
        except WaitTimeout as hang:
            raise learner.give_up(str(hang)) from hang
        except RunError as failure:
            if not first_loss(everyone, self._supervisor.limits):  # or the failure is theirs
                self._supervisor.record_failure("a weight transfer", "engine", str(failure))
            raise_any([self._supervisor.stopped])
            raise ProcessLost(str(failure)) from failure
        self._connected = everyone

    def _senders(
        self, what: str, learner: WorkerGroup, engines: list[WorkerGroup]
    ) -> list[tuple[ActorHandle, list[ActorHandle]]]:
        """Each rank that sends, with its engines. NCCL cannot have two members on one GPU.

        So on shared GPUs nothing is broadcast: every rank gathers each tensor anyway, and hands it next door.
        A lone rank is next door to all, though Ray knows of no GPU for an actor that had a head start.
        """
        if not self._is_shared or len(learner.actors) == 1:
            return [(learner.actors[0], [engine.actors[0] for engine in engines])]
        beside: dict[Any, list[ActorHandle]] = {
            gpu: [] for gpu in learner.wait(what, learner.submit("location"))
        }
        for engine in engines:
            beside[engine.call(what, "location")].append(engine.actors[0])
        return list(zip(learner.actors, beside.values(), strict=True))


def _on_each(engines: list[WorkerGroup], what: str, method: str, argument: object) -> dict[WorkerGroup, Any]:
    calls = {engine: engine.submit(method, argument) for engine in engines}
    return {engine: engine.wait_or_replace(what, refs)[0] for engine, refs in calls.items()}
