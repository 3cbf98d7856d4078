"""The checks of `grpo doctor`: a rehearsal on a run's real actors, with each result held to a known one."""

import os
import shutil
import socket
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import ray
from numpy.typing import NDArray

from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.actors import LearnerActor
from grpo_core.cluster.choosing import connect_and_choose
from grpo_core.cluster.learners import Learners
from grpo_core.cluster.placement import Placement, rank_order, reserve
from grpo_core.cluster.planner import Planner
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.supervisor import Supervisor, WorkerManager
from grpo_core.cluster.turns import Turns
from grpo_core.cluster.waiting import wait_for
from grpo_core.cluster.workers import workers_on
from grpo_core.common.errors import GrpoError, InputError, RunError
from grpo_core.common.janitor import Janitor
from grpo_core.config import RunConfig
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.layouts import check_layout
from grpo_core.run.claim import claim_run
from grpo_core.run.preflight import check_outputs_last
from grpo_core.run.rehearsal import (
    as_planned,
    exported_weights,
    one_rank_config,
    rehearsal_config,
    with_short_waits,
    write_tiny_model,
)
from grpo_core.run.setup import check_run, output_dir_errors
from grpo_core.sampling.sampler import SamplingRound
from grpo_core.store.folder import RunFolder
from grpo_core.store.storage import Storage

# Each is by the precision of compute, and several times what its rounding alone gives.
LOGPROB_LIMIT = {"float32": 0.01, "bfloat16": 0.5}  # nats, at the worst token
NORM_LIMIT = {"float32": 0.001, "bfloat16": 0.03}  # of the gradient, relative
LEAST_COSINE = {"float32": 0.99, "bfloat16": 0.9}  # of the update, in which a small gradient's sign may flip


