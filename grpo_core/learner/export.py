"""Writing a Hugging Face model folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import save_file
from torch import Tensor

from grpo_core.store.folder import MODEL_CONFIGS
from grpo_core.store.storage import Storage

SHARD_BYTES = 4 * 2**30

# The model's own sampling defaults played no part in training, so they are not passed on.
_KEPT_GENERATION_KEYS = ("bos_token_id", "pad_token_id")


def export_model(
    weights: Iterable[tuple[str, Tensor]],
    dtype: str,
    stop_token_ids: tuple[int, ...],
    storage: Storage,
    folder: str,
) -> None:
    """Holds one shard in memory at a time. config.json comes last: a folder that has one is whole."""

    def write_json(name: str, content: object) -> None:
        storage.write(f"{folder}/{name}", json.dumps(content, indent=2).encode())

    storage.remove(f"{folder}/config.json")
    storage.remove(folder)
    weight_map: dict[str, str] = {}
    total_size = 0
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "shard")
        for number, (shard, is_last) in enumerate(_shards(weights), start=1):
            name = "model.safetensors" if is_last and number == 1 else f"model-{number:05d}.safetensors"
            save_file(shard, path, metadata={"format": "pt"})
            storage.upload(path, f"{folder}/{name}")
            weight_map |= dict.fromkeys(shard, name)
            total_size += sum(tensor.nbytes for tensor in shard.values())
    if number > 1:
        write_json(
            "model.safetensors.index.json", {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        )

    copy_tokenizer(storage, folder)
    original, config = (json.loads(storage.read(f"tokenizer/{name}")) for name in MODEL_CONFIGS)
    generation = {key: original[key] for key in _KEPT_GENERATION_KEYS if key in original}
    write_json("generation_config.json", generation | {"eos_token_id": list(stop_token_ids)})
    # The original text, so that whatever could load the starting model can load this one.
    config.pop("auto_map", None)
    config.pop("quantization_config", None)  # a 4-bit base is exported dequantised
    write_json("config.json", config | {"torch_dtype" if "torch_dtype" in config else "dtype": dtype})


def copy_tokenizer(storage: Storage, folder: str) -> None:
    for name in storage.names("tokenizer"):
        if not name.startswith(".") and name not in MODEL_CONFIGS:
            storage.write(f"{folder}/{name}", storage.read(f"tokenizer/{name}"))


def _shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[dict[str, Tensor], bool]]:
    """Each shard, and whether it is the last."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard, False
            shard, size = {}, 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard, True
