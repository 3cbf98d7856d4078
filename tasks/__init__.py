"""One Prefect task per file. Each waits for the work that its name says, and is safe to run again."""
