"""Decodes a whole step's responses at once, to the text that the tokenizer gives for each."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import decoders, pre_tokenizers

from grpo_core.analysis.stored_run import StoredRun


def bulk_decoder(run: StoredRun) -> Callable[[pa.ListArray], list[str]]:
    """A byte-level token always stands for the same bytes, so Arrow can look them up, many times faster."""
    tokenizer = run.tokenizer
    if tokenizer is None or not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return lambda rows: [run.text_of(tokens.tolist()) for tokens in rows.to_numpy(zero_copy_only=False)]

    # A printable byte is written as itself, and the others as the characters from 256 on, in order.
    alphabet = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    printable = [code for code in alphabet if code < 256]
    codes = dict(zip(alphabet, printable + sorted(set(range(256)) - set(printable)), strict=True))
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    pieces = [b""] * (max(vocabulary.values()) + 2)  # the last is for the ids that only the model has
    for token, index in vocabulary.items():
        is_plain = index in added or not codes.keys() >= set(map(ord, token))
        pieces[index] = (
            tokenizer.decode([index]).encode() if is_plain else token.translate(codes).encode("latin-1")
        )
    pieces_V = pa.array(pieces, pa.large_binary())

    def decode(rows: pa.ListArray) -> list[str]:
        pieces_T = pieces_V.take(np.minimum(rows.values.to_numpy(), len(pieces_V) - 1))
        joined = pc.binary_join(
            pa.ListArray.from_arrays(rows.offsets, pieces_T), pa.scalar(b"", pa.large_binary())
        )
        return [text.decode(errors="replace") for text in joined.to_pylist()]

    return decode
