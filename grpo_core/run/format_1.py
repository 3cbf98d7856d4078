"""Taking up a run that began in format 1, with its other defaults, names and rules for rows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from grpo_core.common.errors import InputError
from grpo_core.common.files import open_bytes
from grpo_core.config import RunConfig
from grpo_core.config.mixer import Source, parse_amount
from grpo_core.config.naming import run_name, run_url
from grpo_core.config.rewards import RewardConfig
from grpo_core.data.notes import note_clauses
from grpo_core.data.prompt_set import PromptSet
from grpo_core.objectives.inputs import Inputs
from grpo_core.store.folder import RunFolder
from grpo_core.store.migrations import format_1_identities, left_to_default
from grpo_core.store.storage import Storage

_MIXERS = ("dataset_mixer_list", "dataset_mixer_eval_list", "dataset_mixer_eval_list_splits")
_FILES = ("chat_template_name", "system_prompt_override_file")
# A number with a leading zero, a last `.0`, or any mark but a minus and a point.
_REWRITTEN = re.compile(r"(?=[^a-df-zA-DF-Z]{1,80}$)(-?0\d.*|.*([^-.0-9]|\.0+$).*)")


def check_no_earlier_name(config: RunConfig, name_for: Callable[[Mapping[str, Any]], str]) -> None:
    """Raises InputError if `config`, under a default name, would start again what format 1 began."""
    output_dir = config.run.output_dir.removesuffix("/") or "/"
    present = set(Storage(output_dir).names(""))
    for name in dict.fromkeys(map(name_for, format_1_identities(config))):
        if name in present and (folder := RunFolder(f"{output_dir}/{name}")).rollouts.steps():
            if RunFolder.of(config).read_record():  # the user has chosen to start anew
                return
            raise InputError(
                f"This command began {folder.url} under an earlier release, whose defaults were others. "
                f"`grpo resume {folder.url}` goes on with its stored settings and steps. For a new run with "
                f"today's defaults, add --run_name {run_name(config)}."
            )


def with_stored_defaults(config: RunConfig, stored: RunConfig) -> RunConfig:
    """A setting that the command leaves out stays what it was, though its default has changed."""
    names, values = left_to_default(config), stored.flat()
    if config.supervised.num_train_epochs or config.supervised.max_train_steps:
        names = [name for name in names if name != "total_episodes"]
    try:
        return config.with_settings({name: values[name] for name in names})
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"With the settings that {run_url(stored)} has stored: {problem}") from None


def changes_of_rules(config: RunConfig, inputs: Inputs, folder: RunFolder) -> list[str] | None:
    """How today's rules read the training files otherwise than format 1 did. None if that is not all.

    Its fingerprint covers what its rules made of the rows, so it still decides where no newer rule applies.
    Elsewhere a change shows only in the settings, the number of rows, or a row that a step has stored.
    """
    rows = inputs.examples or inputs.prompts
    found = [f"of the rows, {clause}" for clause in note_clauses(rows.notes)]
    with_commas = [source.name for source in config.data.sources("train") if _has_semicolons(source)]
    found += [f"numbers in {name} may have decimal commas" for name in with_commas]
    if _has_rewritten_truths(config.rewards, inputs.prompts):
        found.append("ground truths reach the verifier as the file has them")
    if not found or _row_settings(config) != _row_settings(folder.stored_config()):
        return None
    return found if _has_stored_rows(inputs, folder, cells_read_alike=not with_commas) else None


def _has_semicolons(source: Source) -> bool:
    if not re.search(r"\.(csv|tsv|txt)\b", source.name, re.IGNORECASE):
        return False
    with open_bytes(source.name) as stream:
        head = stream.read(2**12)
    return head.count(b";") >= head.count(b"\n") / 2


def _has_rewritten_truths(rewards: RewardConfig, prompts: PromptSet) -> bool:
    """Format 1 cut any solution at `####`, and rewrote numbers for gsm8k. The verifiers now read both."""
    pairs = (pair for p in prompts.as_read() for pair in zip(p.datasets, p.ground_truths, strict=True))
    return any(
        "####" in truth or (rewards.verifier_for(name) == "gsm8k" and _REWRITTEN.fullmatch(truth))
        for name, truth in pairs
    )


def _row_settings(config: RunConfig) -> list[Any]:
    """All that shapes the rows, but for the places of files, which may have moved."""
    data = config.data
    named = data.template_file is not None or data.chat_template_name, bool(data.system_prompt_override_file)
    amounts = [parse_amount(amount) for amount in data.dataset_mixer_list[1::2]]
    return [data.model_dump(exclude={*_MIXERS, *_FILES}), named, amounts, config.supervised.max_seq_length]


def _has_stored_rows(inputs: Inputs, folder: RunFolder, cells_read_alike: bool) -> bool:
    """Whether there are as many rows as there were, and each that a step holds is still among them."""
    size, footers = len((inputs.examples or inputs.prompts).as_read()), folder.rollouts.footers()
    # A prompt that is rendered otherwise may now fall on the other side of the limit.
    too_long = inputs.prompts.dropped.get("too_long", 0)
    if footers[-1].mixture_size not in (0, size) and not too_long and "templated" not in inputs.prompts.notes:
        return False
    known = {prompt.prompt_id for prompt in inputs.prompts.as_read()}
    known |= {example["prompt_id"][0].as_py() for example in inputs.examples.as_read()}
    own_steps = [step for step, footer in enumerate(footers) if footer.mixture == footers[-1].mixture]
    tables = (folder.rollouts.read(step, ["prompt_id"])[0] for step in own_steps)
    stored = {prompt_id for table in tables for prompt_id in table["prompt_id"].to_pylist()}
    return len(stored - known) <= too_long or not cells_read_alike  # an id hashes a row's cells
