"""A run's tools, on the driver: found, checked, and chosen for each row."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jsonschema

from grpo_core.common.errors import InputError
from grpo_core.common.threads import run_coroutine
from grpo_core.common.user_code import loading
from grpo_core.config.tools import ToolConfig
from grpo_core.envs.definition import (
    BUILT_IN,
    GAMES,
    RUN_CODE,
    LoadedTool,
    Tool,
    default_name,
    find_tool_code,
)
from grpo_core.envs.games import steps_to_finish
from grpo_core.envs.instance import EpisodeError
from grpo_core.envs.interface import Schema
from grpo_core.envs.pool import Pool
from grpo_core.envs.rows import Setup, read_allowed, read_environments


class Toolbox:
    """Holds the tools that the settings list, and the built-in ones that rows name. Raises InputError.

    A row can never name a file or a module, so data runs no code of its own choosing.
    """

    def __init__(self, config: ToolConfig | None = None, unsandboxed: bool = False) -> None:
        self._config, self._unsandboxed = config or ToolConfig(), unsandboxed
        self._tools: dict[str, Tool] = {}
        self._loaded: dict[str, LoadedTool] = {}
        references = self._config.tools
        self.listed = self._config.tool_call_names or list(map(default_name, references))
        if len(set(self.listed)) < len(references):
            raise InputError("--tools: two have the same name. Tell them apart with --tool_call_names.")
        all_options = self._config.tool_configs or [{}] * len(references)
        for name, reference, options in zip(self.listed, references, all_options, strict=True):
            self._add(name, reference, dict(options))

    @property
    def cache_key(self) -> Any:
        """All that decides what `choose` and `schemas` make of a row."""
        listed = [(t.name, t.code.sha256 if t.code else t.reference, t.schemas) for t in self._listed]
        built_in = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        config = self._config
        return [listed, built_in, config.pass_tools_to_chat_template, config.max_steps, self.has_agent]

    @property
    def has_agent(self) -> bool:
        """If so, it writes the prompts and brings the tools."""
        return bool(self._config.rollout)

    def observes_first(self, setup: Setup | None) -> bool:
        return any(self._loaded[name].observes_first for name in setup.tools) if setup else False

    def choose(self, tools_cell: Any, env_cell: Any) -> tuple[Setup | None, list[str]]:
        """A row's setup, if it has tools, and the names in `tools` that mean nothing. Raises ValueError."""
        if self.has_agent:
            return None, []
        allowed, (environments, max_steps) = read_allowed(tools_cell), read_environments(env_cell)
        chosen = {self._environment(name).name: arguments for name, arguments in environments.items()}
        named = {name: self._find(name) for name in allowed or ()}
        whole = [tool.name for tool in named.values() if tool]
        for tool in [*self._listed, *filter(None, named.values())]:
            reset = self._loaded[tool.name].reset
            is_allowed = allowed is None or tool.name in whole or tool.functions.keys() & named.keys()
            if is_allowed and not (reset and reset.required):
                chosen.setdefault(tool.name, {})
        functions = [
            function
            for name in chosen
            for function in self._tools[name].functions
            if allowed is None or name in whole or function in named
        ]
        self._check(chosen, functions)
        max_steps = max_steps or self._steps_for_games(chosen)
        unknown = [name for name, tool in named.items() if not tool and name not in functions]
        return (Setup(chosen, functions, max_steps) if chosen else None), unknown

    def _steps_for_games(self, chosen: dict[str, dict[str, Any]]) -> int | None:
        """The default of `max_steps` gives way to a game that it would cut short."""
        tools, usual = self._tools, ToolConfig().max_steps
        needed = [
            steps_to_finish(tools[n].reference, tools[n].options | given) for n, given in chosen.items()
        ]
        return max(needed) if self._config.max_steps == usual < max(needed, default=0) else None

    def schemas(self, setup: Setup | None) -> list[Schema]:
        """For the chat template."""
        if not setup or not self._config.pass_tools_to_chat_template:
            return []
        offered = [schema for name in setup.tools for schema in self._tools[name].schemas]
        return [schema for schema in offered if schema["function"]["name"] in setup.functions]

    def may_reward(self, setup: Setup | None) -> bool:
        tools = [self._tools[name] for name in setup.tools] if setup else []
        return self.has_agent or any(tool.code or tool.reference in GAMES for tool in tools)

    def ready(self, names: Collection[str]) -> tuple[Tool, ...]:
        """These tools, each started once to see that it can be: its key is set, its sandbox works."""
        tools = tuple(self._environment(name) for name in sorted(names))
        for tool in tools:
            if self._loaded[tool.name].kind != "step":  # Those were started for their schemas.
                with loading("tools", tool.reference, ValueError, EpisodeError):
                    self._start(tool, reset=False)
        return tools

    @property
    def _listed(self) -> list[Tool]:
        return [self._tools[name] for name in self.listed]

    def _find(self, name: str) -> Tool | None:
        """A built-in's own name finds it also when tool_call_names gives it another."""
        found = self._tools.get(name) or next((t for t in self._listed if t.reference == name), None)
        return found or (self._add(name, name, {}) if name in BUILT_IN else None)

    def _environment(self, name: str) -> Tool:
        if tool := self._find(name):
            return tool
        close = difflib.get_close_matches(name[:100], [*self.listed, *BUILT_IN], n=1)
        hint = f"Did you mean {close[0]}?" if close else "Add your own with --tools file.py:Class."
        raise ValueError(f"'env_config' names the unknown environment {name[:100]!r}. {hint}")

    def _check(self, chosen: dict[str, dict[str, Any]], functions: list[str]) -> None:
        for name, arguments in chosen.items():
            try:
                if reset := self._loaded[name].reset:
                    reset.read(arguments)
                elif arguments:
                    raise ValueError("it takes no arguments, as it has no reset()")
            except ValueError as error:
                raise ValueError(f"'env_config' of {name}: {error}") from None
        if len(texts := [name for name in chosen if self._loaded[name].kind == "text"]) > 1:
            raise ValueError(f"it has the text environments {' and '.join(texts)}, but only one can answer")
        if len(set(functions)) < len(functions):
            raise ValueError(f"two of its tools have a function named {max(functions, key=functions.count)}")

    def _add(self, name: str, reference: str, options: dict[str, Any]) -> Tool:
        pool_size = options.pop("pool_size", None)
        with loading("tools", reference, ValueError, EpisodeError):
            if reference in RUN_CODE:
                if "unsandboxed" in options:
                    raise ValueError("only --allow_unsandboxed_code turns the sandbox off")
                options["unsandboxed"] = self._unsandboxed
            tool = Tool(name, reference, options, pool_size, find_tool_code(reference))
            loaded = self._loaded[name] = LoadedTool(tool)
            if loaded.kind == "step":
                schemas = _checked(self._start(tool, reset=True))
            else:
                schemas = [signature.schema(called) for called, signature in loaded.functions.items()]
        self._tools[name] = replace(tool, schemas=tuple(schemas))
        return self._tools[name]

    def _start(self, tool: Tool, reset: bool) -> Any:
        async def start() -> Any:
            pool = Pool(tool, 1, self._config.tool_timeout)
            try:
                async with pool.lease() as instance:
                    return await instance.reset({}) if reset else None
            finally:
                await pool.close()

        return run_coroutine(start())


def _checked(schemas: Any) -> list[Schema]:
    """Takes a schema with or without OpenAI's wrapping."""
    if not isinstance(schemas, Sequence) or not schemas or not all(isinstance(s, dict) for s in schemas):
        raise ValueError(f"reset() must return a list of tool schemas, not {str(schemas)[:80]}")
    functions = [schema.get("function", schema) for schema in schemas]
    for function in functions:
        if not isinstance(function.get("name"), str):
            raise ValueError(f"a schema has no name: {str(function)[:80]}")
        parameters = function.get("parameters") or {}
        try:
            jsonschema.validators.validator_for(parameters).check_schema(parameters)
        except jsonschema.SchemaError as error:
            raise ValueError(f"the schema of {function['name']} is not valid: {error.message}") from None
    return [{"type": "function", "function": function} for function in functions]