class Doctor:
    """Each check needs those before it. Closing `stack` ends and removes all that they made."""

    def __init__(self, config: RunConfig, stack: ExitStack) -> None:
        if not config.objective.trains:
            raise InputError(f"grpo doctor checks training, and this is {config.objective.title}.")
        check_outputs_last(config, under_worker=False)
        self._config, self._stack = with_short_waits(config), stack
        self._name = f"doctor-{uuid.uuid4().hex[:8]}"

    def checks(self) -> dict[str, Callable[[], str]]:
        """Each returns what it found, or raises a GrpoError that gives the cause."""
        has_engines = self._config.objective.samples
        return {
            "storage": self.check_storage,
            "layout": self.check_layout,
            "nodes": self.check_nodes,
            "collectives": self.check_collectives,
            "start": self.check_start,
            **({"logprobs": self.check_logprobs} if has_engines else {}),
            "gradient": self.check_gradient,
            **({"weight sync": self.check_sync} if has_engines else {}),
            "checkpoint": self.check_checkpoint,
        }

    def check_storage(self) -> str:
        folder = RunFolder.of(self._config.with_settings({"run_name": self._name}))
        with output_dir_errors(folder):
            output_dir = Storage(self._config.run.output_dir)
            for parent in reversed(Path(folder.url).parents) if output_dir.is_local else ():
                if not parent.exists():
                    self._stack.callback(_remove_if_empty, parent)
            self._stack.callback(_remove, output_dir, self._name)
            output_dir.create(trial := f"{self._name}/trial", b"")
            output_dir.remove(trial)
        return f"{output_dir.url} can be written"

    def check_layout(self) -> str:
        config, stack = self._config, self._stack
        shape, with_engines = shape_at_hand(config.model), config.objective.samples
        check_layout(config, shape, with_engines)
        split = stack.enter_context(connect_and_choose(config, shape, with_engines))
        config = as_planned(split, shape)
        # Not under TMPDIR, which other nodes may lack.
        self._scratch = Path(stack.enter_context(closing(Janitor("grpo-doctor-", "/tmp"))).folder)
        write_tiny_model(self._scratch / "model", config)
        with patch.dict(os.environ, XDG_CACHE_HOME=str(self._scratch)):
            setup = check_run(rehearsal_config(config, self._scratch / "model", self._name))
        self._setup, _ = stack.enter_context(claim_run(setup))
        self._placement = stack.enter_context(reserve(setup.config, setup.inputs.shape, with_engines))
        guessed = "; the model is not on this machine, so its own layout may differ"
        return str(split.plan or split.layout) + guessed * bool(config.model.model_name_or_path and not shape)

    def check_nodes(self) -> str:
        files = {path.name: path.read_bytes() for path in (self._scratch / "model").iterdir()}
        self._stack.callback(self._clear_nodes)
        nodes = set(self._on_each_node(_visit, self._scratch, files, self._setup.folder))
        return f"{len(nodes)} node(s) can run grpo-flow and read output_dir"

    def check_collectives(self) -> str:
        setup, placement, speeds = self._setup, self._placement, []

        def spawn_ranks() -> list[Any]:
            on_gpu = placement.plan.layout.on_gpu
            return [spawn(_BareRank, options, setup.config, on_gpu) for options in placement.learners]

        def exchange(group: WorkerGroup) -> None:
            what = "the learners' collectives"
            ranks = [group.actors[i] for i in rank_order(group.wait(what, group.submit("location")))]
            (address,) = group.wait(what, [ranks[0].host_rendezvous.remote()])
            calls = [one.exchange.remote(rank, len(ranks), address) for rank, one in enumerate(ranks)]
            speeds.extend(group.wait(what, calls))

        with closing(Supervisor(setup.config.cluster)) as supervisor:
            manager = WorkerManager(supervisor, "learner", spawn_ranks, exchange, lambda: None)
            manager.open()
            manager.await_start()
        if len(speeds) == 1:
            return "exact, but there is only one rank"
        return f"exact on {len(speeds)} ranks, which all-reduce {min(speeds) / 1e9:.2g} GB a second"

    def check_start(self) -> str:
        self._running = self._stack.enter_context(ExitStack())
        self._one_rank = self._open_one_rank()
        self.workers = self._running.enter_context(workers_on(self._setup, self._placement))
        self._metrics: list[dict[str, float]] = []  # of each step
        self._first_weights = self._weights_of(self.workers.learners)
        return f"{len(self._placement.learners)} learner(s) and {len(self._placement.engines)} engine(s)"

    def check_logprobs(self) -> str:
        """If they are awake, the engines have the weights that they read for themselves."""
        if self._setup.config.engines.vllm_enable_sleep_mode:
            self.workers.weights.sync()
        else:
            self.workers.sampling.serve(self.workers.sampling.engines())
        return self._compare_logprobs("With the same weights")

    def check_gradient(self) -> str:
        """Of the first step. AdamW's first update is the gradient's sign, so it shows the direction."""
        metrics = self._metrics[0] if self._metrics else self._train()
        norm, expected = metrics["optim/grad_norm"], self._one_rank.train(0)["optim/grad_norm"]
        update = self._weights_of(self.workers.learners) - self._first_weights
        expected_update = self._weights_of(self._one_rank) - self._first_weights
        error = abs(norm / expected - 1)
        cosine = update @ expected_update / (np.linalg.norm(update) * np.linalg.norm(expected_update))
        found = (
            f"its norm is {error:.2%} from one CPU rank's, and their updates have a cosine of {cosine:.3f}"
        )
        dtype = self._placement.plan.dtype
        if not (error <= NORM_LIMIT[dtype] and cosine >= LEAST_COSINE[dtype]):
            raise RunError(
                f"The gradient is wrong: {found}. The limits are {NORM_LIMIT[dtype]:.1%} and "
                f"{LEAST_COSINE[dtype]}."
            )
        return found

    def check_sync(self) -> str:
        self.workers.weights.sync()
        transport = self._placement.plan.layout.transport
        return f"by {transport}; {self._compare_logprobs(f'After an update was sent by {transport}')}"

    def check_checkpoint(self) -> str:
        """New ranks read it, as those of a resumed run would."""
        learners, folder = self.workers.learners, self._setup.folder
        learners.checkpoint(version := learners.version, wait=True)
        saved = self._weights_of(learners)
        self._running.close()
        config = self._setup.config.with_settings({"compile_model": False})
        resumed = self._open_learners(replace(self._placement, config=config), version)
        resumed.manager.await_start()
        if resumed.version != version:
            damage = folder.checkpoints.damage(version) or "some node does not see it as it was written"
            raise RunError(f"New ranks could not use the checkpoint: {damage}.")
        if not np.array_equal(self._weights_of(resumed), saved):
            raise RunError("New ranks read other weights from the checkpoint than were saved.")
        return "written to output_dir, and read back exactly by new ranks"

    def _train(self) -> dict[str, float]:
        sampling, step = self.workers.sampling, self.workers.learners.version
        if self._setup.objective.generates:
            sampling.advance(step, 0)
            sampling.filter(SamplingRound(step, 0))
            sampling.give_way()
        else:
            self._setup.objective.load_batch(step, self.workers)
        self._metrics.append(self.workers.learners.train(step))
        return self._metrics[-1]

    def _compare_logprobs(self, when: str) -> str:
        """Every engine samples a part of the step, so the worst token shows a fault in any one."""
        gap = self._train()["debug/vllm_vs_local_logprob_diff_max"]
        if not gap <= (limit := LOGPROB_LIMIT[self._placement.plan.dtype]):
            raise RunError(
                f"{when}, an engine's logprobs are up to {gap:.2g} from the learner's. The limit is {limit}."
            )
        return f"the engines' logprobs are within {gap:.2g} of the learner's"

    def _open_one_rank(self) -> Learners:
        config = one_rank_config(self._setup.config)
        with reserve(config, self._setup.inputs.shape, with_engines=False) as placement:
            return self._open_learners(replace(placement, learners=[placement.beside_driver]), 0)

    def _open_learners(self, placement: Placement, version: int) -> Learners:
        """With no engines beside them."""
        supervisor = self._running.enter_context(closing(Supervisor(placement.config.cluster)))
        turns = Turns(planner := Planner(lambda _: placement.plan), drain=False)
        turns.engines = list
        setup = replace(self._setup, stored_steps=version)
        learners = Learners(setup, placement, planner, turns, supervisor, lambda: None)
        learners.manager.open()
        return learners

    def _weights_of(self, learners: Learners) -> NDArray[np.float64]:
        learners.export(learners.version, "model")
        return exported_weights(self._setup.folder)

    def _on_each_node(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Once in the place of each learner and engine, so a node may get several calls."""
        task, places = ray.remote(function), self._placement.learners + self._placement.engines
        calls = [task.options(**place | {"num_cpus": 0, "num_gpus": 0}).remote(*args) for place in places]
        return wait_for("a call on each node", calls, self._config.cluster.task_timeout)

    def _clear_nodes(self) -> None:
        with suppress(GrpoError):  # a node's fault has been reported already
            self._on_each_node(_clear, self._scratch)


class _BareRank(LearnerActor):
    """A learner's process with no model, in which a fault of the network can be taken for nothing else."""

    def exchange(self, rank: int, world_size: int, address: tuple[str, int]) -> float:
        import torch

        from grpo_core.learner.learner import join_ranks
        from grpo_core.weights.collectives import check_collectives

        device = torch.device(self._device)
        join_ranks(address, rank, world_size, device, self._timeout)
        return check_collectives(device)


def _visit(scratch: Path, files: dict[str, bytes], folder: RunFolder) -> str:
    """Gives the node the model, at the path that it has on the driver's. Returns the node's id."""
    with suppress(FileExistsError):
        scratch.mkdir(0o700)
        (scratch / "model").mkdir()
        for name, content in files.items():
            (scratch / "model" / name).write_bytes(content)
    if not folder.storage.exists("run.json"):
        raise RunError(f"The node {socket.gethostname()} cannot see {folder.url}.")
    return ray.get_runtime_context().get_node_id()


def _clear(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)


def _remove(storage: Storage, name: str) -> None:
    with suppress(GrpoError, OSError):  # the storage's own check reports that
        storage.remove(name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
