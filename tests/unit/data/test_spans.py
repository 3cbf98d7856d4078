"""The tokens in SFT's loss are the assistant's, under our templates and those of real models."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_core.config.data import DataConfig
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.data.spans import AnswerFinder, turn_closers

CHAT = [
    {"role": "user", "content": "Ask one?"},
    {"role": "assistant", "content": "Reply é 1."},
    {"role": "user", "content": "Reply é 1. Ask two?"},
    {"role": "assistant", "content": "Reply 2."},
]
# Each with the token that ends an answer. TRL's package has copies of the models' own templates.
REAL = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "olmo3_instruct": "</s>",
    "olmo3_think": "</s>",
    "smollm2": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "phi4": "<|im_end|>",
    "mistral": "</s>",
    "gptoss": "<|return|>",
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}


def tokenizer_for(template):
    """Bytes, two merges that can straddle an answer's start, and the template's tags as special tokens."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĠR"]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, [("Ċ", "Ċ"), ("Ġ", "R")]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    tags = sorted(set(re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\w+_of_turn>", template)))
    special = {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": tags}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def real(name):
    if not (trl := find_spec("trl")):
        pytest.skip("needs trl, of the `test` extra")
    return Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def answers(template, messages, tools=()):
    """The stretches of text that are in the loss."""
    tokenizer = tokenizer_for(template)
    finder = AnswerFinder(tokenizer, DataConfig())
    ((ids, is_target),) = finder.tokenise([finder.mark(messages, tools)])
    marks = "".join("x" if flag else " " for flag in is_target)
    return [tokenizer.decode(ids[slice(*match.span())]) for match in re.finditer("x+", marks)]


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_trains_on_each_answer_and_its_closing_token(name):
    first, second = answers(real(name), CHAT)

    # What a model must write before its answer, such as empty reasoning, is part of it.
    lead = r"(\s|</?think>|<\|channel\|>final<\|message\|>)*"
    assert re.fullmatch(rf"{lead}Reply é 1\.<[^>]+>", first)
    assert re.fullmatch(rf"{lead}Reply 2\.{re.escape(REAL[name])}", second)
    tokenizer = tokenizer_for(real(name))
    assert tokenizer.decode(turn_closers(tokenizer, DataConfig())) == REAL[name]


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_named_template_trains_on_answers_and_always_learns_to_stop(name):
    first, second = answers(NAMED_TEMPLATES[name], CHAT)
    lead = "\n\nAssistant: " if name == "simple_chat" else r"\s*"  # it has no cue, so the model writes that
    assert re.fullmatch(rf"{lead}Reply é 1\.(</s>|<\|im_end\|>)?", first)
    assert re.fullmatch(rf"{lead}Reply 2\.(</s>|<\|im_end\|>)", second)


def test_qwen3_drops_earlier_reasoning_and_trains_on_the_last():
    thinking = [
        t | {"content": f"<think>\nhm\n</think>\n\n{t['content']}"} if i % 2 else t
        for i, t in enumerate(CHAT)
    ]
    assert answers(real("qwen3"), thinking) == [
        "Reply é 1.<|im_end|>",
        "<think>\nhm\n</think>\n\nReply 2.<|im_end|>",
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "olmo3_instruct", "gptoss"])
def test_a_tool_call_is_trained_on_and_its_output_is_not(name):
    schema = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 41}}}
    messages = [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "OUTPUT"}, CHAT[3]]

    first, second = answers(real(name), messages, [{"type": "function", "function": schema}])

    assert re.search(r"add.*41.*<\|\w+\|>$", first, re.DOTALL)
    assert "Reply 2." in second
    assert not re.search("OUTPUT|Adds|Ask", first + second)


def test_a_template_that_leaves_out_a_tool_call_is_refused():
    call = {"function": {"name": "add", "arguments": {}}}
    with pytest.raises(ValueError, match="leaves out the tool_calls of turn 2"):
        answers(
            NAMED_TEMPLATES["chatml"], [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
        )


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "olmo3_think", "tulu_thinker", "olmo_thinker_rlzero"]
)
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_the_last_answer_keeps_its_reasoning_and_follows_the_cue_that_a_model_will_see(name, opening):
    tokenizer = tokenizer_for(NAMED_TEMPLATES.get(name) or real(name))
    answer = {"role": "assistant", "content": f"{opening}hm\n</think>\n\nYes."}

    text, ((start, end),), warning = AnswerFinder(tokenizer, DataConfig()).mark([CHAT[0], answer], ())

    assert text[:start] == tokenizer.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    assert re.search(r"hm\n</think>\n\nYes\.<[^>]+>$", text[start:end])
    assert (text.count("<think>") <= 1, warning) == (True, "")


def test_an_answer_that_the_template_cannot_show_as_given_is_noted():
    finder = AnswerFinder(tokenizer_for(NAMED_TEMPLATES["tulu_thinker"]), DataConfig())
    assert finder.mark(CHAT[:2], ()).warning == "prompt_mismatch"
    assert finder.mark([CHAT[0], CHAT[1] | {"reasoning_content": "hm"}], ()).warning == "no_reasoning"


def test_a_template_that_leaves_an_answer_out_is_refused():
    with pytest.raises(ValueError, match="leaves out or rewrites turn 2"):
        answers("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", CHAT)


@given(st.lists(st.text("ab\n é<|>", min_size=1).filter(str.strip), min_size=2, max_size=6))
def test_the_loss_holds_the_answers_whatever_they_say(texts):
    texts = [text.lstrip("\n") for text in texts]  # that line end would share a token with the template's
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    assert answers(NAMED_TEMPLATES["chatml"], messages) == [f"{text}<|im_end|>" for text in texts[1::2]]
