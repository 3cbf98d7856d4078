"""Makes a run folder from open-instruct's traces, so that they can be queried, reported and replayed."""

import hashlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.algorithm.metrics import batch_metrics
from grpo_core.analysis.trace_files import SortedTraces, TracedSample, find_traces
from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import FilteredGroup, Group, Prompt, Score, Slot, Status
from grpo_core.config import RunConfig
from grpo_core.config.data import DataConfig
from grpo_core.config.loading import load_config
from grpo_core.config.run_config import ModelConfig
from grpo_core.data.templates import apply_template_settings, render
from grpo_core.learner.pretrained import resolve_model
from grpo_core.models.source import ModelSource
from grpo_core.store.folder import MODEL_CONFIGS, RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.record import RunRecord
from grpo_core.store.schema import to_table

logger = logging.getLogger("grpo")

_REPAIRS = {
    "repeated": "are of steps that were written again later, and are left out",
    "padded": "have logprobs over the prompt too, which are cut off",
    "unknown": "lack some or all logprobs. Those tokens are stored as NaN, and a replay leaves them out",
    "tools": "called tools. Four or more logprobs of 0 in a row are taken for a tool's output, and masked",
    "regrouped": "are in steps where prompt_idx does not follow the prompts, so they are grouped by prompt",
}
# The settings that traces do not hold, and whose guesses a user is most likely to have to correct.
INFERRED = (
    *("num_unique_prompts_rollout", "num_samples_per_prompt_rollout", "response_length", "temperature"),
    *("verification_reward", "advantage_normalization_type", "learning_rate", "loss_fn", "beta"),
)
_NOT_IN_TRACES = ("model_step", "num_steps_off_policy", "time/", "batch/filtered")


class ImportedModel:
    """What an import takes from the model that sampled the traces: its small files, never its weights."""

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


def import_traces(url: str, flags: Sequence[str] = ()) -> RunFolder:
    """`flags` are laid over the settings that the traces tell. All lines are checked before any is stored."""
    files = find_traces(url)
    run_name = re.sub(r"[^\w.+=@, -]", "_", str(files.metadata.get("run_name") or files.run_name))
    told = {"run_name": run_name.lstrip(".+=@, -")[:200] or "imported"}
    if (traced_model := str(files.metadata.get("model_name") or "unknown")) != "unknown":
        told["model_name_or_path"] = traced_model
    config = load_config(None, flags, overrides=told)
    folder = RunFolder.of(config)
    _check_unused(folder)
    model = _load_model(config.model, config.data, is_guess=config.model.model_name_or_path == traced_model)

    with TemporaryDirectory(prefix="grpo-import-") as scratch:
        traces = SortedTraces(files, Path(scratch))
        config = load_config(None, flags, overrides=told | _settings_of(traces, model))
        config = config.with_settings(config.objective_defaults())
        record: dict[str, Any] = {
            "start_time": files.metadata.get("timestamp"),
            "git_commit": files.metadata.get("git_commit"),
            "imported": {"files": files.shards, "metadata": files.metadata, "steps": traces.steps},
        }
        if model:
            pinned = {"model_name_or_path": model.source.name, "model_revision": model.source.revision}
            config = config.with_settings(pinned)
            record |= model.record()
        for name in ("rollouts", "metrics", "tokenizer"):  # of an import that was cut short
            folder.storage.remove(name)
        record |= {"settings": config.model_dump(mode="json"), "reward_hashes": {}}
        folder.write_record(RunRecord(**record, is_importing=True))
        for name, content in model.files().items() if model else ():
            folder.storage.write(f"tokenizer/{name}", content)
        _write_steps(traces, folder, config, model)
        folder.write_record(RunRecord(**record))

    for kind, repair in _REPAIRS.items():
        if count := traces.repairs[kind]:
            logger.warning(f"{count:,} sample(s) {repair}.")
    if traces.steps != list(range(len(traces.steps))):
        first, last, count = traces.steps[0], traces.steps[-1], len(traces.steps)
        logger.warning(f"The {count} traced steps from {first} to {last} are numbered from 0, with no gap.")
    return folder


def _check_unused(folder: RunFolder) -> None:
    record = folder.read_record()
    was_cut_short = record and record.is_importing and not folder.storage.names("rescored")
    if folder.storage.names("") and not was_cut_short:
        raise InputError(f"{folder.url} already exists. Choose another --run_name or --output_dir.")


