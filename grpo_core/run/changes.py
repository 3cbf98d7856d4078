"""What may differ from a run's record when its stored steps are taken up again."""

import json
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.run.inputs import Inputs
from grpo_core.store.folder import RunFolder

# Changing one of these would change what the stored steps do to the model.
_FIXED: tuple[str, ...] = ("load_ref_policy", "ref_policy_update_freq", "optimizer_type")
_FIXED += ("use_peft", "lora_r", "lora_alpha", "lora_target_modules")
_FIXED += ("objective", "examples_per_step", "distill_top_k")


def changed_settings(folder: RunFolder, config: RunConfig) -> dict[str, str]:
    """In words, by setting."""
    before, now = folder.stored_config().leaves(), config.leaves()
    return {n: f"{n}: {json.dumps(before[n])} -> {json.dumps(now[n])}" for n in now if now[n] != before[n]}


def check_resume(config: RunConfig, inputs: Inputs, folder: RunFolder) -> dict[str, str]:
    """Returns all that differs, in words. Raises if a resume cannot take it."""
    record, changes = folder.require_record(), changed_settings(folder, config)
    refused = _against_the_weights(changes, inputs, record)
    if record["reward_hashes"] != inputs.scoring.hashes:
        changes["reward_hashes"] = "the code of the reward functions"
    if record["tool_hashes"] != inputs.episodes.hashes:
        changes["tool_hashes"] = "the code of the tools"
    if record["eval_fingerprint"] != inputs.eval_fingerprint:
        changes["eval_fingerprint"] = "the held-out prompts"
    if "seed" in changes:
        refused.append(changes["seed"])
    if record["data_fingerprint"] != inputs.data_fingerprint:
        refused.append("the training prompts (their files, mixture, template or length limit)")
    if refused:
        heading = f"{folder.url} has stored steps, which these changes would invalidate:"
        advice = "Undo them, choose another --run_name, or for new data branch with `grpo train --from`."
        advice = advice if config.is_grpo else "Undo them, or choose another --run_name."
        raise InputError("\n  ".join([heading, *refused]) + f"\n{advice}")
    return changes


def check_inheritance(config: RunConfig, inputs: Inputs, source: RunFolder, kept_steps: int) -> None:
    """The kept steps must lead to the same weights as they did in the source."""
    if refused := _against_the_weights(changed_settings(source, config), inputs, source.require_record()):
        heading = f"The first {kept_steps} steps of {source.url} cannot be kept with these changes:"
        raise InputError("\n  ".join([heading, *refused]) + "\nUndo them, or start from step 0.")


def _against_the_weights(changes: dict[str, str], inputs: Inputs, record: dict[str, Any]) -> list[str]:
    refused = [changes[name] for name in _FIXED if name in changes]
    fingerprint = inputs.source.fingerprint()
    if record.get("model_fingerprint", fingerprint) != fingerprint:  # imported traces may name no model
        refused.append(f"the starting model: {inputs.source.name} is not the one that the run began with")
    return refused
