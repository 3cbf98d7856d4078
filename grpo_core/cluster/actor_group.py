"""Actors that live and die together: the ranks of the learner, or any other actor by itself.

If one dies, any wait raises ProcessLost: the group is replaced and the task is tried again. If a call hangs,
or torch or a device fails in it, `wait_or_replace` does the same, while `wait` leaves that to its caller.
Any other error would only happen again, and stops the run.
"""

import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

import ray
from ray.actor import ActorHandle

from grpo_core.cluster.health import Heartbeat
from grpo_core.cluster.waiting import ActorDied, DeviceError, NodeLost, WaitTimeout, explained, wait_for
from grpo_core.common.errors import ProcessLost
from grpo_core.config.hardware import ClusterConfig


class WorkerGroup:
    def __init__(
        self, name: str, actors: Sequence[ActorHandle], limits: ClusterConfig, stopped: futures.Future
    ) -> None:
        self.name, self.actors, self._limits, self._stopped = name, actors, limits, stopped
        self.lost: futures.Future[None] = futures.Future()
        """Only ever fails."""
        self.is_placed, self.lost_its_node, self.is_dismissed = threading.Event(), False, False

    def submit(self, method: str, *args: Any) -> list[ray.ObjectRef]:
        return [getattr(actor, method).remote(*args) for actor in self.actors]

    def call(self, what: str, method: str, *args: Any) -> Any:
        """On every actor; returns the first one's result."""
        return self.wait(what, self.submit(method, *args))[0]

    def wait(self, what: str, refs: Sequence[ray.ObjectRef], alarms: Sequence[futures.Future] = ()) -> list:
        """For work that depends on others, and so is not held against this group unless it dies."""
        try:
            return wait_for(what, refs, self._limits.task_timeout, [self._stopped, self.lost, *alarms])
        except ActorDied as death:
            raise self.give_up(death) from death

    def wait_or_replace(self, what: str, refs: Sequence[ray.ObjectRef]) -> list:
        """For work that is this group's alone: a hang or a fault has it replaced."""
        try:
            return self.wait(what, refs)
        except (ProcessLost, DeviceError, WaitTimeout) as failure:
            raise self.give_up(failure) from failure

    def give_up(self, reason: str | Exception) -> ProcessLost:
        self.lost_its_node |= isinstance(reason, NodeLost) and not self.lost.done()
        with suppress(futures.InvalidStateError):  # the first reason stands
            self.lost.set_exception(ProcessLost(str(reason)))
        return ProcessLost(str(self.lost.exception()))

    def watch(self) -> None:
        """Pings the actors until the group is lost, and then kills them. Ray kills their children."""
        actors, timeout = self.actors, self._limits.heartbeat_timeout
        heartbeats, pings = [Heartbeat(timeout) for _ in actors], list(map(self._ping, actors))
        placed = [False] * len(actors)  # an actor that waits for a GPU cannot answer yet
        while not futures.wait([self.lost], heartbeats[0].interval if all(placed) else 0.05).done:
            was_placed = all(placed)
            for index, ping in enumerate(pings):
                if answered := ping.done():
                    if error := ping.exception():
                        self.give_up(explained(error, "the run"))
                        break
                    placed[index], pings[index] = True, self._ping(actors[index])
                if was_placed and heartbeats[index].is_gone(answered):
                    self.give_up(f"A process did not answer for {timeout:g} s (--heartbeat_timeout).")
            if all(placed):
                self.is_placed.set()
        for actor in actors:
            ray.kill(actor)

    def _ping(self, actor: ActorHandle) -> futures.Future:
        ping = actor.ping.options(concurrency_group="heartbeat")
        return ping.remote(self._limits.heartbeat_timeout).future()


def first_loss(groups: Sequence[WorkerGroup], limits: ClusterConfig) -> BaseException | None:
    """After a failed collective. Its members can see that one of them has died before our pings do."""
    seconds = 2.5 * Heartbeat(limits.heartbeat_timeout).interval
    lost, _ = futures.wait([group.lost for group in groups], seconds, futures.FIRST_COMPLETED)
    return next((loss.exception() for loss in lost), None)
