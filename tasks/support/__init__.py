"""What tasks share: the handle on a run, its step metrics, its alerts and its page in Prefect."""
