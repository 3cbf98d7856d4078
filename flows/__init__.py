"""The Prefect flows and the `grpo` command."""

import os

# Prefect reads these when it is imported, and would otherwise report usage to its makers.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
