"""What tests and benchmarks share: tiny models, running commands, and scripted services."""
