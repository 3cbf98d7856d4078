"""The model and everything that updates, saves and exports it."""
