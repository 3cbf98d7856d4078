"""What all flows share: a Prefect server, and a page on it that gets their messages but no secret."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, TerminationSignal
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL

from grpo_core.common.errors import RunStopped
from grpo_core.common.redaction import in_strings, redact
from grpo_core.config import RunConfig
from grpo_core.config.data import amounts_as_text
from grpo_core.run.preflight import check_outputs_last
from grpo_core.store.folder import RunFolder
from grpo_flows.cli.terminal import displayed
from grpo_flows.logs import logged
from grpo_flows.server.launcher import prefect_server
from grpo_tasks.prepare import SERVE_FOLDER, is_in_scratch_folder
from grpo_tasks.support.decorator import redacted_errors

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger("grpo")


class _Flow(Flow[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with nullcontext() if PREFECT_API_URL.value() else _private_server():
                return super().__call__(*args, **kwargs)
        except Abort as abort:  # in which `watched_flow_run` has carried a stop past Prefect
            if isinstance(abort.__cause__, TerminationSignal):
                signal.raise_signal(signal.SIGTERM)  # for the caller's own handler, as Prefect would have
            if isinstance(abort.__cause__, RunStopped | KeyboardInterrupt | TerminationSignal):
                raise abort.__cause__ from None
            raise

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server is told of a call. The flow itself gets them whole."""
        if overrides := parameters.get("overrides"):
            parameters = parameters | {"overrides": amounts_as_text(overrides)}
        return in_strings(super().serialize_parameters(parameters), redact)


def run_flow(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    return lambda function: _Flow(_on_its_page()(function), name=name, persist_result=False)


@contextmanager
def _private_server() -> Iterator[None]:
    """Left to itself, Prefect would start a temporary one, which has no password and may time out."""
    logger.setLevel(logging.INFO)
    with prefect_server() as wait_for_server:
        wait_for_server()
        yield


@contextmanager
def logged_under_a_worker(config: RunConfig) -> Iterator[None]:
    """A deployment's run has a process to itself, and no command that would keep its train.log."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        yield
        return
    check_outputs_last(config, is_in_scratch_folder())
    with logged(RunFolder.of(config)) as screens, displayed(screens[2]):
        yield


@contextmanager
def _on_its_page() -> Iterator[None]:
    """The core cannot import Prefect, so it writes to the plain `grpo` logger."""
    handler = APILogHandler()
    handler.addFilter(lambda record: FlowRunContext.get() is not None)  # a tracker's thread has no run
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    home = os.environ.get(SERVE_FOLDER)  # which is what relative paths mean under `grpo serve`
    try:
        with redacted_errors(), _forgetting_credentials(), chdir(home) if home else nullcontext():
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _forgetting_credentials() -> Iterator[None]:
    """Parameters typed into a deployment are on the server before we see them, and Retry needs them whole."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    public = in_strings(context.flow_run.parameters, redact)
    if holds_secret := public != context.flow_run.parameters:
        logger.warning(
            "This run's parameters hold a password or a key, which Prefect shows until the run finishes. "
            "Put such a link in a recipe file instead."
        )
    yield
    if holds_secret:
        with suppress(Exception):  # a server that is down must not fail a finished run
            context.client.update_flow_run(context.flow_run.id, parameters=public)
