"""Parse a recipe's YAML into settings with their line numbers."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from grpo_core.common.errors import InputError
from grpo_core.config.run_config import RunConfig
from grpo_core.config.settings import Given, plain_name

MAX_BYTES = 128 * 1024
MAX_DEPTH = 16

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null")} | {
    _TAG + kind for kind in ("timestamp", "merge", "value")
}
_CURLY_QUOTED = re.compile("[\u2018\u201c].*[\u2019\u201d]")


class _RecipeError(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def parse_recipe(data: bytes, source: str) -> list[Given]:
    """Values keep the text they were written in: the setting's type, not YAML, decides what `1.10` is."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is too large for a recipe: the limit is {MAX_BYTES // 1024} KiB")
    try:
        documents = [node for node in yaml.compose_all(data, yaml.SafeLoader) if node.tag != _TAG + "null"]
        if not documents:
            raise InputError(f"{source} holds no settings")
        if len(documents) > 1:
            raise _RecipeError(documents[1], "a second YAML document starts here; a recipe is one")
        _check_limits(documents[0])
        return list(_settings(documents[0], source))
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep") from None
    except _RecipeError as error:
        raise InputError(f"{source}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{source}, line {line}: not valid YAML: {error.problem}{start}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InputError(f"{source}, line {line}: not plain UTF-8 text ({error.reason})") from None


def _check_limits(root: Node) -> None:
    """Measure the recipe with its aliases written out, which a few lines can make enormous or endless."""
    size, pending = 0, [(root, 1)]
    while pending:
        node, depth = pending.pop()
        size += 1 + len(node.value)
        if depth > MAX_DEPTH:
            raise _RecipeError(node, f"nested more than {MAX_DEPTH} deep")
        if size > MAX_BYTES:
            raise _RecipeError(node, f"with its aliases written out, it exceeds {MAX_BYTES // 1024} KiB")
        if node.tag not in _PLAIN_TAGS:
            raise _RecipeError(
                node, f"the YAML tag {node.tag} is not supported; quote the value if it is text"
            )
        if isinstance(node, SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]


def _settings(mapping: Node, source: str, top: bool = True) -> Iterator[Given]:
    for key, node in _pairs(mapping):
        is_section = top and plain_name(key.value) in RunConfig.sections()
        if is_section and isinstance(node, MappingNode):
            yield from _settings(node, source, top=False)
        elif not (is_section and node.tag == _TAG + "null"):
            yield Given(key.value, _value(node), f"{source}, line {key.start_mark.line + 1}", source)


def _pairs(mapping: Node) -> list[tuple[Node, Node]]:
    """A mapping's entries, with those of `<<` merges that it does not override."""
    if not isinstance(mapping, MappingNode):
        raise _RecipeError(mapping, "expected lines of `name: value`, with a space after the colon")
    pairs, merged = [], []
    for key, node in mapping.value:
        if not isinstance(key, ScalarNode):
            raise _RecipeError(key, "expected a name before the colon; quote a value that starts with `{`")
        if key.tag == _TAG + "merge":
            parents = node.value if isinstance(node, SequenceNode) else [node]
            merged += [pair for parent in parents for pair in _pairs(parent)]
        else:
            pairs.append((key, node))
    taken = {key.value for key, _ in pairs}
    inherited = {key.value: (key, node) for key, node in reversed(merged) if key.value not in taken}
    return [*inherited.values(), *pairs]


def _value(node: Node, typed: bool = False) -> Any:
    """Scalars are `typed` only inside a mapping, such as a template's arguments, where no field says how."""
    if isinstance(node, SequenceNode):
        return [_value(item, typed) for item in node.value]
    if isinstance(node, MappingNode):
        mapping: dict[str, Any] = {}
        for key, item in _pairs(node):
            value = _value(item, typed=True)
            if mapping.setdefault(key.value, value) != value:
                raise _RecipeError(key, f"{key.value} is given twice, with different values")
        return mapping
    assert isinstance(node, ScalarNode)
    if node.tag == _TAG + "null":
        return None
    if node.style is None and _CURLY_QUOTED.fullmatch(node.value):
        raise _RecipeError(node, "curly quotes do not quote in YAML; use straight ones")
    return _typed(node) if typed and node.style is None else node.value


def _typed(node: ScalarNode) -> Any:
    if node.tag == _TAG + "bool":
        return node.value.lower() in ("true", "yes", "on")
    # JSON's numbers, because YAML 1.1 takes 1e-6 for text and 010 for 8.
    try:
        return json.loads(node.value)
    except ValueError:
        return node.value
