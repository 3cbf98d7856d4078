"""The run folder: the log from which a run can be rebuilt."""
