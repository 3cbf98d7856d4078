"""The `grpo` command: its help, its exit status, and the call to a subcommand."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from difflib import get_close_matches
from importlib.metadata import version

from grpo_core.common.errors import GrpoError, InputError
from grpo_core.common.redaction import redact
from grpo_core.config.loading import shipped_recipes
from grpo_core.config.reference import flags_help
from grpo_flows.cli.commands import COMMANDS
from grpo_flows.cli.escapes import printable
from grpo_flows.cli.options import take_subject, with_dry_run_last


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
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    except Exception:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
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
        rest = with_dry_run_last(rest)
        subject = take_subject(rest)
        if subject is None and command.subject[:1].isalpha():
            raise InputError(f"{command.subject.split()[0].rstrip('.')} is missing. {_usage(name)}")
        command.run(subject, rest)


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
