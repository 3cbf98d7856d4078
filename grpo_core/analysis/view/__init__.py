"""The page that shows runs, which `grpo view` serves and `grpo report` saves."""
