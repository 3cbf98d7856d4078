"""`grpo report`: one HTML page about a run, or comparing several."""

from collections.abc import Sequence

from grpo_core.analysis.report import write_report
from grpo_flows.cli.options import Options


def command(first_run: str, words: Sequence[str]) -> None:
    parser = Options("report")
    parser.add_argument("other_runs", nargs="*")
    parser.add_argument("--output")
    parser.add_argument("--rescored")
    options = parser.parse_intermixed_args(words)
    print(write_report(first_run, *options.other_runs, output=options.output, rescored=options.rescored))
