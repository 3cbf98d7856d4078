"""GRPO as pure functions: advantages, filters, losses, schedules and pass@k."""