def _groups(samples: list[TracedSample]) -> tuple[list[list[TracedSample]], bool]:
    """And whether `prompt_idx` was of use. It is the sample's index over the group size, which goes wrong
    once truncated samples have been dropped."""
    is_sound = len({(one.prompt_idx, one.prompt) for one in samples}) == len({s.prompt_idx for s in samples})
    runs = itertools.groupby(samples, lambda one: one.prompt_idx if is_sound else one.prompt)
    return [list(members) for _, members in runs], is_sound


def _settings_of(traces: SortedTraces, model: ImportedModel | None) -> dict[str, Any]:
    most: Any = Counter()  # its `|=` keeps the larger of two values
    for step in traces.steps:
        samples = traces.samples(step)
        groups, _ = _groups(samples)
        # Centring keeps the spread of a group's rewards, and standardising does not.
        pairs = [[(one.reward, one.advantage) for one in group] for group in groups]
        spreads = np.array([np.ptp(own, axis=0) for own in pairs])
        most |= {
            "num_unique_prompts_rollout": len(groups),
            "num_samples_per_prompt_rollout": max(2, *map(len, groups)),
            "max_prompt_token_length": max(len(one.prompt[0]) // 4 for one in samples),
            "response_length": max(len(one.completion.tokens_T) for one in samples),
            "reward": max(one.reward for one in samples),
            "is_scaled": not np.allclose(spreads[:, 0], spreads[:, 1], rtol=1e-3, atol=1e-4),
        }
        tokens = [np.frombuffer(group[0].prompt[0], np.int32) for group in groups]
        largest = np.concatenate([*tokens, *(one.completion.tokens_T for one in samples)]).max()
        if model and largest >= model.vocab_size:
            raise InputError(
                f"Step {step} has the token {largest}, but {model.source.name} has only {model.vocab_size}. "
                "Name the model that sampled the traces with --model_name_or_path."
            )
    settings: dict[str, Any] = dict(most)
    if 0 < (reward := settings.pop("reward", 0)) < RunConfig().rewards.full_score:
        settings["verification_reward"] = reward
    settings["advantage_normalization_type"] = "standard" if settings.pop("is_scaled", 0) else "centered"
    per_step = most["num_unique_prompts_rollout"] * most["num_samples_per_prompt_rollout"]
    return settings | {"total_episodes": len(traces.steps) * per_step}


def _write_steps(
    traces: SortedTraces, folder: RunFolder, config: RunConfig, model: ImportedModel | None
) -> None:
    table, settings, position = MetricsTable(folder.storage), config.model_dump(mode="json"), 0
    for step, traced_step in enumerate(traces.steps):
        members, is_sound = _groups(samples := traces.samples(traced_step))
        traces.repairs["regrouped"] += 0 if is_sound else len(samples)
        groups = [_filtered(group, step, position + i, model) for i, group in enumerate(members)]
        position += len(groups)
        metrics = batch_metrics(groups, step, config.sizes, config.rewards)
        metrics = {k: v for k, v in metrics.items() if not k.startswith(_NOT_IN_TRACES)}
        table.record(step, metrics)
        footer = Footer(settings, metrics, position)
        folder.rollouts.commit(step, to_table(step, groups, epoch_size=0), footer)


def _filtered(
    samples: list[TracedSample], step: int, position: int, model: ImportedModel | None
) -> FilteredGroup:
    """Traces have neither epochs nor policy versions: each group is a new position, sampled at its step."""
    tokens, datasets, truths = samples[0].prompt
    tokens_P = np.frombuffer(tokens, np.int32)
    prompt_id = hashlib.sha256(tokens + json.dumps([datasets, truths]).encode()).hexdigest()[:16]
    messages = model.messages(tokens_P) if model else None
    columns = json.dumps({"messages": messages} if messages else {})
    prompt = Prompt(prompt_id, tokens_P, datasets, truths, columns)
    completions = tuple(
        replace(one.completion, policy_versions_T=np.full(len(one.completion.tokens_T), step, np.int32))
        for one in samples
    )
    group = Group(Slot(0, position), prompt, completions, tuple(Score(one.reward) for one in samples))
    advantages = np.array([one.advantage for one in samples])
    return FilteredGroup(group, advantages, (Status.TRAINED,) * len(samples))


def _load_model(model: ModelConfig, data: DataConfig, is_guess: bool) -> ImportedModel | None:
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
