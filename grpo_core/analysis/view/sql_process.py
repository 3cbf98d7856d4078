"""Runs one query of an index. As a program, it does so in a process that can be ended at any moment.

DuckDB looks for an interrupt only between batches of rows, and a costly pattern can take minutes over one.
The program imports nothing of this project, so that it starts quickly.
"""

import json
import os
import signal
import sys
from functools import cache
from typing import Any

import duckdb

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "1GiB",
    "threads": min(os.cpu_count() or 1, 8),
    "temp_directory": "",  # by default it would spill into the working directory
    "enable_external_file_cache": False,
}


@cache
def _database() -> duckdb.DuckDBPyConnection:
    """One for all queries, so that they share its memory."""
    return duckdb.connect(config=_SETTINGS)


def rows_of(sql: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    with _database().cursor() as connection:
        result = connection.execute("SET enable_progress_bar = false").execute(sql, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


if __name__ == "__main__":
    signal.alarm(int(sys.argv[1]))  # which ends it even if the server has died
    try:
        json.dump({"rows": rows_of(*json.load(sys.stdin))}, sys.stdout)
    except duckdb.InvalidInputException as error:
        json.dump({"invalid": str(error)}, sys.stdout)
