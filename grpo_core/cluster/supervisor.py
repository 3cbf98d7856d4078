"""Keeping a run's actors alive. A group's first start and its replacement are the same code."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress

import ray
from ray.actor import ActorHandle

from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.health import FailureTracker, Heartbeat
from grpo_core.cluster.waiting import OutOfMemory, is_about_memory, raise_any
from grpo_core.common.errors import ProcessLost, RunError
from grpo_core.common.threads import in_background
from grpo_core.config.hardware import ClusterConfig

logger = logging.getLogger("grpo")

POLL_SECONDS = 0.02
CLOSE_SECONDS = 4


class Supervisor:
    def __init__(self, limits: ClusterConfig) -> None:
        self.limits = limits
        self.step = 0
        """The one to be trained next."""
        self.stopped: futures.Future[None] = futures.Future()
        """Only ever fails, and ends every wait with its error."""
        self.on_memory_failure: Callable[[str], bool] = lambda reason: False
        """Returns whether the run can go on in a leaner way."""
        self._failures, self._lock = FailureTracker(), threading.Lock()
        self._jobs: list[futures.Future] = []
        self.run("ray", self._watch_ray)

    def run(self, name: str, job: Callable[[], None]) -> None:
        """On a thread of its own. Its failure stops the run."""
        future = in_background(name, job)
        self.stop_on_failure_of(future)
        with self._lock:
            self._jobs = [*(other for other in self._jobs if not other.done()), future]

    def stop_on_failure_of(self, future: futures.Future) -> None:
        def on_done(_: futures.Future) -> None:
            if error := future.exception():
                self.stop(error)

        future.add_done_callback(on_done)

    def stop(self, error: BaseException) -> None:
        with suppress(futures.InvalidStateError):  # the first error stands
            self.stopped.set_exception(error)

    def pause(self, seconds: float = POLL_SECONDS) -> None:
        """Raises once the run has stopped."""
        futures.wait([self.stopped], seconds)
        raise_any([self.stopped])

    def record_failure(self, part: str, role: str, reason: str) -> None:
        raise_any([self.stopped])
        self._failures.add(part, role, self.step, reason)
        logger.warning("Step %d lost %s, and is recovering. %s", self.step, part, reason)

    def close(self) -> None:
        self.stop(RunError("The run has ended."))
        futures.wait(self._jobs, CLOSE_SECONDS)

    def _watch_ray(self) -> None:
        """Actors go on answering when Ray itself has died or frozen, but none could be replaced."""
        here, heartbeat = ray.get_runtime_context().get_node_id(), Heartbeat(self.limits.heartbeat_timeout)
        while True:
            nodes = in_background("ray nodes", ray.nodes)
            self.pause(heartbeat.interval)
            while not nodes.done() and not heartbeat.is_gone(answered=False):
                self.pause(heartbeat.interval)
            if not nodes.done() or nodes.exception():
                trouble = "Ray's head has stopped answering."
                break
            if not any(node["Alive"] and node["NodeID"] == here for node in nodes.result()):
                trouble = "Ray has died on this node."
                break
            heartbeat.is_gone(answered=True)
        logger.error(trouble)  # now, because Ray's client may end this process before the flow has unwound
        raise RunError(f"{trouble} The same command resumes the run.")


class WorkerManager:
    """Keeps one group of actors running, and replaces it when it is lost.

    `spawn_actors` makes the actors and `start` makes them ready for calls. `can_wait` says whether the run
    can go on while Ray has no hardware for them. `role` is "learner", "engine", "scorer" or "sampler".
    """

    def __init__(
        self,
        supervisor: Supervisor,
        role: str,
        spawn_actors: Callable[[], Sequence[ActorHandle]],
        start: Callable[[WorkerGroup], None],
        on_ready: Callable[[], None],
        can_wait: Callable[[], bool] = lambda: False,
        index: int | None = None,
    ) -> None:
        self._supervisor, self.role = supervisor, role
        self._name = f"the {role}" if index is None else f"{role} {index}"
        self._spawn, self._start, self._on_ready, self._can_wait = spawn_actors, start, on_ready, can_wait
        self._group: WorkerGroup | None = None
        self._newest: WorkerGroup | None = None  # which may still be starting
        self._is_excused = False

    def open(self) -> None:
        self._supervisor.run(self._name, self._keep_alive)

    @property
    def ready(self) -> WorkerGroup | None:
        group = self._group
        return group if group and not group.lost.done() else None

    def group(self) -> WorkerGroup:
        """Waits for a replacement if need be. Each stage of that has its own time limit."""
        raise_any([self._supervisor.stopped])
        while not (group := self.ready):
            self._supervisor.pause()
        return group

    def await_start(self) -> None:
        """Until it is ready, or the run has decided to go on without it."""
        while not (self.ready or self._is_excused):
            self._supervisor.pause()

    def dismiss(self) -> None:
        """Has the group replaced, through no fault of its own."""
        if group := self._newest:
            group.is_dismissed = True
            group.give_up("It was dismissed.")

    def _keep_alive(self) -> None:
        supervisor, is_replacement, since = self._supervisor, False, time.monotonic()
        while True:
            group = WorkerGroup(self._name, self._spawn(), supervisor.limits, supervisor.stopped)
            self._newest = group
            supervisor.run(f"{self._name} heartbeat", group.watch)
            try:
                self._bring_up(group)
                if is_replacement or self.role in ("learner", "engine"):  # the others take no time
                    verb = "Replaced" if is_replacement else "Started"
                    logger.info("%s %s in %.1f s.", verb, self._name, time.monotonic() - since)
                self._on_ready()
                futures.wait([supervisor.stopped, group.lost], return_when=futures.FIRST_COMPLETED)
                raise_any([supervisor.stopped, group.lost])
            except ProcessLost as loss:
                # Until Ray notices that a node is gone, it sends replacements there. That is no new fault.
                if group.is_placed.is_set() or not group.lost_its_node:
                    is_replacement, since = True, time.monotonic()
                    if not group.is_dismissed:
                        self._answer_for(str(loss))
            finally:
                group.give_up("It was dismissed.")

    def _answer_for(self, reason: str) -> None:
        is_planned = self.role in ("learner", "engine")
        if not (is_planned and is_about_memory(reason) and self._supervisor.on_memory_failure(reason)):
            self._supervisor.record_failure(self._name, self.role, reason)

    def _bring_up(self, group: WorkerGroup) -> None:
        limit = self._supervisor.limits.resource_timeout
        deadline = time.monotonic() + limit
        while not group.is_placed.is_set():
            self._supervisor.pause()
            raise_any([group.lost])
            if time.monotonic() > deadline:
                problem = f"Ray has found no place for {self._name} in {limit:g} s (--resource_timeout)."
                if not self._can_wait():
                    raise RunError(problem)
                logger.warning("%s Going on without it until then.", problem)
                deadline, self._is_excused = deadline + limit, True
        try:
            self._start(group)
        except OutOfMemory as error:
            raise group.give_up(error) from error
        self._group = group
