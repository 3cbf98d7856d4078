"""What an import takes from the model that sampled the traces: its small files, never its weights."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.config.run_config import ModelConfig
from grpo_core.data.templates import apply_template_settings, render
from grpo_core.learner.pretrained import resolve_model
from grpo_core.models.source import ModelSource
from grpo_core.store.folder import MODEL_CONFIGS

logger = logging.getLogger("grpo")


class ImportedModel:
    def __init__(self, source: ModelSource, config: DataConfig) -> None:
        self.source, self._tokenizer = source, source.tokenizer()
        self.vocab_size: int = source.hf_config(weights=False).get_text_config().vocab_size
        if config.chat_template_name or self._tokenizer.chat_template:
            apply_template_settings(self._tokenizer, config)
        self._layouts = []
        for roles in (["user"], ["system", "user"]):
            with suppress(ValueError):  # it has no template, or one that refuses a role
                self._layouts.append(self._layout(roles, config))

    def record(self) -> dict[str, Any]:
        return {
            "model": {"name": self.source.name, "revision": self.source.revision},
            "stop_token_ids": self.source.stop_token_ids(self._tokenizer),
        }

    def files(self) -> dict[str, bytes]:
        """The content of `tokenizer/`."""
        with TemporaryDirectory() as scratch:
            saved = map(Path, self._tokenizer.save_pretrained(scratch))
            files = {path.name: path.read_bytes() for path in saved if path.is_file()}
        return files | {name: json.dumps(self.source.read_json(name)).encode() for name in MODEL_CONFIGS}

    def messages(self, tokens_P: NDArray[np.int32]) -> list[dict[str, str]] | None:
        """Traces keep only tokens. This undoes the chat template, for a prompt of one turn."""
        text = self._tokenizer.decode(tokens_P.tolist(), clean_up_tokenization_spaces=False)
        for layout in self._layouts:
            if match := layout.fullmatch(text):
                turns = match.groupdict()
                if not any(mark in "".join(turns.values()) for mark in self._tokenizer.all_special_tokens):
                    return [{"role": role, "content": content} for role, content in turns.items()]
        return None

    def _layout(self, roles: list[str], config: DataConfig) -> re.Pattern:
        turns = [{"role": role, "content": f"CONTENT0{role}"} for role in roles]
        pattern = re.escape(render(self._tokenizer, turns, config))
        for role in roles:
            pattern = pattern.replace(f"CONTENT0{role}", f"(?P<{role}>.*?)", 1)
        return re.compile(pattern, re.DOTALL)


def load_model(model: ModelConfig, data: DataConfig, is_guess: bool) -> ImportedModel | None:
    """The name in the traces is often a folder on another cluster, so only a name from a flag must load."""
    reason = "The traces name no model."
    if model.model_name_or_path:
        try:
            return ImportedModel(resolve_model(model), data)
        except InputError as error:
            if not is_guess:
                raise
            reason = f"The traces' model cannot be had. {error}"
    logger.warning("%s\nThe run will have token ids but no text. --model_name_or_path gives it both.", reason)
    return None
