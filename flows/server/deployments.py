"""What `grpo serve` keeps on its server: the pool, the deployments, and the states of its worker's runs."""

import pkgutil
from contextlib import suppress
from importlib.resources import files

import psutil
import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.states import Cancelled, Crashed
from prefect.workers.process import ProcessWorker

POOL, WORKER = "grpo", "grpo serve"


def deploy(client: SyncPrefectClient) -> None:
    """Those of prefect.yaml. Unlike `prefect deploy`, it keeps the defaults and schedules saved on them."""
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    for listed in yaml.safe_load((files("grpo_recipes") / "deployments/prefect.yaml").read_text())[
        "deployments"
    ]:
        flow = pkgutil.resolve_name(listed["entrypoint"])
        # All that another release may change.
        code = {
            "entrypoint": listed["entrypoint"].replace(":", "."),  # a module, with no files to fetch
            "parameter_openapi_schema": flow.parameters.model_dump_for_openapi(),
        }
        try:
            saved = client.read_deployment_by_name(f"{flow.name}/{listed['name']}")
        except ObjectNotFound:
            client.create_deployment(
                client.create_flow(flow),
                listed["name"],
                description=listed["description"],
                parameters=listed.get("parameters"),
                work_pool_name=POOL,
                enforce_parameter_schema=True,
                **code,
            )
        else:
            client.update_deployment(saved.id, DeploymentUpdate(**code))


def end_orphaned_runs(client: SyncPrefectClient) -> None:
    """With the worker gone, nothing would ever end its runs, and only a run that has ended offers Retry."""
    unfinished = filters.FlowRunFilterStateType(
        any_=[StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
    )
    alive = {
        (one.info["environ"] or {}).get("PREFECT__FLOW_RUN_ID") for one in psutil.process_iter(["environ"])
    }
    for run in client.read_flow_runs(
        flow_run_filter=filters.FlowRunFilter(state=filters.FlowRunFilterState(type=unfinished))
    ):
        if run.labels.get("prefect.worker.name") == WORKER and str(run.id) not in alive:
            ended = Cancelled if run.state_type == StateType.CANCELLING else Crashed
            client.set_flow_run_state(
                run.id, ended(message="`grpo serve` stopped. Retry resumes it."), force=True
            )
