"""The `grpo` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import version

from grpo_core.config.loading import REQUIRED_TO_TRAIN, load_config, load_for, shipped_recipes
from grpo_core.config.reference import flags_help
from grpo_core.errors import GrpoError, InputError
from grpo_flows.options import Options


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


def _in_module(name: str) -> Callable[..., None]:
    return lambda subject, flags: import_module(f"grpo_flows.{name}").command(subject, flags)


def _train(recipe: str | None, flags: list[str]) -> None:
    options = Options("train")
    options.add_argument("--from", dest="source")
    options.add_argument("--step", type=int)
    branch, flags = options.parse_known_args(flags)
    if branch.source is not None:
        from grpo_flows.launch import launch_branch

        launch_branch(branch.source, branch.step, recipe, flags)
        return
    if branch.step is not None:
        raise InputError("--step needs --from RUN: it says where to branch from that run.")
    config = load_config(recipe, flags, required=REQUIRED_TO_TRAIN)
    from grpo_flows.launch import launch_training

    launch_training(config)


def _supervised(objective: str, summary: str) -> Command:
    def run(recipe: str | None, flags: list[str]) -> None:
        config = load_for(objective, recipe, flags)
        from grpo_flows.launch import launch_training

        launch_training(config)

    return Command("[RECIPE]", summary, run, objective=objective)


def _resume(run: str, flags: list[str]) -> None:
    from grpo_core.store.folder import RunFolder

    folder = RunFolder(run)
    if "imported" in folder.require_record():
        raise InputError(f"{run} holds imported traces. To train on them, run `grpo replay`.")
    stored = folder.stored_config()
    if not stored.data.dataset_mixer_list and not folder.require_record().get("origin"):
        raise InputError(f"{run} holds an evaluation. To repeat it, run `grpo eval` again.")
    config = load_config(None, flags, base=stored)
    if config.run_url != stored.run_url:
        raise InputError("--run_name and --output_dir cannot be changed by `grpo resume`: RUN gives both.")
    from grpo_flows.launch import launch_training

    launch_training(config)


def _replay(run: str, flags: list[str]) -> None:
    options = Options("replay")
    for name in ("first_step", "last_step", "checkpoint"):
        options.add_argument(f"--{name}", type=int)
    options.add_argument("--rescored")
    choices, flags = options.parse_known_args(flags)
    from grpo_flows.launch import launch_replay

    launch_replay(run, flags, **vars(choices))


def _eval(model: str, flags: list[str]) -> None:
    recipe = _take_subject(flags)
    config = load_config(recipe, flags, overrides={"model_name_or_path": model})
    from grpo_flows.launch import launch_evaluation

    launch_evaluation(config)


def _score(file: str, flags: list[str]) -> None:
    from grpo_flows import score

    score.run(file, load_config(None, flags))


COMMANDS = {
    "train": Command(
        "[RECIPE]",
        "Train in output_dir/run_name, or resume the run that is there.",
        _train,
        options=[
            ("--from RUN", "Branch from this run, with its settings under the recipe and flags."),
            ("--step N", "With --from: how many of its steps to keep."),
        ],
        objective="grpo",
    ),
    "sft": _supervised("sft", "Train on the assistant's turns of conversations, or on a teacher's logprobs."),
    "dpo": _supervised("dpo", "Train on pairs of a chosen and a rejected answer."),
    "distill": _supervised("distill", "Store a teacher's top-k logprobs of conversations, for `grpo sft`."),
    "resume": Command("RUN", "Resume the run at this path or URL, with its stored settings.", _resume),
    "replay": Command(
        "RUN",
        "Train a new run from stored rollouts, with no engine.",
        _replay,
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
    "eval": Command("MODEL [RECIPE]", "Measure pass@k of a model on dataset_mixer_eval_list.", _eval),
    "score": Command("FILE", "Score the responses in a file.", _score, ("rewards", "data", "model")),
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


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 when done, 2 for a mistake in the settings or input, and otherwise 1."""
    logger, handler = logging.getLogger("grpo"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except GrpoError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def _dispatch(words: list[str]) -> None:
    name, *rest = words or ["--help"]
    if name in ("-h", "--help"):
        print(_overview())
    elif name == "--version":
        print(version("grpo-flow"))
    elif (command := COMMANDS.get(name)) is None:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, COMMANDS, n=1))
        raise InputError(f"There is no command {name!r}.{guess} The commands are {', '.join(COMMANDS)}.")
    elif {"-h", "--help"} & set(rest):
        options = "\n".join(f"  {flag}\n      {text}" for flag, text in command.options)
        parts = [_usage(name), command.summary, options, flags_help(command.sections, command.objective)]
        print("\n\n".join(filter(None, parts)))
    else:
        subject = _take_subject(rest)
        if subject is None and command.subject[:1].isalpha():
            raise InputError(f"{command.subject.split()[0].rstrip('.')} is missing. {_usage(name)}")
        command.run(subject, rest)


def _take_subject(words: list[str]) -> str | None:
    return words.pop(0) if words and not words[0].startswith("-") else None


def _usage(name: str) -> str:
    return " ".join(filter(None, ["Usage: grpo", name, COMMANDS[name].subject, "[--flag VALUE ...]"]))


def _overview() -> str:
    lines = [f"  {f'{name} {command.subject}':<21}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "Usage: grpo COMMAND [--flag VALUE ...]\n\nTrain language models with GRPO.\n",
            *lines,
            f"\nRECIPE is a YAML file, or one of: {', '.join(shipped_recipes())}.",
            "`grpo COMMAND --help` lists the flags.",
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
