"""Settings for the rewards that run code or ask a model. docs/code-and-judges.md explains them."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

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
