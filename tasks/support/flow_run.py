"""Keeping the flow run's state in Prefect true: a stop is Cancelled, and only a death is Crashed."""

import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import State, StateType
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import Abort, TerminationSignal
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Running

from grpo_core.common.errors import RunStopped
from grpo_core.common.threads import in_background
from grpo_core.store.lease import StopRequest
from grpo_tasks.support.stopping import Stop

CHECK_SECONDS = 5.0
LEAVE_SECONDS = 5.0
MISSED_HEARTBEATS = 2.5
_VANISHED = "No heartbeat has come from the run's machine. Retry resumes it."


@contextmanager
def watched_flow_run(alert_block: str | None, stop: Stop) -> Iterator[None]:
    """All of it happens on another thread, so a server that is down holds nothing up."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    flow_run_id, ending = context.flow_run.id, threading.Event()
    cancelled: State | None = None

    def watch() -> None:
        alarms: list[UUID] | None = None
        while not ending.is_set():
            with suppress(Exception), get_client(sync_client=True) as client:
                state = _mended_state(client, flow_run_id)
                # Only a worker passes Cancel on, and after an outage of the server it no longer does.
                if state and (state.is_cancelling() or state.is_cancelled()) and not ending.is_set():
                    stop.ask(StopRequest("It was cancelled in Prefect.", now=True))
                if alarms is None:
                    alarms = _arm_crash_alarms(client, flow_run_id, alert_block)
            ending.wait(CHECK_SECONDS)
        with get_client(sync_client=True) as client:
            if cancelled:
                client.set_flow_run_state(flow_run_id, cancelled, force=True)
            else:
                _mended_state(client, flow_run_id)
            for alarm in alarms or []:
                client.delete_automation(alarm)

    watching = in_background("flow run", watch)
    try:
        with stop.as_error():
            yield
    except (RunStopped, KeyboardInterrupt, TerminationSignal) as error:
        is_sigterm = isinstance(error, TerminationSignal)
        if is_sigterm and context.flow_run.deployment_id:
            raise  # Its machine is being taken away, and its worker may start it again elsewhere.
        # Prefect would call the first a failure, and the others a crash. An Abort leaves the state to us.
        reason = "It was sent SIGTERM." if is_sigterm else str(error) or "It was interrupted with Ctrl-C."
        abort, cancelled = Abort(), Cancelled(message=reason)
        abort.state = cancelled  # type: ignore[attr-defined]
        raise abort from error
    finally:
        ending.set()
        futures.wait([watching], LEAVE_SECONDS)


def _mended_state(client: SyncPrefectClient, flow_run_id: UUID) -> State | None:
    state = client.read_flow_run(flow_run_id).state
    if state and state.is_crashed() and state.message == _VANISHED:  # it was the server that was away
        client.set_flow_run_state(flow_run_id, Running(), force=True)
    elif state and state.is_paused() and state.state_details.pause_timeout:
        # The UI's Suspend has a time limit, after which Prefect would fail a run that can still resume.
        details = state.state_details.model_copy(update={"pause_timeout": None, "transition_id": None})
        lasting: State = State(type=state.type, name=state.name, state_details=details)
        client.set_flow_run_state(flow_run_id, lasting, force=True)
    return state


def _arm_crash_alarms(client: SyncPrefectClient, flow_run_id: UUID, alert_block: str | None) -> list[UUID]:
    """By itself, Prefect would show a run whose machine has vanished as Running for ever, and tell nobody."""
    name, run = f"grpo-flow: crash of flow run {flow_run_id}", f"prefect.flow-run.{flow_run_id}"
    for left in client.read_automations_by_name(name):  # by the attempt before a Retry
        client.delete_automation(left.id)
    alarms: list[tuple[EventTrigger, Any]] = []
    if seconds := get_current_settings().flows.heartbeat_frequency:
        silence = EventTrigger(
            match={"prefect.resource.id": run},
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=MISSED_HEARTBEATS * seconds),
        )
        alarms.append((silence, ChangeFlowRunState(state=StateType.CRASHED, message=_VANISHED)))
    if alert_block:  # whether it is the alarm above or a worker that finds the run dead
        block_type, _, block_name = alert_block.partition("/")
        block_id = client.read_block_document_by_name(block_name, block_type, include_secrets=False).id
        crash = EventTrigger(
            match={"prefect.resource.id": run},
            expect={"prefect.flow-run.Crashed"},
            within=timedelta(seconds=10),  # at most one alert: a busy server may handle an event again
        )
        subject, body = "{{ flow_run.name }} has crashed", "Its process or machine died. Retry resumes it."
        alarms.append((crash, SendNotification(block_document_id=block_id, subject=subject, body=body)))
    armed = [
        client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[action]))
        for trigger, action in alarms
    ]
    # The first heartbeat went before there was anything to hear it.
    emit_event("prefect.flow-run.heartbeat", {"prefect.resource.id": run})
    return armed
