"""Settings for rewards. docs/rewards.md and docs/code-and-judges.md explain them."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from grpo_core.common.user_code import absolute_reference
from grpo_core.config.section import Section


class CodeConfig(Section):
    """The `code` and `code_stdio` verifiers."""

    code_api_url: str | None = None
    """A code server's `/test_program`. Unset: that of `$CODE_API_URL`, or else a sandbox on this machine."""
    code_max_execution_time: float = Field(1.0, gt=0, le=600)
    """Seconds that a program may spend on one test."""
    code_pass_rate_reward_threshold: float = Field(0.0, ge=0, le=1)
    """A program that passes a smaller share of its tests scores 0."""
    code_apply_perf_penalty: bool = False
    """Count each pass as the share of `code_max_execution_time` that it left unused."""
    allow_unsandboxed_code: bool = False
    """Where there is no sandbox, run the model's code anyway, with full access to your files and network."""

    @field_validator("code_api_url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is not None and any(mark in url for mark in "@?#"):
            raise ValueError(
                "would be saved with the run, so it may hold no password or query. "
                "Put a token in GRPO_CODE_API_TOKEN, or the whole address in CODE_API_URL"
            )
        if url is not None and not is_http_url(url):
            raise ValueError("should look like http://HOST:PORT/test_program")
        return url


class JudgeConfig(Section):
    """The `general-*` and `rubric` verifiers."""

    llm_judge_model: str = Field("azure/gpt-4o-mini-standard", min_length=1)
    """The model of the `general-*` verifiers, by its LiteLLM name. Its key comes from the environment."""
    llm_judge_max_tokens: int = Field(2048, ge=1)
    """The most tokens in a judge's reply."""
    llm_judge_max_context_length: int | None = Field(None, ge=1)
    """The most tokens in a judge's prompt and reply together. Unset: all that the model takes."""
    llm_judge_temperature: float = Field(0.0, ge=0, le=2)
    """The temperature of every judge."""
    llm_judge_timeout: float = Field(60.0, gt=0, le=86400)
    """Seconds to wait for one reply, before trying again."""
    llm_judge_max_concurrency: int = Field(64, ge=1)
    """The most requests in flight to judges."""
    llm_judge_prices: list[Annotated[float, Field(ge=0)]] = Field(default_factory=list)
    """Dollars per million input tokens, then output tokens, of `llm_judge_model`. Unset: LiteLLM's table."""
    llm_judge_budget: float | None = Field(None, gt=0)
    """Stop the run once its judges have cost this many dollars. Raise it to resume."""
    rubric_judge_model: str | None = None
    """The model that grades by rubrics. Unset: `$RUBRIC_JUDGE_MODEL`, or else gpt-4.1."""
    rubric_generation_model: str | None = None
    """The model that writes evolving rubrics. Unset: `$RUBRIC_GENERATION_MODEL`, or else gpt-4.1."""
    apply_evolving_rubric_reward: bool = False
    """Write new rubrics from each group of a `rubric` row, and grade by them when its prompt comes again."""
    max_active_rubrics: int = Field(5, ge=1)
    """How many of a prompt's newest evolving rubrics are kept."""

    @field_validator("llm_judge_model", "rubric_judge_model", "rubric_generation_model")
    @classmethod
    def _holds_no_secret(cls, name: str | None) -> str | None:
        if name and re.search(r"://.*[@?#]", name):  # LiteLLM lets some names hold an address.
            raise ValueError("would be saved with the run, so its URL may hold no password or query")
        return name

    @field_validator("llm_judge_prices")
    @classmethod
    def _prices_are_a_pair(cls, prices: list[float]) -> list[float]:
        if len(prices) not in (0, 2):
            raise ValueError("takes two numbers: dollars per million input tokens, then output tokens")
        return prices


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class RewardConfig(JudgeConfig, CodeConfig):
    """How a response becomes a number."""

    apply_verifiable_reward: bool = True
    """Run each row's verifiers. When off, the format reward is the whole reward."""
    verification_reward: float = Field(10.0, gt=0)
    """Multiplies the sum of verifier scores and weighted `reward_functions`. With `rollout`, unset is 1."""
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
    """Reward processes, and code sandboxes. Unset: half the cores and at least 2; at most 8 processes."""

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
        functions = list(map(absolute_reference, self.reward_functions))
        return self.model_copy(update={"reward_functions": functions})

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
