"""Find a recipe by name, path or URL, and the files that lie beside it."""

import difflib
from importlib import resources
from pathlib import Path

from grpo_core.config.leaves import Given
from grpo_core.config.recipe_yaml import MAX_BYTES, parse_recipe
from grpo_core.errors import InputError


def _shipped() -> dict[str, str]:
    files = resources.files("grpo_recipes").iterdir()
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def shipped_recipes() -> list[str]:
    """The names that `grpo train` takes in place of a file."""
    return sorted(_shipped())


def read_recipe(recipe: str) -> list[Given]:
    location = _shipped().get(recipe, recipe)
    return parse_recipe(_read_bytes(location), location)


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
        close = difflib.get_close_matches(Path(location).stem, shipped_recipes(), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(
            f"There is no recipe file {location}. {hint}Shipped recipes: {', '.join(shipped_recipes())}"
        ) from None
    except Exception as error:  # Each file system has errors of its own.
        raise InputError(f"Cannot read the recipe {location}: {error}") from error
