"""Thinking that a model puts in a channel of its own is not taken for its answer."""

import pytest
from tokenizers import Tokenizer, decoders, models

from grpo_core.rewards.tags import after_thinking, keeping_tags

SPECIAL = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|return|>", "<|channel>", "<channel|>"]
ANALYSIS = "<|channel|>analysis<|message|>is it 3"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>", "4"),
        (ANALYSIS, ""),
        ("<|channel>thought is it 3<channel|>4", "4"),
        ("<|channel>thought is it 3", ""),
    ],
)
def test_only_the_last_channel_is_the_answer(response, answer):
    tokenizer = Tokenizer(models.BPE({chr(code): code - 32 for code in range(32, 127)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)

    assert after_thinking(keeping_tags(tokenizer).decode(tokenizer.encode(response).ids)) == answer
