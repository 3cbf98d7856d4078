"""What episodes need, checked on the driver: a run's tools, prompts and chat template must fit together."""

import inspect
import logging
import os
import socket
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.user_code import CodeReference, UserCode, find_code, loading
from grpo_core.config import RunConfig
from grpo_core.config.tools import ParserName, ToolConfig
from grpo_core.envs.definition import BUILT_IN, Tool
from grpo_core.envs.interface import ToolCall
from grpo_core.envs.parsers import PARSERS, parser_asked_for
from grpo_core.envs.toolbox import Toolbox
from grpo_core.sampling.chat import Chat, ChatSpec

logger = logging.getLogger("grpo")

MAX_DEFAULT_POOL_SIZE = 1024


@dataclass(frozen=True)
class EpisodeSpec:
    """All that a runner on another machine needs. With the defaults, every episode has one turn."""

    config: ToolConfig = field(default_factory=ToolConfig)
    tools: tuple[Tool, ...] = ()
    chat: ChatSpec | None = None
    samples_in_flight: int = MAX_DEFAULT_POOL_SIZE
    agent: UserCode | None = field(default=None, repr=False)
    prompt_length: int = 0
    """In tokens. With a response's, it is the most that an agent's context may hold."""

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each of the user's tools, by its name, or of the agent."""
        agent = {"rollout": self.agent.sha256} if self.agent else {}
        return {tool.name: tool.code.sha256 for tool in self.tools if tool.code} | agent

    @property
    def episodes_at_once(self) -> int:
        return self.config.pool_size or min(self.samples_in_flight, MAX_DEFAULT_POOL_SIZE)

    def pool_size(self, tool: Tool) -> int:
        size = self.episodes_at_once
        if tool.reference == "python" and not tool.options.get("api_endpoint"):
            size = min(size, 2 * (os.cpu_count() or 1))  # More programs at once would only take memory.
        return tool.pool_size or size

    def rate_limit(self, tool: Tool) -> float | None:
        """Calls a second. A built-in's own name finds it also when tool_call_names gives it another."""
        limits = self.config.tool_rate_limits
        return limits.get(tool.name) or limits.get(tool.reference)


def find_agent(settings: ToolConfig) -> UserCode | None:
    """Loads the `rollout` function once, to see that it will work. Raises InputError."""
    if not settings.rollout:
        return None
    if find_spec("openai") is None:
        raise InputError("--rollout needs the `openai` client. Install grpo-flow[agents].")
    try:
        socket.create_server((settings.endpoint_host, 0)).close()
    except OSError as error:
        raise InputError(f"--endpoint_host {settings.endpoint_host}: cannot listen there: {error}") from None
    with loading("rollout", settings.rollout):
        code = find_code(CodeReference.parse(settings.rollout, default="rollout"))
        function = code.load()
        try:
            inspect.signature(function).bind("row", "client")
        except (TypeError, ValueError):
            raise InputError("it must take two arguments, `row` and `client`") from None
        return code.with_all_sources()


def prepare_agent(config: RunConfig, agent: UserCode, tokenizer: Any) -> EpisodeSpec:
    chat = ChatSpec.of(tokenizer, config.data.template_kwargs, config.tools.pass_tools_to_chat_template)
    parser = config.tools.tool_parser_type or parser_asked_for(chat.template) or "legacy"
    if config.tools.pass_tools_to_chat_template and "tools" in chat.template:
        _warn_of_unread_calls(chat, parser, config.tools)
    settings, sizes = config.tools.model_copy(update={"tool_parser_type": parser}), config.sizes
    return EpisodeSpec(settings, (), chat, sizes.samples_in_flight, agent, sizes.prompt_length)


def prepare_episodes(
    config: RunConfig, toolbox: Toolbox, used: frozenset[str], tokenizer: Any
) -> EpisodeSpec:
    """`used` names the tools that some prompt has. Raises InputError."""
    settings = config.tools
    for name in (name for name in toolbox.listed if name not in used):
        logger.warning(f"No row uses the tool {name}. Rows choose tools by `tools` and `env_config`.")
    built_in = BUILT_IN.keys() & settings.tools  # a file's path would be stored in another form
    if unknown := sorted(settings.tool_rate_limits.keys() - {*used, *toolbox.listed, *built_in}):
        names = ", ".join(sorted(used)) or "none"
        raise InputError(f"--tool_rate_limits: no tool is called {unknown[0]}. The run's tools are: {names}.")
    if not used:
        if settings.max_steps != ToolConfig().max_steps:
            logger.warning(
                "--max_steps limits an episode's tool calls, and no row has tools. "
                "The length of the run is --max_train_steps."
            )
        return EpisodeSpec(settings)
    if problems := config.tool_conflicts():
        raise InputError("\n".join(problems))
    tools = toolbox.ready(used)
    passes_schemas = settings.pass_tools_to_chat_template and any(tool.schemas for tool in tools)
    chat = ChatSpec.of(tokenizer, config.data.template_kwargs, passes_schemas)
    if passes_schemas and "tools" not in chat.template:
        logger.warning(
            "The chat template never uses `tools`, so only the prompts can tell the model of them. "
            "If they do, pass --pass_tools_to_chat_template false."
        )
    asked_for = parser_asked_for(chat.template) if passes_schemas else None
    parser = settings.tool_parser_type or asked_for or "legacy"
    if passes_schemas:
        _warn_of_unread_calls(chat, parser, settings)
    settings = settings.model_copy(update={"tool_parser_type": parser})
    # A text environment has no schemas. It speaks as the user, as results do where tools have no role.
    takes_turns = parser.startswith("vllm_") or not all(tool.schemas for tool in tools)
    if takes_turns and not Chat(chat).can_render("user"):
        raise InputError(
            "The chat template cannot render a second turn, which these tools need. "
            "Choose another with --chat_template_name."
        )
    spec = EpisodeSpec(settings, tools, chat, config.sizes.samples_in_flight)
    _warn_of_long_queues(spec, config.cluster.task_timeout)
    return spec


def _warn_of_unread_calls(chat: ChatSpec, parser: ParserName, settings: ToolConfig) -> None:
    if (asked_for := parser_asked_for(chat.template)) and parser != asked_for:
        logger.warning(
            f"The chat template asks for calls in the form of {asked_for}, which --tool_parser_type {parser} "
            "does not read. Leave that setting out to follow the template."
        )
    if not settings.tool_parser_type and not reads_own_calls(Chat(chat), parser):
        logger.warning(
            "The chat template writes tool calls in a form that no parser reads, so the model's calls may "
            "all fail. Describe the tools in the prompt, with --pass_tools_to_chat_template false."
        )


def reads_own_calls(chat: Chat, parser: ParserName) -> bool:
    """Whether the parser finds a call as the template writes it, if it writes any."""
    call = ToolCall("grpo_flow_tool", {"text": "hello"})
    text = chat.written_call(call.name, call.args)
    return not text or PARSERS[parser].parse(text, {call.name: {}}) == [call]


def _warn_of_long_queues(spec: EpisodeSpec, task_timeout: float) -> None:
    """Episodes take turns, so hardly one ends before all that are in flight have made their calls."""
    calls = spec.samples_in_flight * spec.config.max_steps
    for tool in spec.tools:
        if (rate := spec.rate_limit(tool)) and calls / rate > task_timeout:
            logger.warning(
                f"At {rate:g} calls a second to {tool.name} (--tool_rate_limits), a step may wait "
                f"{calls / rate:,.0f} s for {calls:,} calls. Raise --task_timeout, which is {task_timeout:g}."
            )
