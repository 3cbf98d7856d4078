"""Starting and guarding a Prefect server."""
