"""The Prefect flows, the `grpo` command, and the trainers for Python that `__all__` lists."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from grpo_core.common.errors import GrpoError
from grpo_core.common.redaction import redact

if TYPE_CHECKING:
    from grpo_flows.api.trained_run import TrainedRun
    from grpo_flows.api.trainers import DPOTrainer, GRPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "TrainedRun"]

# Prefect reads these when it is imported, and would otherwise report usage to its makers.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def _quieten_record(record: logging.LogRecord) -> bool:
    """Keeps Prefect's own chatter off a run's page, where the flow's last line says how it ended."""
    is_task, message = record.name == "prefect.task_runs", str(record.msg)
    is_last_word = message.startswith("Engine execution exited")  # under a worker; it names no flow
    if not (is_last_word or str(getattr(record, "flow_name", "")).startswith("grpo-")):
        return True
    is_expected = record.exc_info and isinstance(record.exc_info[1], GrpoError)  # its message says it all
    if is_expected or (is_task and message.startswith("Finished in state")):
        record.send_to_api = False  # train.log still has it
    return not (
        is_task and message.startswith("Crash detected!")
    )  # as it says of any task that is interrupted


def _redact_record(record: logging.LogRecord) -> bool:
    """Before any handler sees it: the terminal's, a file's or Prefect's."""
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text, record.exc_info = redact(logging.Formatter().formatException(record.exc_info)), None
    return True


for _name in ("grpo", "prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_quieten_record)
    logging.getLogger(_name).addFilter(_redact_record)


def __getattr__(name: str) -> Any:
    if name in __all__:  # Every command imports this package, and none of them needs these.
        return getattr(import_module("grpo_flows.api.trainers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
