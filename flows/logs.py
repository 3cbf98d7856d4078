"""Redacting log records before any handler sees them: the terminal's, a file's or Prefect's."""

import logging

from grpo_core.common.redaction import redact

_LOGGERS = ("grpo", "prefect.flow_runs", "prefect.task_runs", "prefect.engine")


def redact_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text, record.exc_info = redact(logging.Formatter().formatException(record.exc_info)), None
    return True
