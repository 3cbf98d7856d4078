"""Find a recipe by name, path or URL, and the files that lie beside it."""

import difflib
import glob
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.config.lookups import TOOL_NAMES
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.config.recipe_yaml import MAX_BYTES, parse_recipe
from grpo_core.config.settings import Given

MIXERS = ("dataset_mixer_list", "dataset_mixer_eval_list")
FILE_SETTINGS = ("chat_template_name", "system_prompt_override_file", "reward_functions", "tools")

_FILE_AND_FUNCTION = re.compile(r"(.+\.py)(:\w+)")


def _shipped() -> dict[str, str]:
    files = resources.files("grpo_recipes").iterdir()
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def shipped_recipes() -> list[str]:
    """The names that `grpo train` takes in place of a file."""
    return sorted(_shipped())


def read_recipe(recipe: str) -> list[Given]:
    location = _shipped().get(recipe, recipe)
    return parse_recipe(_read_bytes(location), location)


def locate_files(name: str, value: Any, recipe: str) -> Any:
    """A setting's value, with the full location of each file that lies beside the recipe."""
    if name in MIXERS and isinstance(value, list):
        return [word if index % 2 else _beside(recipe, word) for index, word in enumerate(value)]
    if name == "tools" and isinstance(value, list):  # A folder named `python` is not that tool.
        return [word if word in TOOL_NAMES else _beside(recipe, word) for word in value]
    if name in FILE_SETTINGS and value not in list(NAMED_TEMPLATES):
        return (
            [_beside(recipe, word) for word in value] if isinstance(value, list) else _beside(recipe, value)
        )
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
