"""Find a recipe and the files that lie beside it, and parse it into settings with their line numbers."""

import difflib
import glob
import json
import os
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from grpo_core.common.errors import InputError
from grpo_core.config.lookups import TOOL_NAMES
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.config.run_config import RunConfig
from grpo_core.config.settings import Given, plain_name

MIXERS = ("dataset_mixer_list", "dataset_mixer_eval_list")
FILE_SETTINGS = ("chat_template_name", "system_prompt_override_file", "reward_functions", "tools", "rollout")
MAX_BYTES = 128 * 1024
MAX_DEPTH = 16

_FILE_AND_FUNCTION = re.compile(r"(.+\.py)(:\w+)")
_TAG = "tag:yaml.org,2002:"
_PLAIN_KINDS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value")
_PLAIN_TAGS = {_TAG + kind for kind in _PLAIN_KINDS}
_CURLY_QUOTED = re.compile("[\u2018\u201c].*[\u2019\u201d]")


def _shipped() -> dict[str, str]:
    files = resources.files("grpo_recipes").iterdir()
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def shipped_recipes() -> list[str]:
    """The names that `grpo train` takes in place of a file."""
    return sorted(_shipped())


def read_recipe(recipe: str) -> list[Given]:
    location = _shipped().get(recipe, recipe)
    return _parse_recipe(_read_bytes(location), location)


def locate_files(name: str, value: Any, recipe: str) -> Any:
    """A setting's value, with the full location of each file that lies beside the recipe."""
    if name in MIXERS and isinstance(value, list):
        return [word if index % 2 else _beside(recipe, word) for index, word in enumerate(value)]
    if name == "tools" and isinstance(value, list):  # A folder named `python` is not that tool.
        return [word if word in TOOL_NAMES else _beside(recipe, word) for word in value]
    if name in FILE_SETTINGS and isinstance(value, list):
        return [_beside(recipe, word) for word in value]
    if name in FILE_SETTINGS and value not in list(NAMED_TEMPLATES):
        return _beside(recipe, value)
    return value


def _beside(recipe: str, word: Any) -> Any:
    """What is not there is left as written: a Hub id, a module, or a path from the working directory."""
    if not isinstance(word, str) or not word or "://" in word or word.startswith(("/", "~")):
        return word
    path, function = match.groups() if (match := _FILE_AND_FUNCTION.fullmatch(word)) else (word, "")
    if "://" not in recipe:
        folder = os.path.dirname(os.path.abspath(os.path.expanduser(recipe)))
        location = os.path.normpath(os.path.join(folder, path))
        found = os.path.exists(location) or any(glob.iglob(path, root_dir=folder, recursive=True))
    else:
        location = f"{recipe.partition('?')[0].rpartition('/')[0]}/{path.removeprefix('./')}"
        found = _exists_remotely(location)
    return location + function if found else word


def _exists_remotely(url: str) -> bool:
    from fsspec.core import url_to_fs

    try:
        fs, path = url_to_fs(url)
        return bool(fs.glob(path))
    except Exception as error:
        raise ValueError(f"cannot look for {url}: {error}") from error


def _read_bytes(location: str) -> bytes:
    """One byte past the limit at most, which is enough to refuse a file that is too large."""
    try:
        if "://" not in location:
            with Path(location).expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        import fsspec

        with fsspec.open(location, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        path = Path(location)
        close = list(map(str, path.parent.glob(f"{glob.escape(path.stem)}.y*ml")))
        close += difflib.get_close_matches(path.stem, shipped_recipes(), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(
            f"There is no recipe file {location}. {hint}Shipped recipes: {', '.join(shipped_recipes())}"
        ) from None
    except Exception as error:  # Each file system has errors of its own.
        raise InputError(f"Cannot read the recipe {location}: {error}") from error


class _RecipeError(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def _parse_recipe(data: bytes, source: str) -> list[Given]:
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
