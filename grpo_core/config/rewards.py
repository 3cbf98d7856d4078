"""Settings for rewards. docs/rewards.md shows how they combine."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpo_core.common.user_code import absolute_reference
from grpo_core.config.graders import CodeConfig, JudgeConfig


class RewardConfig(JudgeConfig, CodeConfig):
    """How a response becomes a number."""

    apply_verifiable_reward: bool = True
    """Run each row's verifiers. When off, the format reward is the whole reward."""
    verification_reward: float = Field(10.0, gt=0)
    """Multiplies the sum of a row's verifier scores and weighted `reward_functions`."""
    remap_verifier: list[str] = Field(default_factory=list)
    """Each `old=new` scores the rows whose `dataset` is `old` with the verifier `new`."""
    max_length_verifier_max_length: int = Field(32768, ge=1)
    """A response this many tokens off its target gets 0 from the length verifiers."""
    reward_functions: list[str] = Field(default_factory=list)
    """Your own rewards, applied to every row: `file.py`, `file.py:function` or `module:function`."""
    reward_weights: list[float] = Field(default_factory=list)
    """One per reward function; unset, all are 1. A reward of weight 0 is recorded but not trained on."""
    apply_r1_style_format_reward: bool = False
    """Require `</think>` and then `<answer>...</answer>`. A response without them gets 0."""
    r1_style_format_reward: float = 1.0
    """What the format is worth, when it is additive or the only reward."""
    additive_format_reward: bool = False
    """Add the format reward to the rest, in place of requiring the format."""
    non_stop_penalty: bool = False
    """Replace the reward of a response that hit the length limit with `non_stop_penalty_value`."""
    non_stop_penalty_value: float = 0.0
    """The reward of a response that hit the length limit, with `non_stop_penalty`."""
    reward_aggregator: Literal["last", "sum"] = "last"
    """Which of an environment's rewards count: that of the last turn, or the sum over all turns."""
    only_reward_good_outputs: bool = False
    """Give only the format reward to a sample with no tool output, or with a tool's error or timeout."""
    verifier_timeout: float = Field(5.0, gt=0, le=86400)
    """Seconds of CPU time that a built-in verifier may spend on one response, which then scores 0."""
    reward_function_timeout: float = Field(60.0, gt=0, le=86400)
    """Seconds that one call of a reward function may take. A longer one counts as a failure."""
    num_reward_workers: int | None = Field(None, ge=1)
    """Processes that run rewards. Unset: half the cores, at least 2, and at most 8 but for sandboxes."""

    @property
    def full_score(self) -> float:
        """The reward of a correct answer to a row with one verifier. Each `Score` has its row's own."""
        additive = self.apply_r1_style_format_reward and self.additive_format_reward
        return self.verification_reward + (self.r1_style_format_reward if additive else 0.0)

    @property
    def remap(self) -> dict[str, str]:
        """`remap_verifier`, in lower case: the new name by the old."""
        return dict(map(_split_remap, self.remap_verifier))

    def verifier_for(self, dataset: str) -> str:
        """The name of the verifier that scores rows of this `dataset`."""
        name = dataset.strip().lower()
        return self.remap.get(name, name)

    def with_absolute_paths(self) -> Self:
        """A copy that means the same from any directory. No reward's name or hash changes."""
        return self.model_copy(
            update={"reward_functions": list(map(absolute_reference, self.reward_functions))}
        )

    @field_validator("remap_verifier", "reward_functions", "reward_weights", mode="before")
    @classmethod
    def _one_value_is_a_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("remap_verifier")
    @classmethod
    def _remaps_are_pairs(cls, remaps: list[str]) -> list[str]:
        for remap in remaps:
            if remap.count("=") != 1 or not all(_split_remap(remap)):
                raise ValueError(f"must look like old=new, not {remap!r}")
        return remaps

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        problems = []
        if self.reward_weights and len(self.reward_weights) != len(self.reward_functions):
            problems.append(
                f"reward_weights needs one number for each of the {len(self.reward_functions)} "
                f"reward_functions, not {len(self.reward_weights)}"
            )
        if not self.apply_verifiable_reward:
            if self.reward_functions:
                problems.append("reward_functions need apply_verifiable_reward")
            elif not (self.apply_r1_style_format_reward or self.non_stop_penalty):
                problems.append(
                    "apply_verifiable_reward false leaves no reward: "
                    "set apply_r1_style_format_reward or non_stop_penalty"
                )
        if problems:
            raise ValueError("\n".join(problems))
        return self


def _split_remap(remap: str) -> tuple[str, str]:
    old, _, new = remap.lower().partition("=")
    return old.strip(), new.strip()
