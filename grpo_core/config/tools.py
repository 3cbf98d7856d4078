"""Settings for tools, environments and agents. docs/tools.md and docs/agents.md describe each one."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from grpo_core.common.user_code import CodeReference, absolute_reference
from grpo_core.config.section import Section

ParserName = Literal[
    "legacy",
    "dr_tulu",
    "vllm_hermes",
    "vllm_olmo3",
    "vllm_qwen3_xml",
    "vllm_llama3_json",
    "vllm_mistral",
    "vllm_gemma4",
    "vllm_gpt_oss",
]

_SECRET = re.compile(r"(^|_)(token|api_key|password|secret)$", re.IGNORECASE)


class ToolConfig(Section):
    """What the policy may call, and how long an episode goes on."""

    tools: list[str] = Field(default_factory=list)
    """Built-in tools and environments, such as `python`, or your own: `file.py:name` or `module:name`."""
    tool_call_names: list[str] = Field(default_factory=list)
    """One per tool: the name by which the model calls it and rows choose it. Unset, each keeps its own."""
    tool_configs: list[dict[str, JsonValue]] = Field(default_factory=list)
    """One JSON object of options per tool. Any may hold a `pool_size` for that tool alone."""
    tool_parser_type: ParserName | None = None
    """The form in which the model writes calls. Unset: the chat template's own, or else `legacy`."""
    max_steps: int = Field(5, ge=1)
    """An episode ends after this many calls. A turn that a text environment answers counts as one."""
    per_turn_max_tokens: int | None = Field(None, ge=1)
    """The most tokens sampled in one turn. `response_length` bounds the episode, tool output included."""
    pool_size: int | None = Field(None, ge=1)
    """Episodes that may use one tool, or the agent, at the same time. Unset: all in flight, up to 1024."""
    tool_timeout: float = Field(120.0, gt=0, le=86400)
    """Seconds that one call of a tool or an environment may take, or an agent between two of its calls."""
    tool_rate_limits: dict[str, Annotated[float, Field(ge=0.001)]] = Field(default_factory=dict)
    """The most calls a second to a tool, from all episodes, by the tool's name: `s2_search=1`."""
    mask_tool_use: bool = True
    """Keep the tokens that tools and environments wrote out of the loss."""
    pass_tools_to_chat_template: bool = True
    """Give the schemas of a row's tools to the chat template, which tells the model of them."""
    rollout: str | None = None
    """Your own agent, a function of `(row, client)`: `file.py`, `file.py:function` or `module:function`."""
    max_calls_per_episode: int = Field(50, ge=1)
    """The most calls that an agent may make to the policy in one episode."""
    num_agent_workers: int | None = Field(None, ge=1)
    """Processes that run the agent, each for many episodes. Unset: half the cores, and at most 8."""
    endpoint_host: str = Field("127.0.0.1", min_length=1)
    """The IPv4 address at which the agent's endpoint listens. Change it only for agents on other machines."""

    def with_absolute_paths(self) -> Self:
        """A copy that means the same from any directory."""
        rollout = self.rollout and absolute_reference(self.rollout)
        return self.model_copy(
            update={"tools": list(map(absolute_reference, self.tools)), "rollout": rollout}
        )

    @field_validator("tools", "tool_call_names", "tool_configs", mode="before")
    @classmethod
    def _one_value_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value or []

    @field_validator("rollout")
    @classmethod
    def _rollout_is_code(cls, reference: str | None) -> str | None:
        if reference is not None and not CodeReference.parse(reference).target:
            raise ValueError(
                "names an agent, as file.py:function. A group's size is num_samples_per_prompt_rollout"
            )
        return reference

    @field_validator("tool_call_names")
    @classmethod
    def _names_can_be_called(cls, names: list[str]) -> list[str]:
        for name in names:
            if not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"{name!r} is not a name: use letters, digits and any of _.-")
        if len(set(names)) < len(names):
            raise ValueError("holds a name twice")
        return names

    @field_validator("tool_configs", mode="before")
    @classmethod
    def _options_may_be_json_text(cls, configs: Any) -> Any:
        words = [configs] if isinstance(configs, str) else configs
        return list(map(_read_options, words)) if isinstance(words, list) else words

    @field_validator("tool_configs")
    @classmethod
    def _options_are_sound(cls, configs: list[dict[str, JsonValue]]) -> list[dict[str, JsonValue]]:
        for options in configs:
            if secret := next(filter(_SECRET.search, options), None):
                raise ValueError(f"cannot hold {secret}: keys and tokens are read from the environment only")
            if type(size := options.get("pool_size", 1)) is not int or size < 1:
                raise ValueError("has a pool_size that is not a whole number above 0")
        return configs

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        problems = [
            f"{name} needs one entry for each of the {len(self.tools)} tools, not {len(entries)}"
            for name in ("tool_call_names", "tool_configs")
            if (entries := getattr(self, name)) and len(entries) != len(self.tools)
        ]
        if self.rollout and self.tools:
            problems.append("tools cannot be used with rollout: an agent offers and runs its own")
        if self.rollout and not self.mask_tool_use:
            problems.append("mask_tool_use must be on with rollout")
        if problems:
            raise ValueError("\n".join(problems))
        return self


def _read_options(word: Any) -> Any:
    if word is None or str(word).lower() == "none":
        return {}
    try:
        return json.loads(word) if isinstance(word, str) else word
    except (ValueError, RecursionError):
        raise ValueError("""must be one JSON object per tool, such as '{"timeout": 5}' or '{}'""") from None
