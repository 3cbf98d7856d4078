"""`grpo view`: serves the page until Ctrl-C."""

import gc
import logging
import signal
from contextlib import suppress

from grpo_core.analysis.status import list_runs
from grpo_core.analysis.view.server import serving
from grpo_core.common.errors import InputError

logger = logging.getLogger("grpo")


def serve_view(folder: str, port: int) -> None:
    if not list_runs(folder):
        raise InputError(f"{folder} is not a run, and holds none. Name the output_dir of your runs.")
    with suppress(KeyboardInterrupt), serving(folder, port) as served:
        gc.freeze()  # or a collection would walk through all that is imported, while a page waits
        logger.info("Open this link. It holds the token, so keep it to yourself. Ctrl-C stops the view.")
        print(served.link, flush=True)
        signal.pause()
