"""Chooses the chat template, and renders conversations with it."""

import re
from collections.abc import Sequence

from grpo_core.common.errors import InputError
from grpo_core.common.files import read_text
from grpo_core.config.data import DataConfig
from grpo_core.config.named_templates import NAMED_TEMPLATES, OLMO_CUES, olmo_template
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.messages import Message
from grpo_core.envs.interface import Schema

_PROBE_TEXT = "grpo-flow probe"
_PROBE = [{"role": "user", "content": _PROBE_TEXT}]
_CHATML_SYSTEM_TURN = re.compile(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", re.DOTALL)


def apply_template_settings(tokenizer: Tokenizer, config: DataConfig) -> None:
    """Sets `tokenizer.chat_template`, which is saved with the tokenizer. A second call changes nothing."""
    name = config.chat_template_name
    if config.template_file:
        tokenizer.chat_template = read_text(config.template_file, "chat_template_name")
    elif name in OLMO_CUES and (system_text := _own_system_text(tokenizer, config)):
        tokenizer.chat_template = olmo_template(name, system_text)
    elif name in NAMED_TEMPLATES:
        tokenizer.chat_template = NAMED_TEMPLATES[name]
    elif name or not tokenizer.chat_template:
        lacks_one = "The tokenizer has no chat template of its own, as is usual for a base model."
        raise InputError(
            f"{f'No template is named {name}.' if name else lacks_one} "
            f"Set --chat_template_name to a Jinja file or one of {', '.join(sorted(NAMED_TEMPLATES))}."
        )

    origin = f"The chat template {name}" if config.template_file else "The chat template"
    try:
        probe = render(tokenizer, _PROBE, config)
    except ValueError as error:
        raise InputError(f"{origin} cannot render a lone user message: {error}") from error
    if _PROBE_TEXT not in probe.lower():
        raise InputError(f"{origin} leaves the user's message out of the prompt. It must use `messages`.")
    if config.add_bos:
        if not tokenizer.bos_token:
            raise InputError("add_bos is set, but the tokenizer has no BOS token.")
        if not probe.startswith(tokenizer.bos_token):
            # Jinja drops a line end after a comment, so the template still starts on a line of its own.
            tokenizer.chat_template = "{{ bos_token }}{# add_bos #}\n" + tokenizer.get_chat_template()


def read_system_prompt(config: DataConfig) -> str | None:
    file = config.system_prompt_override_file
    return read_text(file, "system_prompt_override_file").strip() if file else None


def render(
    tokenizer: Tokenizer,
    messages: list[Message],
    config: DataConfig,
    tools: Sequence[Schema] = (),
    add_generation_prompt: bool = True,
) -> str:
    """The whole text, special tokens included."""
    arguments = config.template_kwargs | ({"tools": [*tools]} if tools else {})
    arguments["add_generation_prompt"] = add_generation_prompt
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    # A template is a program of the user's or the model's, so it can fail in any way.
    except Exception as error:
        line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
        raise ValueError(f"the template failed{line}: {error}") from error


def invites_thinking(tokenizer: Tokenizer, config: DataConfig) -> bool:
    """Whether the cue opens `<think>`, or leaves the model to do so."""
    cue = render(tokenizer, _PROBE, config).lower().rpartition(_PROBE_TEXT)[2]
    template = tokenizer.get_chat_template()
    may_think = "enable_thinking" in template or "<|channel|>analysis" in template
    return "</think>" not in cue and ("<think>" in cue or may_think)


def template_warnings(tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """What `DataConfig.warnings` cannot know without the template's text."""
    template = tokenizer.get_chat_template()
    found = [
        f"The chat template never uses {name}, so that entry of template_kwargs does nothing."
        for name in config.template_kwargs
        if not re.search(rf"\b{re.escape(name)}\b", template)
    ]
    if "strftime_now" in template and "date_string" not in config.template_kwargs:
        found.append(
            "The chat template can write today's date into prompts. If it does, resuming on a later day "
            "needs this machine's prompt cache. For Llama, fix it with date_string in template_kwargs."
        )
    return found


def _own_system_text(tokenizer: Tokenizer, config: DataConfig) -> str | None:
    """The default system message of a ChatML tokenizer: the wording that its model was tuned on."""
    try:
        turn = _CHATML_SYSTEM_TURN.search(render(tokenizer, _PROBE, config))
    except ValueError:  # It has no template that works, and is about to get one.
        return None
    return turn[1] if turn else None
