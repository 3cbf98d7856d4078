"""The subcommands of `grpo`. A function's signature gives its flags, and its docstring their help.

Each imports what it needs when it runs, so that `--help` is quick and a mistake in the settings shows before
Prefect is loaded.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter, Token
from cyclopts.validators import Number

from grpo_core.common.errors import InputError
from grpo_core.config.loading import load_config, load_for
from grpo_core.config.recipes import shipped_recipes
from grpo_core.config.reference import flags_help
from grpo_flows.cli.starting import evaluate_model_or_run, resume_run, start, start_branch, start_training

app = App(
    name="grpo",
    help="Train language models with GRPO. `grpo COMMAND --help` lists a command's flags.\n\n"
    f"A RECIPE is a YAML file, or one of: {', '.join(shipped_recipes())}.",
    version=partial(version, "grpo-flow"),
    help_format="plaintext",
    end_of_options_delimiter="",
    default_parameter=Parameter(negative=(), allow_repeating=True, name_transform=str),
)
_SETTINGS_HELP: dict[str, Callable[[], str]] = {}


def _comes_first(_: type, word: str) -> None:
    if word.startswith("-"):
        raise ValueError("It is missing, or comes after the flags.")


def _integer(_: type, tokens: Sequence[Token]) -> int:
    """cyclopts would round 1.5."""
    return int(tokens[-1].value)


def _checkpoint(_: type, tokens: Sequence[Token]) -> int | str:
    return "best" if tokens[-1].value == "best" else int(tokens[-1].value)


# The words that are not the command's own flags. `load_config` reads them, as it does a recipe's settings.
Word = Annotated[str, Parameter(allow_leading_hyphen=True, show=False)]
Subject = Annotated[Word, Parameter(validator=_comes_first)]
DryRun = Annotated[bool, Parameter(help="Make the checks of a start, show the first prompt, and stop.")]
_INTEGER = Parameter(metavar="N", converter=_integer)
Count = Annotated[int | None, _INTEGER]
Checkpoint = Annotated[
    int | Literal["best"] | None, Parameter(metavar="N", converter=_checkpoint, show_choices=False)
]
Name = Annotated[str | None, Parameter(metavar="NAME")]
_POSITIVE = Parameter(validator=Number(gt=0, lt=10**6))
Gib = Annotated[float | None, _POSITIVE, Parameter(metavar="NUMBER")]


def run_command(words: list[str]) -> None:
    """Raises InputError for a mistake in the words."""
    for flag, value in pairwise(words):
        if flag in ("--dry_run", "--dry-run") and value.lower() in ("true", "false"):
            raise InputError(f"{flag} takes no value. Give it alone, or leave it out to start.")
    try:
        command, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False, verbose=False)
    except CycloptsError as error:
        raise InputError(
            f"{error} See `{' '.join(['grpo', *(error.command_chain or ())])} --help`."
        ) from None
    command(*bound.args, **bound.kwargs)
    if command == app.help_print and words and words[0] in _SETTINGS_HELP:
        print(_SETTINGS_HELP[words[0]]())


def _command(usage: str, sections: str | None = None, objective: str | None = None) -> Callable[..., Any]:
    """`--help` ends with the settings of `sections` (None is all of them) that `objective` takes."""
    name = usage.split()[0]
    _SETTINGS_HELP[name] = partial(flags_help, None if sections is None else sections.split(), objective)
    return app.command(
        name=name,
        usage=f"Usage: grpo {usage} [--flag VALUE ...]",
        version_flags=(),
        sort_key=len(_SETTINGS_HELP),
    )


def _recipe_and_flags(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    return (words[0], words[1:]) if words and not words[0].startswith("-") else (None, words)


@_command("train [RECIPE]", objective="grpo")
def train(
    *words: Word,
    dry_run: DryRun = False,
    source: Annotated[str | None, Parameter(name="--from", metavar="RUN")] = None,
    step: Count = None,
) -> None:
    """Train in output_dir/run_name, or resume the run that is there.

    Args:
        source: Branch from this run, with its settings under the recipe and flags.
        step: With --from: how many of its steps to keep.
    """
    if source is not None:
        start_branch(source, step, *_recipe_and_flags(words), dry_run)
    elif step is not None:
        raise InputError("--step needs --from RUN: it says where to branch from that run.")
    else:
        start_training(*_recipe_and_flags(words), dry_run)


@_command("sft [RECIPE]", objective="sft")
def sft(*words: Word, dry_run: DryRun = False) -> None:
    """Train on the assistant's turns of conversations, or on a teacher's logprobs."""
    start(load_for("sft", *_recipe_and_flags(words)), dry_run)


@_command("dpo [RECIPE]", objective="dpo")
def dpo(*words: Word, dry_run: DryRun = False) -> None:
    """Train on pairs of a chosen and a rejected answer."""
    start(load_for("dpo", *_recipe_and_flags(words)), dry_run)


@_command("distill [RECIPE]", objective="distill")
def distill(*words: Word, dry_run: DryRun = False) -> None:
    """Store a teacher's top-k logprobs of conversations, for `grpo sft`."""
    start(load_for("distill", *_recipe_and_flags(words)), dry_run)


