"""The lengths of prompts, responses and the run, where the model and the data decide them."""

import math
from dataclasses import dataclass
from typing import Any, Self

from grpo_core.config import RunConfig
from grpo_core.config.defaults import LEAST_STEPS, RESPONSE_LENGTH, THINKING_RESPONSE_LENGTH
from grpo_core.errors import InputError

_UNLIMITED = 2**20


@dataclass(frozen=True)
class Room:
    """The tokens that there is room for."""

    config: RunConfig
    context: int
    """The model's."""

    @classmethod
    def of(cls, config: RunConfig, hf_config: Any) -> Self:
        """Raises InputError if the limits that were given do not fit."""
        room = cls(config, getattr(hf_config, "max_position_embeddings", _UNLIMITED))
        if config.is_grpo:
            response = max(config.sampling.response_length or 1, config.evaluation.eval_response_length or 1)
            needed = (config.data.max_prompt_token_length or 1) + response
            limit = "max_prompt_token_length plus the response length is"
        else:
            needed = config.max_request_length if config.supervised.max_seq_length else 1
            limit = "--max_seq_length needs"
        if needed > room.context:
            name = config.model.model_name_or_path
            raise InputError(f"{limit} {needed} tokens, but {name} has only {room.context} positions.")
        return room

    @property
    def for_a_conversation(self) -> int:
        config = self.config
        row = (config.learners.pack_length or 2 * _UNLIMITED) // (2 if config.objective == "dpo" else 1)
        return min(row, self.context - (config.objective == "distill"))

    def for_a_prompt(self, thinks: bool) -> int:
        """An unset `response_length` gives way to long prompts, down to a quarter of the room."""
        least = self.config.sampling.response_length or min(_usual(thinks), self._for_a_sample // 4 or 1)
        in_evaluation = self.context - (self.config.evaluation.eval_response_length or 0)
        return min(self._for_a_sample - least, in_evaluation)

    def limits(self, longest_prompt: int, thinks: bool) -> dict[str, int]:
        """GRPO's two, by their settings."""
        prompt = self.config.data.max_prompt_token_length or longest_prompt
        response = self.config.sampling.response_length or min(_usual(thinks), self._for_a_sample - prompt)
        return {"max_prompt_token_length": prompt, "response_length": response}

    @property
    def _for_a_sample(self) -> int:
        return min(self.context, self.config.learners.pack_length or self.context)


def count_episodes(config: RunConfig, num_prompts: int) -> int:
    """A GRPO run's `total_episodes`. It ends at the first of the limits that were given."""
    options, each = config.supervised, config.sampling.num_unique_prompts_rollout
    steps = [options.max_train_steps, math.ceil((options.num_train_epochs or 0) * num_prompts / each)]
    given = [config.run.total_episodes, *(count * config.samples_per_step for count in steps if count)]
    usual = max(LEAST_STEPS, math.ceil(num_prompts / each)) * config.samples_per_step
    return min(filter(None, given), default=usual)


def _usual(thinks: bool) -> int:
    return THINKING_RESPONSE_LENGTH if thinks else RESPONSE_LENGTH
