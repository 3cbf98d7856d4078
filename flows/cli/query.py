"""`grpo query`: SQL over stored runs."""

from collections.abc import Sequence
from contextlib import closing

from grpo_core.analysis.reader import RunReader
from grpo_flows.cli.options import Options
from grpo_flows.cli.tables import print_csv, print_jsonl, print_table

_PRINTERS = {"table": print_table, "csv": print_csv, "jsonl": print_jsonl}


def command(first_run: str, words: Sequence[str]) -> None:
    parser = Options("query")
    parser.add_argument("words", nargs="+", metavar="SQL")
    parser.add_argument("--format", choices=_PRINTERS, default="table")
    parser.add_argument("--rescored")
    options = parser.parse_intermixed_args(words)
    *other_runs, sql = options.words
    with closing(RunReader(first_run, *other_runs, rescored=options.rescored).batches(sql)) as batches:
        _PRINTERS[options.format](batches)