@_command("resume RUN")
def resume(run: Subject, /, *flags: Word, dry_run: DryRun = False) -> None:
    """Resume the run at this path or URL, with its stored settings."""
    resume_run(run, flags, dry_run)


@_command("ls [FOLDER]", "")
def ls(folder: Annotated[str, Parameter(show=False)] = "output", /, *, json: bool = False) -> None:
    """List the runs in a folder, newest first. FOLDER is a path or URL. Unset: output.

    Args:
        json: Print JSON.
    """
    from grpo_core.analysis.status import list_runs
    from grpo_flows.cli.runs import show_runs

    show_runs(list_runs(folder), json)


@_command("status RUN", "")
def status(run: Subject, /, *, json: bool = False) -> None:
    """Show a run's state, step, scores, time left, size and warnings.

    Args:
        json: Print JSON.
    """
    from grpo_flows.cli.runs import show_status

    show_status(run, json)


@_command("stop RUN", "")
def stop(run: Subject, /, *, now: bool = False, no_wait: bool = False) -> None:
    """Stop a run after its present step, with a checkpoint, from any machine that can write its folder.

    Args:
        now: Do not finish the step. No stored step is lost.
        no_wait: Return once the run has been asked.
    """
    from grpo_flows.cli.runs import stop_run

    stop_run(run, now, wait=not no_wait)


@_command("clean RUN", "")
def clean(run: Subject, /, *, all: bool = False) -> None:
    """Delete a run's checkpoints, but for the newest and the best. Rollouts and models always stay.

    Args:
        all: Delete those two as well. A resume would then train on every stored step again.
    """
    from grpo_flows.cli.runs import clean_run

    clean_run(run, everything=all)


@_command("replay RUN", "run model loss optimizer checkpoints learners cluster tracking")
def replay(
    run: Subject,
    /,
    *flags: Word,
    first_step: Count = None,
    last_step: Count = None,
    checkpoint: Count = None,
    rescored: Name = None,
) -> None:
    """Train a new run from stored rollouts, with no engine.

    Args:
        first_step: The first of RUN's steps to train on. Unset: 0.
        last_step: The last. Unset: the last that is stored.
        checkpoint: Start from RUN's weights after N steps. Unset: those before the first step.
        rescored: Train on this result of `grpo rescore`.
    """
    from grpo_flows.cli.launch import launch_replay

    launch_replay(run, flags, first_step, last_step, checkpoint, rescored)


@_command("plan [RECIPE]")
def plan(
    *words: Word,
    json: bool = False,
    nodes: Annotated[Count, _POSITIVE] = None,
    gpus_per_node: Annotated[Count, _POSITIVE] = None,
    gpu_gib: Gib = None,
    gpu_name: Name = None,
    host_gib: Gib = None,
    disk_gib: Gib = None,
) -> None:
    """Check the settings, and show the layout, memory, disk and time of the run, with no GPU or network.

    Args:
        json: Print JSON.
        nodes: 1 is a machine of your own, and more are a cluster to join. Unset: as many as it needs.
        gpus_per_node: Unset: 8.
        gpu_gib: The free memory of each GPU. Unset: 80.
        gpu_name: Such as A100 or T4, for the time and the precision. Unset: H100.
        host_gib: The free memory of each node. Unset: enough.
        disk_gib: The free disk, for output_dir and the model together. Unset: enough.
    """
    from grpo_flows.cli.plan import NamedHardware, show_plan

    hardware = NamedHardware(nodes, gpus_per_node, gpu_gib, gpu_name, host_gib, disk_gib)
    show_plan(*_recipe_and_flags(words), hardware, as_json=json)


@_command("doctor [RECIPE]", "run model learners engines cluster")
def doctor(*words: Word) -> None:
    """Start a run's layout with a tiny random model, and check its GPUs, network and storage."""
    config = load_config(*_recipe_and_flags(words))
    from grpo_flows.cli.doctor import run_checks

    run_checks(config)


@_command("eval MODEL [RECIPE]", "run model data rewards tools sampling evaluation engines cluster tracking")
def evaluate(model: Subject, /, *words: Word, step: Checkpoint = None) -> None:
    """Measure pass@k of a model on dataset_mixer_eval_list. MODEL may be a run, which brings its settings.

    Args:
        step: For a run: the checkpoint after N steps, or `best`. Unset: its newest weights.
    """
    evaluate_model_or_run(model, step, *_recipe_and_flags(words))


@_command("score FILE [RECIPE]", "rewards data model")
def score(file: Subject, /, *words: Word) -> None:
    """Score the responses in a file."""
    from grpo_flows.cli import score
    from grpo_flows.cli.terminal import redacted_stderr

    with redacted_stderr():
        score.run(file, load_config(*_recipe_and_flags(words)))


