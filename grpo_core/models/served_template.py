"""The chat template that an export is served with."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def with_training_defaults(
    tokenizer: "PreTrainedTokenizerBase", system_prompt: str | None, arguments: Mapping[str, Any]
) -> "PreTrainedTokenizerBase":
    """A copy that renders a bare conversation as training did. What a caller gives still wins."""
    # Python's repr of JSON data is also its Jinja literal, so no text in it is ever evaluated.
    lines = [
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
        for name, value in arguments.items()
        if name.isidentifier()
    ]
    if system_prompt is not None:
        turn = {"role": "system", "content": system_prompt}
        has_own = "messages[0]['role'] in ['system', 'developer']"
        lines.append(f"{{% set messages = messages if {has_own} else [{turn!r}] + messages %}}")
    # Templates are rendered with `trim_blocks`, so these line ends leave no trace.
    start, own = "".join(f"{line}\n" for line in lines), tokenizer.chat_template
    served = copy.copy(tokenizer)
    if isinstance(own, dict):
        served.chat_template = {name: start + template for name, template in own.items()}
    elif own:
        served.chat_template = start + own
    return served
