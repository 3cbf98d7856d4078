"""Training from Python: a script, or a notebook."""
