"""The Jinja text of the templates that `chat_template_name` can name.

All text sits in string literals, so Jinja's rules for white space around tags never apply.
"""

import json

_R1_PREAMBLE = (
    "Below, a User brings a problem and an Assistant solves it. The Assistant works the problem out between "
    "<think> and </think>, then states the result between <answer> and </answer>, like this: "
    "<think> working </think> <answer> result </answer>."
)
_OLMO_SYSTEM = "You are Olmo, an AI assistant. Help the user as well as you can."
_RLZERO_BEFORE = "Work through the problem below, one step at a time.\n\n"
_RLZERO_AFTER = '\n\nEnd with a line of the form "Answer: ...", holding only your result.\n'
_BOXED_REQUEST = "\n\nWork through this one step at a time, and give the result inside \\boxed{}."

OLMO_CUES = {"olmo": "", "olmo_thinker": "<think>"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _turns(turn: str, *, start: str = "", between: str = "", cue: str = "") -> str:
    """`turn` is a Jinja expression of `message`; the others are plain text."""
    return (
        f"{{{{ {_literal(start)} }}}}"
        f"{{% for message in messages %}}{{{{ {turn} }}}}"
        f"{{% if not loop.last %}}{{{{ {_literal(between)} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {_literal(cue)} }}}}{{% endif %}}"
    )


def _tagged(ending: str, cue: str = "") -> str:
    turn = rf"'<|' + message.role + '|>\n' + message.content + {ending} + '\n'"
    return _turns(turn, cue=f"<|assistant|>\n{cue}")


def _chatml(role: str = "message.role", content: str = "message.content", cue: str = "") -> str:
    turn = rf"'<|im_start|>' + {role} + '\n' + {content} + '<|im_end|>\n'"
    return _turns(turn, cue=f"<|im_start|>assistant\n{cue}")


def _r1(cue: str) -> str:
    return _turns(rf"{_SPEAKER_AND_TEXT} + '\n'", start=f"{_R1_PREAMBLE}\n\n", between="\n\n", cue=cue)


def olmo_template(name: str, system_text: str = _OLMO_SYSTEM) -> str:
    """ChatML with a default system turn. Tools are listed in the system turn, and speak as `environment`."""
    functions = "(' <functions>' ~ (tools | tojson) ~ '</functions>' if tools else '')"
    system_turn = rf"'<|im_start|>system\n' + {_literal(system_text)} + {functions} + '<|im_end|>\n'"
    return f"{{% if messages[0].role != 'system' %}}{{{{ {system_turn} }}}}{{% endif %}}" + _chatml(
        role="('environment' if message.role == 'tool' else message.role)",
        content=f"message.content + ({functions} if loop.first and message.role == 'system' else '')",
        cue=OLMO_CUES[name],
    )


_SPEAKER_AND_TEXT = "message.role.capitalize() + ': ' + message.content"
_EOS_AFTER_ASSISTANT = "(eos_token if message.role == 'assistant' else '')"

REWORDED_TEMPLATES = {
    "r1_simple_chat": _r1("Assistant:"),
    "r1_simple_chat_postpend_think": _r1("Assistant: <think>"),
    "olmo": olmo_template("olmo"),
    "olmo_thinker": olmo_template("olmo_thinker"),
    "olmo_thinker_rlzero": _turns("message.content", start=_RLZERO_BEFORE, between="\n\n", cue=_RLZERO_AFTER),
    "qwen_instruct_user_boxed_math": _chatml(
        content=f"message.content + ({_literal(_BOXED_REQUEST)} if message.role == 'user' else '')"
    ),
}
"""These have the layout of open-instruct's templates of the same name, but not their English wording."""

NAMED_TEMPLATES = {
    "chatml": _chatml(),
    "tulu": _tagged(_EOS_AFTER_ASSISTANT),
    "tulu_thinker": _tagged(_EOS_AFTER_ASSISTANT, cue="<think>"),
    "zephyr": _tagged("eos_token"),
    "simple_chat": _turns(_SPEAKER_AND_TEXT, between="\n\n"),
    "simple_concat_with_space": _turns("message.content", between=" "),
    "simple_concat_with_new_line": _turns("message.content", between="\n"),
    **REWORDED_TEMPLATES,
}
