"""Whether the verifiers, templates, tools and files that settings name exist. It runs no user's code."""

import difflib
import os

from grpo_core.common.user_code import CodeReference
from grpo_core.config.data import DataConfig
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.config.naming import usual_dataset_column
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.run_config import RunConfig

# Their code is in the catalogues of `rewards` and `envs`, and takes much longer to import.
VERIFIER_NAMES = tuple(
    """gsm8k math strict_math ifeval ifeval_old flan string_matcher string_f1 puzzle
    re_search re_search_f1 max_length up_to_max_length passthrough code code_stdio
    general-quality general-quality_ref general-quality_rubric
    general-web_instruct_general_verifier general-factuality general-safety
    general-refusal general-creative_writing rubric""".split()  # noqa: SIM905
)
TOOL_NAMES = tuple(
    """python generic_sandbox serper_search s2_search jina_browse crawl4ai_browse generic_mcp dr_agent_mcp
    counter guess_number wordle""".split()  # noqa: SIM905
)


def unknown_verifier(name: str) -> str:
    """What to tell the user who gave that name."""
    if close := difflib.get_close_matches(name, VERIFIER_NAMES, n=1):
        return f"unknown verifier {name!r}: did you mean {close[0]!r}?"
    return f"unknown verifier {name!r}: choose from {', '.join(VERIFIER_NAMES)}"


def unknown_names(config: RunConfig) -> list[str]:
    return _verifier_problems(config.rewards, config.data.verifier) + _template_problems(config.data)


def own_reward_verifiers(config: RunConfig) -> frozenset[str] | None:
    """The `verifiers` of `map_row`."""
    if (config.data.dataset_column_is or usual_dataset_column(config)) == "label":
        return frozenset()
    return frozenset(VERIFIER_NAMES) if config.has_own_reward else None


def _template_problems(data: DataConfig) -> list[str]:
    if not data.names_no_template:
        return []
    name = str(data.chat_template_name)
    close = difflib.get_close_matches(name[:100].lower(), NAMED_TEMPLATES, n=1)
    hint = f"; did you mean {close[0]}?" if close else "."
    return [
        f"--chat_template_name: no template is named {name[:100]}{hint} Leave it out for the tokenizer's "
        f"own, or give a Jinja file or one of {', '.join(sorted(NAMED_TEMPLATES))}. A run that has begun "
        "with that name goes on with `grpo resume`."
    ]


def _verifier_problems(rewards: RewardConfig, verifier: str | None) -> list[str]:
    """A line for each name that is not a verifier's."""
    named = [("remap_verifier", name) for name in rewards.remap.values()]
    if verifier and (name := verifier.strip().lower()) not in rewards.remap:
        named.insert(0, ("verifier", name))
    in_use = dict.fromkeys(named if rewards.apply_verifiable_reward else ())
    return [f"--{flag}: {unknown_verifier(name)}" for flag, name in in_use if name not in VERIFIER_NAMES]


def missing_files(config: RunConfig) -> list[str]:
    """A line for each local file that is not on this machine. URLs and Hub ids are not judged."""
    data, model = config.data, config.model.model_name_or_path
    paths = {
        "model_name_or_path": model if model.startswith((".", "/", "~")) else None,
        "chat_template_name": data.template_file,
        "system_prompt_override_file": data.system_prompt_override_file,
    }
    missing = [
        (flag, path, "file or folder")
        for flag, path in paths.items()
        if path and "://" not in path and not os.path.exists(os.path.expanduser(path))
    ]
    mixers = {"dataset_mixer_list": data.sources("train"), "dataset_mixer_eval_list": data.sources("eval")}
    missing += [
        (flag, source.name, "file" if source.is_file else "file or folder. A Hub id has the form owner/name")
        for flag, sources in mixers.items()
        for source in sources
        if source.is_missing
    ]
    tools = [tool for tool in config.tools.tools if tool not in TOOL_NAMES]
    missing += [
        ("tools", tool, f"tool. Give file.py:name, module:name or one of {', '.join(sorted(TOOL_NAMES))}")
        for tool in tools
        if not CodeReference.parse(tool).target
    ]
    code = {"reward_functions": config.rewards.reward_functions, "tools": tools}
    code["rollout"] = [config.tools.rollout] if config.tools.rollout else []
    missing += [
        (flag, reference.target, "file" if reference.is_file else "module")
        for flag, words in code.items()
        for reference in map(CodeReference.parse, words)
        if reference.is_missing
    ]
    return [f"--{flag} {path}: no such {what}." for flag, path, what in dict.fromkeys(missing)]
