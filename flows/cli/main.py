"""The `grpo` command: how errors are shown, and its exit status."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from grpo_core.common.errors import GrpoError, InputError, RunStopped
from grpo_core.common.redaction import redact
from grpo_flows.cli.commands import run_command
from grpo_flows.cli.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 when done or asked to stop, 2 for a mistake in settings or input, and else 1."""
    gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the time to import torch
    atexit.register(gc.freeze)  # and the last collections would take a fifth of the time of `grpo ls`
    logger, handler = logging.getLogger("grpo"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        run_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except RunStopped as stop:
        print(printable(f"Stopped. {stop}\nThe same command resumes the run."), file=sys.stderr)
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
