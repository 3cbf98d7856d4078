"""The checks that a run's tools, its prompts and its chat template fit together."""

import logging
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.tools import ToolConfig
from grpo_core.envs.catalogue import BUILT_IN
from grpo_core.envs.parsers import parser_asked_for
from grpo_core.envs.toolbox import Toolbox
from grpo_core.sampling.chat import Chat, ChatSpec
from grpo_core.sampling.episode import EpisodeSpec

logger = logging.getLogger("grpo")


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
    if asked_for and parser != asked_for:
        logger.warning(
            f"The chat template asks for calls in the form of {asked_for}, which --tool_parser_type {parser} "
            "does not read. Leave that setting out to follow the template."
        )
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


def _warn_of_long_queues(spec: EpisodeSpec, task_timeout: float) -> None:
    """Episodes take turns, so hardly one ends before all that are in flight have made their calls."""
    calls = spec.samples_in_flight * spec.config.max_steps
    for tool in spec.tools:
        if (rate := spec.rate_limit(tool)) and calls / rate > task_timeout:
            logger.warning(
                f"At {rate:g} calls a second to {tool.name} (--tool_rate_limits), a step may wait "
                f"{calls / rate:,.0f} s for {calls:,} calls. Raise --task_timeout, which is {task_timeout:g}."
            )
