"""The tags that set a response's thinking apart from its answer."""

import json
import re

from tokenizers import Tokenizer

# The last two of each are the channels of gpt-oss and Gemma 4.
_THINK = re.compile(r"<think(?:ing)?>|\[THINK\]|<\|channel\|>analysis|<\|channel>thought")
_END_THINK = re.compile(r"</think(?:ing)?>|\[/THINK\]|<\|channel\|>final|<channel\|>")
_OPENING = re.compile(rf"{_THINK.pattern}|<answer>")
_TAG = re.compile(rf"{_THINK.pattern}|{_END_THINK.pattern}|</?(?:answer|finish)>")
_KEPT_TOKEN = re.compile(rf"{_TAG.pattern}|<\|channel\|?>|<\|message\|>")
# Such as <|im_end|>. Decoding drops these, but a file of responses may still hold them.
_CONTROL_TOKEN = re.compile(r"<\|\w{1,40}\|>")


def keeping_tags(tokenizer: Tokenizer) -> Tokenizer:
    """One that still decodes these tags when it skips special tokens."""
    added = tokenizer.get_added_tokens_decoder().values()
    if not any(token.special and _KEPT_TOKEN.fullmatch(token.content) for token in added):
        return tokenizer
    described = json.loads(tokenizer.to_str())
    for token in described["added_tokens"]:
        token["special"] &= not _KEPT_TOKEN.fullmatch(token["content"])
    return Tokenizer.from_str(json.dumps(described))


def left_open(before: str, prefill: str = "") -> str:
    """The tag inside which a response begins, if any.

    Of the text `before` it only the very end counts, since instructions may mention a tag.
    """
    if (tags := _TAG.findall(prefill)) and _OPENING.fullmatch(tags[-1]):
        return tags[-1]
    return next((tag for tag in _OPENING.findall(before[-100:]) if before.rstrip().endswith(tag)), "")


def after_thinking(text: str) -> str:
    """Empty if the thinking never ended."""
    rest = _END_THINK.split(text)[-1]
    return "" if _THINK.search(rest) else _CONTROL_TOKEN.sub("", rest)


def spans(text: str, tag: str) -> list[str]:
    """What each closed pair of this tag holds."""
    pieces = re.split(f"</{tag}>", text, flags=re.IGNORECASE)[:-1]
    parts = [re.split(f"<{tag}>", piece, flags=re.IGNORECASE) for piece in pieces]
    return [part[-1].strip() for part in parts if len(part) > 1]


def without_answer_tags(text: str) -> str:
    return text.replace("<answer>", "").replace("</answer>", "").strip()