@_command("rescore RUN", "rewards filters cluster")
def rescore(run: Subject, /, *flags: Word, name: Name = None) -> None:
    """Score a run's rollouts again under other rewards, and show what changed.

    Args:
        name: The result goes in RUN/rescored/NAME. Unset: a hash of the rewards.
    """
    from grpo_core.cluster import rescoring
    from grpo_flows.cli.rescore import show_changes
    from grpo_flows.cli.terminal import redacted_stderr

    with redacted_stderr():
        name = rescoring.rescore(run, flags, name)
    show_changes(run, name)


@_command("view [FOLDER]", "")
def view(
    folder: Annotated[str, Parameter(show=False)] = "output",
    /,
    *,
    port: Annotated[int, Parameter(metavar="PORT", validator=Number(gte=0, lt=2**16))] = 4300,
) -> None:
    """Read, search and compare the runs in a folder, or one run, in the browser.

    Args:
        port: It listens only on this machine. 0 takes any free port.
    """
    from grpo_flows.cli.view import serve_view

    serve_view(folder, port)


@_command("report RUN...", "")
def report(
    run: Subject,
    /,
    *others: Annotated[str, Parameter(show=False)],
    output: Annotated[str | None, Parameter(metavar="FILE")] = None,
    rescored: Name = None,
) -> None:
    """Write an HTML page that explains a run, or compares several.

    Args:
        output: Unset: RUN/report.html for one run, and ./report.html for a comparison.
        rescored: Compare with this result of `grpo rescore`.
    """
    from grpo_core.analysis.report import write_report

    print(write_report(run, *others, output=output, rescored=rescored))


@_command("query RUN... SQL", "")
def query(
    run: Subject, /, *words: Word, format: Literal["table", "csv", "jsonl"] = "table", rescored: Name = None
) -> None:
    """Run SQL over the tables rollouts, eval and metrics.

    Args:
        format: A table stops at 200 rows and shortens long cells.
        rescored: Add this result of `grpo rescore` as the table rescored.
    """
    from grpo_core.analysis.reader import RunReader
    from grpo_flows.cli.tables import PRINTERS

    # SQL may begin with the two hyphens of a comment.
    if unknown := [word for word in words if word.startswith("-") and len(word.split()) == 1]:
        raise InputError(f"Unknown option: {unknown[0]}. See `grpo query --help`.")
    if not words:
        raise InputError("SQL is missing. See `grpo query --help`.")
    *others, sql = words
    with closing(RunReader(run, *others, rescored=rescored).batches(sql)) as batches:
        PRINTERS[format](batches)


@_command("export RUN", "")
def export(
    run: Subject,
    /,
    *,
    format: Literal["model", "adapter", "traces", "sft", "dpo"] = "model",
    step: Checkpoint = None,
    model_dtype: Literal["float32", "bfloat16"] | None = None,
    overwrite: bool = False,
    output: Annotated[str | None, Parameter(metavar="PATH")] = None,
    rescored: Name = None,
    min_reward: Annotated[float | None, Parameter(metavar="NUMBER")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model, or rollouts as traces, SFT or DPO rows.

    Args:
        format: Traces are open-instruct's JSONL.
        step: For model and adapter: the checkpoint after N steps, or `best`. Unset: the newest.
        model_dtype: For model. Unset: float32.
        overwrite: For all but traces: replace an export that is already there.
        output: For traces, a folder. For sft and dpo, a JSONL file. Unset: in RUN.
        rescored: For traces, sft and dpo: take the rewards from this result of `grpo rescore`.
        min_reward: For sft and dpo: the least reward of a chosen sample. For sft, unset is the full score.
    """
    from grpo_flows.cli.export import check_flags, export_checkpoint, export_rollouts

    check_flags(format, step=step, model_dtype=model_dtype, overwrite=overwrite or None)
    check_flags(format, output=output, rescored=rescored, min_reward=min_reward)
    if format == "model" or format == "adapter":
        print(export_checkpoint(run, step, model_dtype or "float32", format == "adapter", overwrite))
    else:
        print(export_rollouts(run, format, output, rescored, min_reward, overwrite))


@_command("import TRACES", "run model sampling rewards loss optimizer")
def import_traces(traces: Subject, /, *flags: Word) -> None:
    """Make a run from open-instruct's traces: their folder, or any one of their files."""
    from grpo_flows.cli.importing import import_run

    print(import_run(traces, flags))


@_command("serve", "")
def serve(
    *,
    host: Annotated[str, Parameter(metavar="HOST")] = "127.0.0.1",
    port: Annotated[int, Parameter(metavar="PORT", validator=Number(gt=0, lt=2**16))] = 4200,
    limit: Annotated[int, _INTEGER, _POSITIVE] = 1,
) -> None:
    """Run a Prefect server, a worker and the deployments, to start runs from the browser.

    Args:
        host: Any but loopback needs PREFECT_SERVER_API_AUTH_STRING=USER:PASSWORD.
        port: The port of the UI and the API.
        limit: How many runs go at a time. Each takes this machine's GPUs.
    """
    from grpo_flows.cli.serve import serve

    serve(host, port, limit)
