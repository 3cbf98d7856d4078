"""The `grpo` command, which gives its actors a head start however few cores the machine has."""

import sys

from grpo_flows.cli.main import main
from grpo_tasks.support import early

if __name__ == "__main__":
    early.HEAD_START_CORES = 1
    sys.exit(main())
