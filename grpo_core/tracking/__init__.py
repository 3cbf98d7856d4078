"""Copies of a run kept elsewhere: metrics in trackers, and the model on the Hub."""
