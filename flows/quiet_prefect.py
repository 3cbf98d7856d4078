"""Prefect's own command, less one traceback that its server logs at nearly every poll of a worker.

In Prefect 3.7, two of the server's background tasks race for SQLite's write lock, and the loser is run again.
"""

import logging
import runpy


def is_worth_logging(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "database is locked" in str(record.exc_info[1]))


if __name__ == "__main__":
    # It logs only failures of tasks that will run again. One that is out of tries goes to another logger.
    logging.getLogger("docket.dependencies").addFilter(is_worth_logging)
    runpy.run_module("prefect", run_name="__main__", alter_sys=True)
