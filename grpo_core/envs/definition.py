"""One entry of `tools`: a built-in by name or the user's code, and what kind of thing that code is."""

import dis
import inspect
import itertools
import pkgutil
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from grpo_core.common.user_code import CodeReference, UserCode, find_code
from grpo_core.envs.interface import Schema
from grpo_core.envs.signatures import Signature

BUILT_IN = {
    "python": "grpo_core.envs.code:Python",
    "generic_sandbox": "grpo_core.envs.code:Sandbox",
    "serper_search": "grpo_core.envs.web:SerperSearch",
    "s2_search": "grpo_core.envs.web:SemanticScholarSearch",
    "jina_browse": "grpo_core.envs.web:JinaBrowse",
    "crawl4ai_browse": "grpo_core.envs.web:Crawl4aiBrowse",
    "generic_mcp": "grpo_core.envs.mcp_client:McpTools",
    "dr_agent_mcp": "grpo_core.envs.dr_agent:DrAgentTools",
    "counter": "grpo_core.envs.games:Counter",
    "guess_number": "grpo_core.envs.games:GuessNumber",
    "wordle": "grpo_core.envs.games:Wordle",
}
GAMES = frozenset({"counter", "guess_number", "wordle"})
"""Those that give rewards."""
RUN_CODE = frozenset({"python", "generic_sandbox"})
"""Those that are told of `allow_unsandboxed_code`."""
SHARED = frozenset(BUILT_IN) - GAMES - {"generic_sandbox"}
"""Those with no state, of which one object serves every episode at once."""

Kind = Literal["function", "methods", "step", "text"]


@dataclass(frozen=True)
class Tool:
    """A tool or an environment, in a form that can be sent to another machine."""

    name: str
    reference: str
    """A built-in name, or where the user's code is, as the user wrote it."""
    options: dict[str, Any] = field(default_factory=dict)
    pool_size: int | None = None
    code: UserCode | None = field(default=None, repr=False)
    """None for a built-in."""
    schemas: tuple[Schema, ...] = ()

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """The JSON schema of each function's parameters, by the function's name."""
        return {s["function"]["name"]: s["function"].get("parameters") or {} for s in self.schemas}


def default_name(reference: str) -> str:
    """`game.py:GuessWord` is `guess_word`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", re.split("[:.]", reference)[-1]).lower()


def find_tool_code(reference: str) -> UserCode | None:
    if reference in BUILT_IN:
        return None
    parsed = CodeReference.parse(reference)
    if reference.endswith(".py") or not parsed.target:
        raise ValueError(f"expected file.py:name, module:name or one of {', '.join(sorted(BUILT_IN))}")
    return find_code(parsed)


class LoadedTool:
    """A tool's function or class, imported. Its shape says how it is called.

    `function`: a function, or a class with `__call__`.
    `text`: a class with `respond(text)`.
    `step`: a class with `step(call)`, whose `reset()` returns the schemas.
    `methods`: any other class. Each public method is a function.
    """

    def __init__(self, tool: Tool) -> None:
        target = tool.code.load() if tool.code else pkgutil.resolve_name(BUILT_IN[tool.reference])
        self._target, self.is_shared = target, tool.reference in SHARED
        self.kind, self.errors_seen = _kind(target), set[type]()
        self.reset = _method(target, "reset") if hasattr(target, "reset") else None
        self.observes_first = bool(self.reset) and self.kind != "step" and _may_return(target.reset)
        """Whether `reset` may give a first observation, and so must run before the policy's first turn."""
        self.functions: dict[str, Signature] = {}
        """Empty for the kinds `text` and `step`."""
        if not inspect.isclass(target):
            rest = [name for name in Signature(target).names if name not in tool.options]
            self._options = Signature(target, given=rest).read(tool.options)
            self.functions[tool.name] = Signature(target, given=tool.options)
            return
        self._options = Signature(target).read(tool.options)
        if self.kind == "function":
            self.functions[tool.name] = _method(target, "__call__")
        elif self.kind == "methods":
            names = dict.fromkeys(name for base in reversed(target.__mro__) for name in vars(base))
            public = [n for n in names if not n.startswith("_") and n not in ("reset", "close")]
            self.functions = {n: _method(target, n) for n in public if inspect.isroutine(getattr(target, n))}
            if not self.functions:
                raise ValueError("the class has no public method for the model to call, and no respond(text)")
        elif self.kind == "step" and (not self.reset or self.reset.required):
            raise ValueError("a class with step(call) needs a reset() that runs with no arguments")

    @property
    def has_state(self) -> bool:
        """Whether an episode keeps one instance throughout, and not just for a call."""
        return not self.is_shared and (self.reset is not None or self.kind != "function")

    def build(self) -> Any:
        if inspect.isclass(self._target):
            return self._target(**self._options)
        return partial(self._target, **self._options)


def _kind(target: Any) -> Kind:
    if not callable(target):
        raise ValueError(f"it is a {type(target).__name__}, not a function or a class")
    if not inspect.isclass(target) or "__call__" in dir(target):
        return "function"
    return "text" if hasattr(target, "respond") else "step" if hasattr(target, "step") else "methods"


def _may_return(function: Any) -> bool:
    """Whether it has a `return` with a value. Its source may be on another machine, so its code is read."""
    if not (code := getattr(inspect.unwrap(function), "__code__", None)):
        return True
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return True
        gives_none = before.opname == "LOAD_CONST" and before.argval is None and not step.is_jump_target
        if step.opname == "RETURN_VALUE" and not gives_none:
            return True
    return False


def _method(owner: type, name: str) -> Signature:
    takes_self = inspect.isfunction(inspect.getattr_static(owner, name))
    return Signature(getattr(owner, name), is_method=takes_self)
