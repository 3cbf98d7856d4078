"""Errors whose message is written for the user, so the `grpo` command shows it without a traceback."""

from grpo_core.common.redaction import redact


class GrpoError(Exception):
    """Base of every error that grpo-flow raises on purpose. Its message holds no secret."""

    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(GrpoError):
    """The settings, data or model are wrong. The command exits with status 2."""


class RunError(GrpoError):
    """A run with valid input cannot go on. The command exits with status 1."""


class RunStopped(GrpoError):
    """The run has stopped because it was asked to, and can be resumed. The command exits with status 0."""


class TaskSolved(GrpoError):
    """The policy has nothing left to learn from the prompts. The run finishes with the steps that it has."""


class ProcessLost(RunError):
    """A process that a call needed has died or hung. It is being replaced, so the call can be made again."""


class StorageError(RunError):
    """The run's storage is full, refuses us, or has stayed out of reach."""


class LeaseError(RunError):
    """The run belongs to another driver."""
