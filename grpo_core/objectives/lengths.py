"""The limits on prompts and responses, where the model and the data decide them."""

from dataclasses import dataclass
from typing import Any, Self

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.defaults import RESPONSE_LENGTH, THINKING_RESPONSE_LENGTH

_UNLIMITED = 2**20


@dataclass(frozen=True)
class TokenBudget:
    """The tokens that there is room for."""

    config: RunConfig
    context: int
    """The model's."""

    @classmethod
    def of(cls, config: RunConfig, hf_config: Any) -> Self:
        """Raises InputError if the limits that were given do not fit."""
        budget = cls(config, getattr(hf_config, "max_position_embeddings", _UNLIMITED))
        if config.objective.samples:
            response = max(config.sampling.response_length or 1, config.evaluation.eval_response_length or 1)
            needed = (config.data.max_prompt_token_length or 1) + response
            limit = "max_prompt_token_length plus the response length is"
        else:
            needed = config.sizes.max_request_length if config.supervised.max_seq_length else 1
            limit = "--max_seq_length needs"
        if needed > budget.context:
            name = config.model.model_name_or_path
            raise InputError(f"{limit} {needed} tokens, but {name} has only {budget.context} positions.")
        return budget

    @property
    def for_a_conversation(self) -> int:
        config = self.config
        row = (config.learners.pack_length or 2 * _UNLIMITED) // config.objective.sequences_per_row
        return min(row, self.context - config.objective.is_teacher)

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


def _usual(thinks: bool) -> int:
    return THINKING_RESPONSE_LENGTH if thinks else RESPONSE_LENGTH
