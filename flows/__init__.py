"""The Prefect flows and the `grpo` command."""

import os

from grpo_flows.logs import redact_logs

# Prefect reads these when it is imported, and would otherwise report usage to its makers.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")

redact_logs()
