import sys

from grpo_flows.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
