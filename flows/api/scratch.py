"""Writes the rows and functions among a trainer's settings to a scratch folder, and names them as files.

From there on a run treats them as any other files. `grpo_core/store/given.py` copies them into the run.
"""

import datetime
import decimal
import functools
import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.pickling import pickled
from grpo_core.common.redaction import without_secrets
from grpo_core.common.user_code import PICKLE_FILE

_DATA = {"dataset_mixer_list": "train_dataset", "dataset_mixer_eval_list": "eval_dataset"}
# With the name that a lambda gets.
_CODE = {
    "reward_functions": "lambda",
    "tools": "tool",
    "rollout": "rollout",
    "custom_loss": "loss",
    "custom_advantage": "advantage",
}


def as_files(settings: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Raises InputError for an object that cannot be stored."""
    settings = {name: _as_text(value) for name, value in settings.items()}
    if not isinstance(model := settings.get("model_name_or_path", ""), str):
        raise InputError(
            f"model must be a Hub id or a folder, not a {type(model).__name__}. "
            "Save it and its tokenizer with save_pretrained, and give that folder."
        )
    for name, keyword in _DATA.items():
        if settings.get(name) is not None:
            settings[name] = _mixer(settings[name], keyword, Path(folder))
    for name in _CODE:
        if settings.get(name) is not None:
            settings[name] = _references(settings[name], name, Path(folder))
    return settings


def without_place(message: str, folder: str) -> str:
    """Calls what is in the scratch folder by the name that the user knows it by."""
    place = rf"{re.escape(folder)}/(?:code|data)/\w+/"
    message = re.sub(rf"{place}(\w+)\.jsonl, line ", r"\1, row ", message)
    return re.sub(rf"{place}(?:(\w+)\.jsonl|{re.escape(PICKLE_FILE)}:)", r"\1", message)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _mixer(data: Any, keyword: str, folder: Path) -> list[Any]:
    if isinstance(data, str):
        return [data, "1.0"]
    if isinstance(data, list | tuple) and len(data) > 1 and re.match(r"\.?\d", str(data[1])):
        return list(map(_as_text, data))  # sources and their amounts, as in a recipe
    draft, digest = folder / keyword, hashlib.sha256()
    with draft.open("wb") as file:
        for number, row in enumerate(_rows(data, keyword), start=1):
            file.write(line := _line(row, f"{keyword}, row {number}"))
            digest.update(line)
    path = folder / f"data/{digest.hexdigest()[:16]}/{keyword}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    return [str(draft.rename(path)), "1.0"]


def _rows(data: Any, keyword: str) -> Iterable[Any]:
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, data))[:200]
        raise InputError(
            f"{keyword} is a {type(data).__name__} of {keys}. Give one split, or a list of rows."
        )
    if not isinstance(data, Sized):  # a stream may have no end
        raise InputError(
            f"{keyword} must be a Dataset, a DataFrame or a list of dicts, not a {type(data).__name__}. "
            "Of a stream, give a list of the rows to use."
        )
    return data  # type: ignore[return-value]


def _line(row: Any, where: str) -> bytes:
    """JSON and not Parquet, so that rows need no common schema, and a reward gets each as it was given."""
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: a row must be a dict of its columns, not {row!r:.40}")
    try:
        return f"{json.dumps(dict(row), default=_plain)}\n".encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    raise TypeError(
        f"it holds a {type(value).__name__}, and only text, numbers, lists and dicts can be stored"
    )


def _references(given: Any, setting: str, folder: Path) -> list[Any]:
    references, taken = [], set[str]()
    for target in map(_as_text, given if isinstance(given, list | tuple) else [given]):
        if callable(target):
            name = _name(target) or _CODE[setting]
            numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            name = next(one for one in numbered if one.lower() not in taken)
            taken.add(name.lower())
            target = f"{_write_code(target, f'--{setting} {name}', folder)}:{name}"
        references.append(target)
    return references


def _name(target: Any) -> str | None:
    if isinstance(target, functools.partial):
        return _name(target.func)
    name = getattr(target, "__name__", type(target).__name__)
    return name if re.fullmatch(r"[^\W\d]\w*", name) else None


def _write_code(target: Any, what: str, folder: Path) -> Path:
    try:
        code = pickled(target)
    except Exception as error:  # each object refuses in its own way
        raise InputError(
            f"{what} uses something that cannot be sent to a worker: {error}. Make a client, a lock or "
            "an open file inside a function. Under functools.cache, each worker makes it only once."
        ) from None
    if without_secrets(text := code.content.decode(errors="replace")) != text:
        raise InputError(
            f"{what} holds a key or a password from the environment, which would be stored with the run. "
            "Read it from os.environ inside the function."
        )
    path = folder / f"code/{code.sha256[:16]}/{PICKLE_FILE}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(code.content)
    path.with_name("source.txt").write_text(without_secrets(code.source), "utf-8")
    return path
