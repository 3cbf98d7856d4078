"""`grpo import`: makes a run from traces, and shows the settings that it had to infer."""

import logging
from collections.abc import Sequence

from grpo_core.analysis.importing import INFERRED, import_traces

logger = logging.getLogger("grpo")


def import_run(traces: str, flags: Sequence[str]) -> str:
    folder = import_traces(traces, flags)
    settings = folder.stored_config().flat()
    logger.info("Traces hold no settings. A flag corrects any that is wrong, such as these:")
    logger.info("\n".join(f"  --{name} {settings[name]}" for name in INFERRED))
    logger.info("%d steps are in:", len(folder.rollouts.steps()))
    return folder.url
