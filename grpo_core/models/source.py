"""The model that a run starts from: a folder, an OLMo-core checkpoint, or one commit on the Hub.

A folder or a commit may hold a PEFT adapter instead, which names another as its base.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import InputError, RunError
from grpo_core.common.retries import with_hub_retries
from grpo_core.models.copies import INDEX, ModelFiles
from grpo_core.models.dequantising import can_dequantise, dequantised
from grpo_core.models.four_bit import is_four_bit
from grpo_core.models.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_QUANTIZATION, PeftAdapter
from grpo_core.models.quantising import in_four_bits
from grpo_core.models.tied_head import has_own_head, untied

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

NATIVE_SHARDS = "model_and_optim"  # the folder that marks an OLMo-core checkpoint
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py"]
_WEIGHTS = ["model*.safetensors", ADAPTER_WEIGHTS]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class ModelSource:
    """Small enough to send to any node, which then fetches the files for itself."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dequantise: bool = False
    """Open the weights of an FP8 or MXFP4 model as a plain copy, which can be trained."""
    four_bit: bool = False
    """Open the weights in the format of `four_bit.py`."""
    base: "ModelSource | None" = None
    """If `name` is an adapter. The folder is then the base's, with the adapter merged into it."""
    keeps_adapter: bool = False
    """Leave the adapter out of the folder, for a learner to go on training."""

    def folder(self, weights: bool = True) -> Path:
        """Only with its weights is it settled whether the model's head is tied."""
        folder = self._as_stored(weights)
        if weights and self._says_tied() and has_own_head(self.weight_files()):
            return untied(folder, _read_json(folder / "config.json"))
        return folder

    def converted_folder(self) -> Path | None:
        """For an OLMo-core checkpoint: where this machine keeps it in Hugging Face's layout."""
        checkpoint = Path(self.name)
        if not (shards := checkpoint / NATIVE_SHARDS).is_dir():
            return None
        try:
            described = (checkpoint / "config.json").read_bytes()
            stamps = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in shards.iterdir())
        except OSError as error:
            raise InputError(f"The OLMo-core checkpoint {checkpoint} cannot be read: {error}") from error
        own_tokenizer = [file.read_bytes() for file in sorted(checkpoint.glob("tokenizer/*.j*"))]
        key = hashlib.sha256(repr((str(checkpoint), described, stamps, own_tokenizer)).encode()).hexdigest()
        return cache_folder("models") / key[:32]

    def own_folder(self, weights: bool = False) -> Path:
        """The files that `name` names, even if they are an adapter's."""
        if folder := self.converted_folder():
            if not folder.exists():
                raise RunError(f"The converted copy of {self.name} is missing from {folder.parent}.")
            return folder
        return Path(self.name) if Path(self.name).is_dir() else _download(self.name, self.revision, weights)

    def _as_stored(self, weights: bool) -> Path:
        folder = (self.base or self).own_folder(weights)
        if not weights:
            return folder
        if (self.dequantise or self.four_bit or self.base) and can_dequantise(self.quantization()):
            folder = dequantised(self._files(folder))
        if self.four_bit or (self.base and self.needs_four_bits()):
            folder = in_four_bits((self.base or self).name, self._files(folder))
        if self.base and not self.keeps_adapter:
            folder = self.adapter().merged_into(self._files(folder))
        return folder

    def adapter_config(self) -> dict[str, Any]:
        """Nothing unless `name` is an adapter. One that lies beside a whole model is passed over."""
        folder = self.own_folder()
        config = _read_json(folder / ADAPTER_CONFIG)
        if config and (folder / "config.json").exists() and any(self.own_folder(True).glob(_WEIGHTS[0])):
            return {}
        return config

    def check_has_config(self) -> None:
        if not self.read_json("config.json"):
            path = Path((self.base or self).name)
            hint = f" It is a run, whose trained model is {path / 'model'}." * (path / "run.json").exists()
            what = f"The base of the adapter {self.name}," if self.base else "--model_name_or_path"
            raise InputError(f"{what} {(self.base or self).name} has no config.json.{hint}")

    def adapter(self) -> PeftAdapter:
        return PeftAdapter(self.name, self.adapter_config(), self.own_folder(weights=True) / ADAPTER_WEIGHTS)

    def needs_four_bits(self) -> bool:
        """Its weights are stored so, or it is an adapter that was trained on such weights."""
        is_marked = self.base is not None and (self.own_folder() / BASE_QUANTIZATION).exists()
        return is_marked or is_four_bit(self.quantization())

    def quantization(self) -> dict[str, Any]:
        return self.read_json("config.json").get("quantization_config") or {}

    def _says_tied(self) -> bool:
        """Some families are tied unless their config says otherwise."""
        return self.read_json("config.json").get("tie_word_embeddings", True)

    def hf_config(self, weights: bool = True) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING, AutoConfig

        is_known = self.read_json("config.json").get("model_type") in CONFIG_MAPPING
        folder = self.folder(weights)
        try:
            return AutoConfig.from_pretrained(
                folder, trust_remote_code=self.trust_remote_code and not is_known
            )
        except Exception as error:  # a config class may reject its values with any exception
            raise InputError(f"The config.json of {self.name} does not load: {error}") from error

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        if (converted := self.converted_folder()) and not converted.exists():
            return replace(self, name=_native_tokenizer(Path(self.name)), revision=None).tokenizer()
        folder = self.own_folder()
        has_files = any((folder / name).exists() for name in _TOKENIZERS)
        if self.base and not has_files:
            return self.base.tokenizer()
        if "auto_map" in _read_json(folder / "tokenizer_config.json") and not self.trust_remote_code:
            raise InputError(
                f"The tokenizer of {self.name} is Python code from its repository. "
                "If you trust that code, pass --trust_remote_code."
            )
        if not has_files:  # transformers would make up an empty tokenizer
            raise InputError(f"The model {self.name} has no tokenizer files.")
        try:
            # With vLLM installed, Mistral's would otherwise be its own library's, which has no chat template.
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=self.trust_remote_code, mistral_format=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer of {self.name} does not load: {error}") from error

    def stop_token_ids(self, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
        """Every end-of-sequence token that the tokenizer or the model's files name."""
        files = [self.read_json(name) for name in ("generation_config.json", "config.json")]
        files += [_read_json(self.own_folder() / "generation_config.json")] if self.base else []
        files += [files[1].get("text_config") or {}]
        named = [file.get("eos_token_id") for file in files]
        ids = [
            i for one in (tokenizer.eos_token_id, *named) for i in (one if isinstance(one, list) else [one])
        ]
        return tuple(dict.fromkeys(i for i in ids if i is not None))

    def weight_files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        return self.files().places

    def files(self) -> ModelFiles:
        return self._files(self._as_stored(weights=True))

    def _files(self, folder: Path) -> ModelFiles:
        index = _read_json(folder / INDEX).get("weight_map", {})
        files: dict[str, Path] = {}
        for path in {folder / name for name in index.values()} or {folder / "model.safetensors"}:
            try:
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"The model {self.name} needs its weights as safetensors, but {path.name} "
                    f"cannot be read: {error}"
                ) from error
        return ModelFiles(folder, _read_json(folder / "config.json"), files)

    def fingerprint(self) -> str:
        """Tells models apart wherever they lie, from the config and evenly spaced samples of the weights."""
        config = self.read_json("config.json", weights=True)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        paths = sorted(set(self.weight_files().values()))
        for path in [*paths, self.adapter().path] if self.keeps_adapter else paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, size // 256 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    def read_json(self, name: str, weights: bool = False) -> dict[str, Any]:
        """One of the model's files, or nothing if it has no such file."""
        return _read_json(self.folder(weights) / name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return content


def _native_tokenizer(checkpoint: Path) -> str:
    """A folder or a Hub id."""
    if (checkpoint / "tokenizer").is_dir():
        return str(checkpoint / "tokenizer")
    with suppress(ValueError, LookupError, TypeError):
        experiment = json.loads((checkpoint / "config.json").read_bytes())
        if named := experiment["dataset"]["tokenizer"]["identifier"]:
            return named
    raise InputError(f"{checkpoint}/config.json names no tokenizer. Save one in {checkpoint}/tokenizer.")


@cache
def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # which `grpo plan` need not wait for

    patterns = [*_SMALL_FILES, *_WEIGHTS] if weights else _SMALL_FILES
    fetch = partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
    )

    def fetched_or_cached() -> Path:
        try:
            return Path(fetch())
        except Exception:
            # For a pinned commit, the client does not turn to its cache unasked. Asked, it may return a
            # folder that holds only the files of an earlier, smaller download.
            with suppress(OSError, ValueError):
                folder = Path(fetch(local_files_only=True))
                needed = _WEIGHTS if weights else ("config.json", ADAPTER_CONFIG)
                if any(any(folder.glob(pattern)) for pattern in needed):
                    return folder
            raise

    try:
        return with_hub_retries(fetched_or_cached)
    except Exception as error:  # of httpx, of the client, or of hf_xet, which raises a bare RuntimeError
        raise InputError(
            f"--model_name_or_path {name} is not a folder, and could not be fetched from the "
            f"Hugging Face Hub: {' '.join(str(error).split())}"
        ) from error
