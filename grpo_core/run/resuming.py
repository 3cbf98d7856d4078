"""What may differ from a run's record when its stored steps are taken up again."""

import json
import logging
import re

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.naming import NOT_LEARNING
from grpo_core.config.settings import all_settings
from grpo_core.objectives.inputs import Inputs
from grpo_core.run.format_1 import changes_of_rules
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

logger = logging.getLogger("grpo")

# Changing one of these would change what the stored steps do to the model.
_FIXED: tuple[str, ...] = ("ref_policy_update_freq", "optimizer_type", "learner_backend")
_FIXED += ("use_peft", "lora_r", "lora_alpha", "lora_target_modules", "load_in_4bit")
_FIXED += ("objective", "examples_per_step", "distill_top_k")
# These say where and how a run works, and leave its results alone.
_RUNNING_SECTIONS = ("checkpoints", "learners", "engines", "cluster", "tracking")
# What these name may move, as its content is compared.
_PLACES = {"output_dir", "model_name_or_path", "dataset_mixer_list", "dataset_mixer_eval_list", "exp_name"}
_PLACES |= {"chat_template_name", "system_prompt_override_file", "reward_functions", "tools", "rollout"}
_FORMAT_1_NOTICE = (
    "the rules of this release: the run began under an earlier one. It keeps its stored settings and steps, "
    "but new samples are graded, and its files read, by today's rules (CHANGELOG.md)"
)


def changed_settings(folder: RunFolder, config: RunConfig) -> dict[str, str]:
    """In words, by setting."""
    before, now = in_strings([folder.stored_config().flat(), config.flat()])
    return {n: f"{n}: {json.dumps(before[n])} -> {json.dumps(now[n])}" for n in now if now[n] != before[n]}


def check_resume(config: RunConfig, inputs: Inputs, folder: RunFolder) -> dict[str, str]:
    """Returns all that differs, in words. Raises if a resume cannot take it."""
    check_fp8_cache(config, folder, is_branch=False)
    record, changes = folder.require_record(), changed_settings(folder, config)
    refused = _against_the_weights(config, inputs, folder)
    if record.reward_hashes != in_strings(inputs.scoring.hashes):
        changes["reward_hashes"] = "the code of the reward functions"
    if record.tool_hashes != in_strings(inputs.episodes.hashes):
        changes["tool_hashes"] = "the code of the agent" if config.tools.rollout else "the code of the tools"
    if record.eval_fingerprint != inputs.eval_fingerprint:
        changes["eval_fingerprint"] = "the held-out prompts"
    if "seed" in changes:
        refused.append(changes["seed"])
    is_format_1, rows = record.format_version == 1, inputs.examples or inputs.prompts
    rules = [_FORMAT_1_NOTICE] if is_format_1 else []
    if record.data_fingerprint not in (inputs.data_fingerprint, is_format_1 and rows.fingerprint_as_read):
        if is_format_1 and (found := changes_of_rules(config, inputs, folder)):
            rules += found
        else:
            refused.append("the training prompts (their files, mixture, template or length limit)")
    if rules:
        changes["format"] = "\n    ".join(rules)
    if rows and rows.fingerprint != (record.rows_fingerprint or record.data_fingerprint):
        then = "a new pass over them begins" if config.objective.samples else "their order differs"
        changes["rows"] = f"the rows to train on, which are now {len(rows):,}, so {then}"
    if refused:
        heading = f"{folder.url} has stored steps, which these changes would invalidate:"
        advice = "Undo them, choose another --run_name, or for new data branch with `grpo train --from`."
        advice = advice if config.objective.samples else "Undo them, or choose another --run_name."
        if record.began_in_format:
            advice += f" `grpo resume {folder.url}` takes its stored settings."
        raise InputError("\n  ".join([heading, *refused]) + f"\n{advice}")
    return changes


def check_finished(folder: RunFolder, changes: dict[str, str]) -> None:
    """Raises if the changes ask for other results than the finished run has."""
    if "format" in changes:  # a hash that an earlier release made may differ from today's for the same file
        unknown = ("format", "rows", "eval_fingerprint", "reward_hashes", "tool_hashes")
        changes = {name: change for name, change in changes.items() if name not in unknown}
    if refused := [change for name, change in changes.items() if _changes_results(name, change)]:
        heading = f"{folder.url} has finished, with other settings than these:"
        advice = "For a new run, choose another --run_name. To go on with them, also make the run longer."
        raise InputError("\n  ".join([heading, *refused]) + f"\n{advice}")
    if changes:
        logger.warning("\n  ".join(["The run has finished, so these changes do nothing:", *changes.values()]))


def _changes_results(name: str, change: str) -> bool:
    if name in ("custom_loss", "custom_advantage"):  # a run's copy, whose folder is the hash of its code
        return len(set(re.findall(r"code/[0-9a-f]{16}/[^\"]+|null", change))) != 1
    is_running = name in all_settings() and all_settings()[name].section in _RUNNING_SECTIONS
    return not (is_running or name in _PLACES or name in NOT_LEARNING)


def check_inheritance(config: RunConfig, inputs: Inputs, source: RunFolder, kept_steps: int) -> None:
    """The kept steps must lead to the same weights as they did in the source."""
    if refused := _against_the_weights(config, inputs, source):
        heading = f"The first {kept_steps} steps of {source.url} cannot be kept with these changes:"
        raise InputError("\n  ".join([heading, *refused]) + "\nUndo them, or start from step 0.")


def check_fp8_cache(config: RunConfig, earlier: RunFolder, is_branch: bool) -> None:
    """The learner checks it before the first update. A resume repeats a failed check; a branch does not."""
    if not config.sampling.has_fp8_cache:
        return
    is_untried = is_branch and "time/total" not in MetricsTable(earlier.storage).row(0)
    if is_untried or not earlier.rollouts.footer(0).config.sampling.has_fp8_cache:
        raise InputError(
            f"{earlier.url} did not train its first step with an FP8 cache, and only that step can check "
            "that the model's keys fit FP8's range. Pass --vllm_kv_cache_dtype auto, or start from step 0."
        )


def _against_the_weights(config: RunConfig, inputs: Inputs, folder: RunFolder) -> list[str]:
    record, changes = folder.require_record(), changed_settings(folder, config)
    refused = [changes[name] for name in _FIXED if name in changes]
    # One may be added: a reference that never moves is the starting model, whenever it is loaded.
    if folder.stored_config().keeps_reference and not config.keeps_reference:
        refused.append("load_ref_policy: true -> false")
    fingerprint = inputs.source.fingerprint()
    if record.model_fingerprint not in (None, fingerprint):  # imported traces may name no model
        refused.append(f"the starting model: {inputs.source.name} is not the one that the run began with")
    return refused
