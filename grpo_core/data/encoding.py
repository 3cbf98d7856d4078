"""Text to tokens, such that only a template, and never the text inside it, writes a special token."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"  # transformers takes seconds to import

BREAK = "\ufdd0"
"""No token spans one of these, and it is not itself encoded. Unicode keeps it for programs' own use."""


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """The characters of each token, if they were asked for."""


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special and len(token.content) > 1]
        self._anchor = special[0] if special else ""
        self._special_start = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'})(.)", re.DOTALL)

    def as_text(self, text: str) -> str:
        """With a `BREAK` inside each special token, which is then encoded as the characters that spell it."""
        return self._special_start.sub(rf"\1{BREAK}", text)

    def encode(self, texts: Sequence[str], with_offsets: bool = False) -> list[Encoded]:
        split = [text.split(BREAK) for text in texts]
        # After a special token, SentencePiece does not add the space that it gives the start of a text.
        pieces = [self._anchor * bool(i) + piece for own in split for i, piece in enumerate(own)]
        batch = self._tokenizer(
            pieces,
            add_special_tokens=False,  # the template writes them, so a BOS added here would be a second
            return_attention_mask=False,
            return_offsets_mapping=with_offsets,
            verbose=False,
        )
        all_ids = iter(batch["input_ids"])
        all_offsets = iter(batch["offset_mapping"] if with_offsets else ())
        found = []
        offsets: list[tuple[int, int]]
        for first, *others in split:
            ids, offsets, start = next(all_ids), next(all_offsets, []), len(first) + 1
            for piece in others:
                skipped, shift = bool(self._anchor), start - len(self._anchor)
                ids += next(all_ids)[skipped:]
                offsets += [(a + shift, b + shift) for a, b in next(all_offsets, [])[skipped:]]
                start += len(piece) + 1
            found.append(Encoded(ids, offsets))
        return found
