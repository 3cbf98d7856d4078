"""Every subcommand of `grpo`. Each imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from grpo_flows.cli import run_commands


@dataclass(frozen=True)
class Command:
    subject: str
    """The word before the flags. In brackets if it may be left out."""
    summary: str
    run: Callable[..., None]
    sections: Sequence[str] | None = None
    """The settings that `--help` lists; None is all of them."""
    options: Sequence[tuple[str, str]] = ()
    """The command's own flags, each with its help."""
    objective: str | None = None
    """`--help` leaves out the settings that it does not take."""


_DRY_RUN = ("--dry_run", "Make the checks of a start, show the first prompt, and stop.")


def _in_module(name: str) -> Callable[..., None]:
    return lambda subject, flags: import_module(f"grpo_flows.cli.{name}").command(subject, flags)


def _supervised(objective: str, summary: str) -> Command:
    run = partial(run_commands.supervised, objective)
    return Command("[RECIPE]", summary, run, options=[_DRY_RUN], objective=objective)


COMMANDS = {
    "train": Command(
        "[RECIPE]",
        "Train in output_dir/run_name, or resume the run that is there.",
        run_commands.train,
        options=[
            _DRY_RUN,
            ("--from RUN", "Branch from this run, with its settings under the recipe and flags."),
            ("--step N", "With --from: how many of its steps to keep."),
        ],
        objective="grpo",
    ),
    "sft": _supervised("sft", "Train on the assistant's turns of conversations, or on a teacher's logprobs."),
    "dpo": _supervised("dpo", "Train on pairs of a chosen and a rejected answer."),
    "distill": _supervised("distill", "Store a teacher's top-k logprobs of conversations, for `grpo sft`."),
    "resume": Command(
        "RUN",
        "Resume the run at this path or URL, with its stored settings.",
        run_commands.resume,
        options=[_DRY_RUN],
    ),
    "replay": Command(
        "RUN",
        "Train a new run from stored rollouts, with no engine.",
        run_commands.replay,
        ("run", "model", "loss", "optimizer", "checkpoints", "learners", "cluster", "tracking"),
        [
            ("--first_step N", "The first of RUN's steps to train on. Unset: 0."),
            ("--last_step N", "The last. Unset: the last that is stored."),
            ("--checkpoint N", "Start from RUN's weights after N steps. Unset: those before the first step."),
            ("--rescored NAME", "Train on this result of `grpo rescore`."),
        ],
    ),
    "plan": Command(
        "[RECIPE]",
        "Check the settings, and show the GPUs, memory and storage needed, with no GPU or network.",
        _in_module("plan"),
        options=[
            ("--json", "Print JSON."),
            ("--nodes N", "Warn if a cluster of this size is too small, or would have idle nodes."),
            ("--gpus_per_node N", "Unset: 8."),
            ("--gpu_gib NUMBER", "Warn if a process needs more than this of a GPU. Unset: 80."),
        ],
    ),
    "eval": Command(
        "MODEL [RECIPE]",
        "Measure pass@k of a model on dataset_mixer_eval_list.",
        run_commands.evaluate,
        (
            "run",
            "model",
            "data",
            "rewards",
            "tools",
            "sampling",
            "evaluation",
            "engines",
            "cluster",
            "tracking",
        ),
    ),
    "score": Command(
        "FILE", "Score the responses in a file.", _in_module("score"), ("rewards", "data", "model")
    ),
    "rescore": Command(
        "RUN",
        "Score a run's rollouts again under other rewards, and show what changed.",
        _in_module("rescore"),
        ("rewards", "filters", "cluster"),
        [("--name NAME", "The result goes in RUN/rescored/NAME. Unset: a hash of the rewards.")],
    ),
    "report": Command(
        "RUN...",
        "Write an HTML page that explains a run, or compares several.",
        _in_module("report"),
        (),
        [
            ("--output FILE", "Unset: RUN/report.html for one run, and ./report.html for a comparison."),
            ("--rescored NAME", "Compare with this result of `grpo rescore`."),
        ],
    ),
    "query": Command(
        "RUN... SQL",
        "Run SQL over the tables rollouts, eval and metrics.",
        _in_module("query"),
        (),
        [
            ("--format table|csv|jsonl", "The default, a table, stops at 200 rows and shortens long cells."),
            ("--rescored NAME", "Add this result of `grpo rescore` as the table rescored."),
        ],
    ),
    "export": Command(
        "RUN",
        "Write a checkpoint as a Hugging Face model, or rollouts as traces, SFT or DPO rows.",
        _in_module("export"),
        (),
        [
            ("--format model|adapter|traces|sft|dpo", "Unset: model. Traces are open-instruct's JSONL."),
            ("--step N", "model, adapter: the checkpoint. Unset: the newest."),
            ("--model_dtype float32|bfloat16", "model: the default is float32."),
            ("--overwrite", "model, adapter, sft, dpo: replace an export that is already there."),
            ("--output PATH", "traces: a folder. sft, dpo: a JSONL file. Unset: in RUN."),
            ("--rescored NAME", "traces, sft, dpo: take the rewards from this result of `grpo rescore`."),
            (
                "--min_reward NUMBER",
                "sft, dpo: the least reward of a chosen sample. For sft, the full score.",
            ),
        ],
    ),
    "import": Command(
        "TRACES",
        "Make a run from open-instruct's traces: their folder, or any one of their files.",
        _in_module("import_traces"),
        ("run", "model", "sampling", "rewards", "loss", "optimizer"),
    ),
    "serve": Command(
        "",
        "Run a Prefect server, a worker and the deployments, to start runs from the browser.",
        _in_module("serve"),
        (),
        [
            ("--host HOST", "Unset: loopback. Any other needs PREFECT_SERVER_API_AUTH_STRING=USER:PASSWORD."),
            ("--port PORT", "Unset: 4200."),
            ("--limit N", "Runs at a time. Unset: 1, since each takes this machine's GPUs."),
        ],
    ),
}
