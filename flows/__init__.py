"""The Prefect flows and the `grpo` command."""

import logging
import os

from grpo_core.common.redaction import redact

# Prefect reads these when it is imported, and would otherwise report usage to its makers.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def _redact_record(record: logging.LogRecord) -> bool:
    """Before any handler sees it: the terminal's, a file's or Prefect's."""
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text, record.exc_info = redact(logging.Formatter().formatException(record.exc_info)), None
    return True


for _name in ("grpo", "prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_redact_record)
