"""What the one loop asks of a kind of run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.rollouts import Sample, TopTokens
from grpo_core.config import RunConfig
from grpo_core.objectives.inputs import Inputs
from grpo_core.objectives.reference_cache import ReferenceCache
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import Origin

if TYPE_CHECKING:
    from grpo_core.learner.learner import Update

Metrics = dict[str, float]


class Workers(Protocol):
    """What an objective may ask of the run's actors."""

    def logprobs(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        """The learner's, summed over each sample's tokens in the loss."""

    def top_tokens(self, step: int, samples: Sequence[Sample]) -> list[TopTokens]:
        """The engines' likeliest tokens at each position in the loss."""

    def sample_held_out(self, version: int) -> Metrics:
        """Sample, score and store the held-out prompts."""


class Objective(ABC):
    """The class methods run before a GPU is taken, `update` in each learner, and the rest in the driver."""

    generates: ClassVar[bool] = False
    """Whether a step comes from generate, score and filter. Otherwise it comes from `load_batch`."""
    reads_data: ClassVar[bool] = True
    tokens_metric: ClassVar[str] = "batch/tokens"
    """The tokens of a step that count towards the run's speed, which is recorded as `speed_metric`."""
    speed_metric: ClassVar[str] = "tokens_per_second"

    def __init__(self, config: RunConfig, inputs: Inputs, folder: RunFolder, origin: Origin | None) -> None:
        self.config, self.inputs, self.folder, self.origin = config, inputs, folder, origin
        self.trains, self.needs_engines = config.objective.trains, config.objective.needs_engines
        self.total_steps = origin.total_steps(config) if origin else config.sizes.steps
        self.references: dict[str, ReferenceCache] = {}
        """By split: the starting model's logprobs, which the flow fills before the first step."""

    @classmethod
    @abstractmethod
    def load_inputs(cls, config: RunConfig, earlier: RunFolder | None, has_begun: bool) -> Inputs:
        """Raises InputError. The cheap checks come first, and the download of the weights last.

        `earlier` holds the steps that the run goes on from: its own if it `has_begun`, or else its origin's.
        """

    @classmethod
    @abstractmethod
    def length(cls, config: RunConfig, inputs: Inputs, stored: RunConfig | None) -> dict[str, Any]:
        """The settings that pin the run's length. `stored` are those of a run that is being resumed."""

    @staticmethod
    def update() -> "Update":
        """The loss. It has its own module, so that a mistake in the settings does not wait for torch."""
        raise NotImplementedError

    def load_batch(self, step: int, workers: Workers) -> Metrics:
        """Commit the step to the run folder. Returns any metrics that its file does not hold."""
        raise NotImplementedError

    def evaluate(self, version: int, workers: Workers) -> Metrics:
        """On the held-out rows, with the weights after `version` steps."""
        raise NotImplementedError

    def evaluates_at_start(self) -> bool:
        return self.config.evaluation.eval_on_step_0

    @abstractmethod
    def summary(self, metrics: Mapping[str, float]) -> str:
        """A step in a few words, for its line in the log."""

    def conclusion(self) -> str | None:
        """What there is to say once the run has ended."""
        return None
