"""The counts and lengths that follow from several sections of the settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """A limit that is unset is an estimate here, until the run has read its model and data."""

    steps: int
    samples_per_step: int
    """Or conversations, or pairs."""
    samples_per_group: int
    groups_in_flight: int
    """The most that are being sampled, or waiting to be, at once."""
    prompt_length: int
    """This and the rest are in tokens."""
    response_length: int
    eval_response_length: int
    seq_length: int
    """Of a conversation that the data gives."""
    max_sample_length: int
    """Of a training sample with its prompt, or of both sides of a pair."""
    max_request_length: int
    """The most positions that the model is asked for, in training and evaluation."""

    @property
    def samples_in_flight(self) -> int:
        return self.groups_in_flight * self.samples_per_group
