"""What every package may use: errors, the rollout types, retries, redaction, and the loader of user code."""
