"""vLLM's engine process, started before the process that will use it has imported vLLM.

Left to itself, vLLM is imported three times in a row: by its caller, by a process that inspects the model's
class, and by the engine process. Here one process is both of those, and imports while its parent does.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import cloudpickle

from grpo_core.common.errors import ProcessLost
from grpo_core.common.patching import patched


class EarlyProcess:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._jobs, theirs = context.Pipe()
        self._process: Any = context.Process(target=_serve, args=(theirs,), name="EngineCore")
        with closing(theirs):
            self._process.start()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For the processes that vLLM starts in this block. If it starts none, this one ends."""
        from vllm.model_executor.models import registry
        from vllm.v1.engine import utils

        usual_context = utils.get_mp_context

        def context() -> SimpleNamespace:
            usual_context()  # which sets the variable that tells the engine how to start its own workers
            return SimpleNamespace(Process=self._as_process)

        with (
            closing(self._jobs),
            patched(registry, "_run_in_subprocess", self._call),
            patched(utils, "get_mp_context", context),
        ):
            try:
                self._jobs.recv()
            except (EOFError, OSError) as error:
                raise ProcessLost("vLLM's engine process died; the log has its last words.") from error
            yield

    def _as_process(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> Any:
        self._process.start = partial(self._send, partial(target, **kwargs), is_last=True)
        return self._process

    def _call(self, job: Callable[[], Any]) -> Any:
        self._send(job, is_last=False)
        return self._jobs.recv()

    def _send(self, job: Callable[[], Any], is_last: bool) -> None:
        """With the variables that it would have inherited by now."""
        self._jobs.send((dict(os.environ), cloudpickle.dumps(job), is_last))


def _serve(jobs: Connection) -> None:
    # Its first call must come before any variable changes, or vLLM could no longer name this process.
    import_module("setproctitle").getproctitle()
    gc.disable()  # collecting would take a sixth of the time
    for module in ("vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"):
        import_module(module)
    gc.freeze()  # vLLM collects six times as it starts, and would walk through all of that each time
    gc.enable()
    import_module("vllm.plugins").load_general_plugins()
    if engine := _answer_until_the_last(jobs):
        engine()


def _answer_until_the_last(jobs: Connection) -> Callable[[], None] | None:
    """Returns that job, or None if the parent has no more."""
    with suppress(EOFError, ConnectionError):
        jobs.send("ready")
        while True:
            variables, pickled, is_last = jobs.recv()
            os.environ.update(variables)
            if is_last:
                return cloudpickle.loads(pickled)
            jobs.send(cloudpickle.loads(pickled)())
    return None
