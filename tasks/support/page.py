"""The artifacts on a run's page in Prefect. They are read from the run folder, on a thread of their own."""

import logging
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from importlib.resources import files
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from grpo_core.analysis.artifacts import Artifact, RunArtifacts
from grpo_core.common.threads import in_background
from grpo_core.config.naming import run_name
from grpo_core.run.setup import RunSetup

logger = logging.getLogger("grpo")

REFRESH_SECONDS = 15.0
LEAVE_SECONDS = 5.0


@contextmanager
def run_page(setup: RunSetup) -> Iterator[None]:
    """Each artifact is updated in place, so a long run has no more of them than a short one."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    page, ending = _Page(context.flow_run, setup), threading.Event()

    def refresh() -> None:
        is_last = False
        while not is_last:
            is_last = ending.is_set()
            try:
                page.refresh(is_live=not is_last)
            except Exception as error:
                logger.debug("The run's page was not refreshed: %r", error)
            ending.wait(REFRESH_SECONDS)

    refreshing = in_background("page", refresh)
    try:
        yield
    finally:
        ending.set()
        futures.wait([refreshing], LEAVE_SECONDS)


def is_made_up(name: str) -> bool:
    """Prefect does not record whether a name was typed. Its own, like `amber-fox`, come from coolname."""
    lists = (path for path in files("coolname.data").iterdir() if path.name.startswith("animal"))
    animals = {word for path in lists for word in path.read_text("utf-8").split()}
    words = name.split("-")
    return len(words) == 2 and words[1] in animals


class _Page:
    def __init__(self, flow_run: FlowRun, setup: RunSetup) -> None:
        self._flow_run_id = flow_run.id
        self._name = run_name(setup.config) if is_made_up(flow_run.name) else flow_run.name
        is_replay = bool(setup.origin and setup.origin.replay)
        self._artifacts = RunArtifacts(setup.folder, setup.total_steps, setup.config, is_replay)
        self._ids: dict[str | None, UUID] | None = None
        self._shown: set[Artifact] = set()

    def refresh(self, is_live: bool) -> None:
        with get_client(sync_client=True) as client:
            if self._ids is None:
                client.set_flow_run_name(self._flow_run_id, self._name)
                own = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[self._flow_run_id]))
                self._ids = {one.key: one.id for one in client.read_artifacts(artifact_filter=own)}
            artifacts = self._artifacts.current(is_live)
            for artifact in artifacts:
                content = {"data": artifact.data, "description": artifact.description}
                if artifact.key not in self._ids:
                    new = ArtifactCreate(
                        key=artifact.key, type=artifact.type, flow_run_id=self._flow_run_id, **content
                    )
                    self._ids[artifact.key] = client.create_artifact(new).id
                elif artifact not in self._shown:
                    client.update_artifact(self._ids[artifact.key], ArtifactUpdate(**content))
            self._shown = set(artifacts)
