"""Errors whose message is written for the user, so the `grpo` command shows it without a traceback."""


class GrpoError(Exception):
    """Base of every error that grpo-flow raises on purpose."""


class InputError(GrpoError):
    """The settings, data or model are wrong. The command exits with status 2."""


class RunError(GrpoError):
    """A run with valid input cannot go on. The command exits with status 1."""
