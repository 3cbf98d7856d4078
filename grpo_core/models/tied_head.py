"""A model whose config ties its head to the embedding, though its files hold a different head.

transformers runs it with the stored head, and versions of vLLM differ. So that the learner, the engines
and the exports agree, all open a folder of links to its files whose config says that it is not tied.
"""

import hashlib
import json
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import safe_open

from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import RunError
from grpo_core.models.tensor_names import plain_name

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def has_own_head(weight_files: dict[str, Path]) -> bool:
    places = {plain_name(name): (path, name, path.stat().st_mtime_ns) for name, path in weight_files.items()}
    return HEAD in places and EMBEDDING in places and _differ(places[HEAD], places[EMBEDDING])


@cache
def _differ(*places: tuple[Path, str, int]) -> bool:
    """Each is a file, a tensor's name, and the file's time, which only keys the cache."""
    with safe_open(places[0][0], "pt") as first, safe_open(places[1][0], "pt") as second:
        head, embedding = first.get_tensor(places[0][1]), second.get_tensor(places[1][1])
        return not head.equal(embedding.to(head.dtype))


def untied(folder: Path, config: dict[str, Any]) -> Path:
    off = {"tie_word_embeddings": False}
    text = json.dumps(config | off | {k: v | off for k, v in config.items() if k == "text_config"}, indent=2)
    files = sorted(path for path in folder.absolute().iterdir() if path.name != "config.json")
    links = cache_folder("models") / hashlib.sha256(repr((files, text)).encode()).hexdigest()[:32]
    if links.exists():
        return links
    try:
        links.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=links.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            for path in files:
                (draft / path.name).symlink_to(path)
            (draft / "config.json").write_text(text)
            with suppress(OSError):  # another rank was first
                draft.rename(links)
    except OSError as error:
        raise RunError(f"Could not write to {links.parent}: {error}. XDG_CACHE_HOME moves it.") from error
    return links
