"""SQL over stored runs, with DuckDB."""

import glob
import logging
import os
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
import duckdb.func
import pyarrow as pa

from grpo_core.analysis.remote_files import RemoteFiles
from grpo_core.analysis.stored_run import StoredRun, gaps_of, open_runs, rescores_of
from grpo_core.common.errors import InputError, RunError
from grpo_core.store.log import StepLog
from grpo_core.store.schema import SCHEMA

logger = logging.getLogger("grpo")

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or a table's name could mean one of the caller's variables
    "memory_limit": "1GiB",  # past it, sorts and joins spill to disk
    "threads": min(os.cpu_count() or 1, 8),  # each needs its share of that memory
}
_BATCH_ROWS = 2048


class RunReader:
    """The tables `rollouts`, `eval` and `metrics` of one or more runs, each a path or an fsspec URL.

    Every query sees the steps stored so far. `rescored` names a rescore to add as the table `rescored`.
    These have a row for each sample, while `segments` and `eval_segments` have all of an agent's segments.

        RunReader("output/my-run").query("SELECT step, avg(reward) FROM rollouts GROUP BY step")
    """

    def __init__(self, *runs: str | os.PathLike, rescored: str | None = None) -> None:
        if not runs:
            raise InputError("RunReader needs the path or URL of a run.")
        self._runs = open_runs(runs)
        self._rescores = rescores_of(self._runs, rescored) if rescored else []
        self._gaps = [(run, *gap) for run in self._runs + self._rescores for gap in gaps_of(run).items()]

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
        """`parameters` fill the `?` marks in `sql`."""
        with self._result(sql, parameters) as result:
            return result.read_all()

    def batches(self, sql: str, parameters: Sequence[Any] = ()) -> Generator[pa.RecordBatch, None, None]:
        """As `query`, for a result that may not fit in memory. One with no rows is one empty batch."""
        with self._result(sql, parameters) as result:
            yield next(result, pa.RecordBatch.from_pylist([], result.schema))
            yield from result

    @contextmanager
    def _result(self, sql: str, parameters: Sequence[Any]) -> Iterator[pa.RecordBatchReader]:
        with (
            tempfile.TemporaryDirectory(prefix="grpo-query-") as scratch,
            duckdb.connect(config=_SETTINGS | {"temp_directory": scratch}) as connection,
        ):
            try:
                connection.execute("SET enable_external_file_cache = false")
                with suppress(duckdb.InvalidInputException):  # Jupyter without ipywidgets has no bar.
                    connection.execute("SET enable_progress_bar = false")
                statements = connection.extract_statements(sql)
                if not statements:
                    raise InputError("The query is empty.")
                if any(statement.type == duckdb.StatementType.LOAD for statement in statements):
                    raise InputError("A query cannot install or load DuckDB extensions.")
                self._define_tables(connection, sql.lower())
                if (result := connection.sql(sql, params=list(parameters) or None)) is None:
                    raise InputError("The query must end in a statement that gives rows, such as SELECT.")
                yield result.to_arrow_reader(_BATCH_ROWS)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                kind = RunError if _is_about_storage(error) else InputError
                lacks_rescore = "name rescored does not exist" in str(error)
                reason = "The table rescored needs --rescored NAME." if lacks_rescore else error
                raise kind(f"The query failed. {reason}") from None

    def _define_tables(self, connection: duckdb.DuckDBPyConnection, sql: str) -> None:
        remote = RemoteFiles()
        connection.register_filesystem(remote)
        connection.register("_no_samples", SCHEMA.empty_table())
        arguments: Any = [duckdb.sqltype(name) for name in ("INTEGER", "INTEGER[]", "BOOLEAN")]
        text: Any = duckdb.sqltype("VARCHAR")
        connection.create_function("_decode", self._decode, arguments, text, type=duckdb.func.ARROW)

        logs = {
            "rollouts": [(run, run.log) for run in self._runs],
            "eval": [(run, run.folder.evaluations) for run in self._runs],
            "rescored": [(run, run.log) for run in self._rescores],
        }
        logs |= {"segments": logs["rollouts"], "eval_segments": logs["eval"]}
        # Listing a remote folder takes a while, so only the tables that are named are defined, if any is.
        named = [table for table in (*logs, "metrics") if table in sql] or [*logs, "metrics"]
        for run, table, gap in self._gaps:
            if table in named or (table == "rollouts" and "segments" in named):
                logger.warning("Warning: in %s, %s", run.folder.url, gap)
        for table, sources in logs.items():
            if table in named and sources:
                selects = [self._select(run, log, remote) for run, log in sources]
                rows = f"FROM ({' UNION ALL BY NAME '.join(selects)})"
                chosen = rows if table.endswith("segments") else f"{rows} WHERE is_final"
                connection.execute(f"CREATE VIEW {table} AS {chosen}")
        if "metrics" in named:
            tables = [(run.name, run.metrics()) for run in self._runs]
            labelled = [table.add_column(0, "run", pa.repeat(name, len(table))) for name, table in tables]
            connection.register("metrics", pa.concat_tables(labelled, promote_options="default"))

    def _select(self, run: StoredRun, log: StepLog, remote: RemoteFiles) -> str:
        """DuckDB computes no column that a query leaves out, so text is only decoded on request."""
        storage = run.folder.storage
        paths = [
            glob.escape(log.url(step)) if storage.is_local else remote.add(storage, log.name(step))
            for step in log.steps()
        ]
        # A run named `lr=1e-6` would otherwise gain a column `lr`.
        options = "hive_partitioning = false, union_by_name = true"  # older files lack the newer columns
        files = f"read_parquet([{', '.join(map(_literal, paths))}], {options})"
        index = [one.name for one in self._runs].index(run.name)
        text = f"_decode({index}, prompt_tokens, true) AS prompt, _decode({index}, response_tokens, false)"
        if not storage.exists("tokenizer/tokenizer.json"):
            text = "NULL::VARCHAR AS prompt, NULL::VARCHAR"
        source = f"(FROM _no_samples UNION ALL BY NAME FROM {files})" if paths else "_no_samples"
        columns = "* REPLACE (coalesce(segment_idx, 0) AS segment_idx, is_final IS NOT false AS is_final)"
        return f"SELECT {_literal(run.name)} AS run, {columns}, {text} AS response FROM {source}"

    def _decode(self, runs: pa.Array, tokens: pa.Array, keep_special: pa.Array) -> pa.Array:
        tokenizer, skip = self._runs[runs[0].as_py()].require_tokenizer(), not keep_special[0].as_py()
        rows = tokens.to_numpy(zero_copy_only=False)
        return pa.array([tokenizer.decode(row.tolist(), skip) for row in rows], pa.string())


def _literal(text: str) -> str:
    """A view cannot take parameters."""
    return "'" + text.replace("'", "''") + "'"


def _is_about_storage(error: Exception) -> bool:
    """While a result streams, Arrow passes on DuckDB's errors as text."""
    return any(sign in str(error) for sign in ("IO Error", "Out of Memory", ".parquet"))
