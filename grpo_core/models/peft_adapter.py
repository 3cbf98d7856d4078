"""A LoRA adapter that PEFT saved, as the model that a run starts from."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from safetensors import SafetensorError, safe_open

from grpo_core.common.errors import InputError
from grpo_core.config.algorithm import LoraTarget, OptimizerConfig
from grpo_core.models.copies import ModelFiles, stamp
from grpo_core.models.four_bit import PACKED, plain_tensors
from grpo_core.models.tensor_names import FUSED, plain_name

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_QUANTIZATION = "base_quantization.json"  # beside an adapter that we trained on a 4-bit base
# With any of these, the model is not its base plus one multiple of B A for each matrix.
_REFUSED = ["use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias"]
_REFUSED += ["rank_pattern", "alpha_pattern", "layer_replication", "fan_in_fan_out", "use_qalora"]
_REFUSED += ["alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"]
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other ways to initialise change its weights
_FACTOR = re.compile(r"base_model\.model\.(.+\.lora_[AB])\.weight")


def check_adapter_config(name: str, config: dict[str, Any]) -> None:
    allowed: dict[str, tuple[Any, ...]] = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM", None)}
    allowed |= {"bias": ("none", None), "init_lora_weights": (*_KEEP_THE_BASE, None)}
    allowed |= dict.fromkeys(_REFUSED, (None, False, [], {}))
    for key, values in allowed.items():
        if config.get(key) not in values:
            raise InputError(
                f"The adapter {name} has {key} {config.get(key)!r:.60}, but only plain LoRA can be read. "
                "Merge it with PEFT's merge_and_unload, and give the saved model."
            )
    for key, kind in (("base_model_name_or_path", str), ("r", int), ("lora_alpha", int | float)):
        if not (isinstance(config.get(key), kind) and config[key]):
            raise InputError(f"The {ADAPTER_CONFIG} of {name} needs {key}, but has {config.get(key)!r:.60}.")


def factor_key(name: str) -> str:
    """The same for a path in transformers' modules and in a model's files."""
    return plain_name(re.sub(r"^language_model\.model\.", "model.", name))


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    config: dict[str, Any]
    path: Path

    @property
    def scale(self) -> float:
        return self.config["lora_alpha"] / self.config["r"] ** (0.5 if self.config.get("use_rslora") else 1)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By `factor_key`, as in `model.layers.0.mlp.up_proj.lora_A`."""
        with safe_open(self.path, "pt") as file:
            return {key: tuple(file.get_slice(stored).get_shape()) for key, stored in self._stored.items()}

    @cached_property
    def _stored(self) -> dict[str, str]:
        try:
            with safe_open(self.path, "numpy") as file:  # `grpo plan` need not wait for torch
                factors = {name: _FACTOR.fullmatch(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"The adapter {self.name} needs a sound {ADAPTER_WEIGHTS}: {error}") from error
        if others := [name for name, factor in factors.items() if not factor] or ["nothing"] * (not factors):
            raise InputError(f"The adapter {self.name} holds {others[0]}, but only plain LoRA can be read.")
        return {factor_key(factor[1]): name for name, factor in factors.items() if factor}

    def settings(self, options: OptimizerConfig, has_weights: bool = True) -> dict[str, Any]:
        """Those of ours that train this adapter. Raises InputError if `options` asks for others."""
        rank, alpha = self.config["r"], self.config["lora_alpha"]
        if self.config.get("use_rslora") or alpha % 1 or alpha < 1:
            raise InputError(
                f"The adapter {self.name} has use_rslora or a lora_alpha that is no whole number above 0, so "
                "it cannot be trained further. Without use_peft, it is merged into its base."
            )
        found = {"lora_r": rank, "lora_alpha": int(alpha)}
        found |= {"lora_target_modules": self._targets()} if has_weights else {}
        for name, given in options.model_dump(include=set(found), exclude_defaults=True).items():
            if (set(given) != set(found[name])) if isinstance(given, list) else (given != found[name]):
                raise InputError(f"--{name} is {given}, but the adapter {self.name} has {found[name]}.")
        return found

    def _targets(self) -> list[str]:
        names = {factor.split(".")[-2] for factor in self._stored}
        parts = {part for name in names for part in FUSED.get(name, {name})}
        # A matrix of any other name gets an adapter only when every target is named.
        return [name for name in get_args(LoraTarget) if name in parts or parts - set(get_args(LoraTarget))]

    def read(self, factor: str) -> "Tensor":
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self._stored[factor_key(factor)]).float()

    def check_fits(self, matrices: dict[str, tuple[int, ...]]) -> None:
        """`matrices` has the shape of each of the base's linear layers, by its path."""
        matrices, rank = {factor_key(path): shape for path, shape in matrices.items()}, self.config["r"]
        for path in sorted({factor.rpartition(".")[0] for factor in self._stored}):
            if path not in matrices:
                raise InputError(f"The adapter {self.name} is for {path}, which is no matrix of its base.")
            found = [self.shapes.get(f"{path}.lora_{letter}") for letter in "AB"]
            if found != (expected := [(rank, matrices[path][1]), (matrices[path][0], rank)]):
                raise InputError(
                    f"In the adapter {self.name}, the factors of {path} have the shapes {found}, but its "
                    f"base and its rank give {expected}."
                )

    def merged_into(self, base: ModelFiles) -> Path:
        """A plain model, even if the base is in 4 bits."""
        matrices: dict[str, tuple[int, ...]] = {}
        for name, shape in base.shapes().items():
            if len(shape) == 2 and name.endswith((".weight", PACKED)):
                matrices[name.rpartition(".")[0]] = (shape[0], shape[1] * (8 if name.endswith(PACKED) else 1))
        self.check_fits(matrices)

        def merged(name: str, tensor: "Tensor") -> "Tensor":
            if factor_key(a := f"{name.removesuffix('.weight')}.lora_A") not in self._stored:
                return tensor
            b = f"{name.removesuffix('.weight')}.lora_B"
            return tensor.float().addmm(self.read(b), self.read(a), alpha=self.scale).to(tensor.dtype)

        def convert(stored: str) -> dict[str, "Tensor"]:
            return {name: merged(name, tensor) for name, tensor in plain_tensors(base, stored).items()}

        return base.copy("merge", base.plain_config, convert, depends_on=(stamp(self.path), self.scale))
