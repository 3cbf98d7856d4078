"""Settings for rewards."""

from pydantic import Field

from grpo_core.config.section import Section


class RewardConfig(Section):
    """How a response becomes a number."""

    verification_reward: float = Field(10.0, gt=0)
    """Multiplies the sum of a row's verifier scores."""

    @property
    def full_score(self) -> float:
        """The reward of a correct answer."""
        return self.verification_reward
