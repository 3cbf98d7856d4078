"""Each template gives the text that it should, and a prompt has one BOS."""

import pytest
from support.tokenising import OWN_TEMPLATE, byte_tokenizer
from transformers import AutoTokenizer

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.data.templates import apply_template_settings, render, template_warnings

CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
]
CHATML = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in CHAT)
TULU = "<|system|>\nS\n<|user|>\nU\n<|assistant|>\nA</s>\n<|user|>\nV\n<|assistant|>\n"
R1_TURNS = "\n\nSystem: S\n\n\nUser: U\n\n\nAssistant: A\n\n\nUser: V\n"


def rendered(messages=CHAT, tokenizer=None, **settings):
    config, tokenizer = DataConfig(**settings), tokenizer or byte_tokenizer()
    apply_template_settings(tokenizer, config)
    return render(tokenizer, messages, config)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (None, "[system] S [user] U [assistant] A [user] V [assistant]"),
        (None, "[system] S [user] U [assistant] A [user] V [assistant]"),
        ("chatml", CHATML + "<|im_start|>assistant\n"),
        ("olmo", CHATML + "<|im_start|>assistant\n"),
        ("olmo_thinker", CHATML + "<|im_start|>assistant\n<think>"),
        ("tulu", TULU),
        ("tulu_thinker", TULU + "<think>"),
        (
            "zephyr",
            "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
        ),
        ("simple_chat", "System: S\n\nUser: U\n\nAssistant: A\n\nUser: V"),
        ("simple_concat_with_space", "S U A V"),
        ("simple_concat_with_new_line", "S\nU\nA\nV"),
    ],
)
def test_a_template_gives_exactly_this_text(name, text):
    assert rendered(chat_template_name=name) == text


def test_reworded_templates_keep_the_layout_and_ask_for_the_format():
    r1 = rendered(chat_template_name="r1_simple_chat")
    assert r1.endswith(R1_TURNS + "Assistant:") and "<answer>" in r1
    assert rendered(chat_template_name="r1_simple_chat_postpend_think") == r1 + " <think>"
    rlzero = rendered(CHAT[1:2], chat_template_name="olmo_thinker_rlzero")
    assert "\n\nU\n\n" in rlzero and "Answer: " in rlzero and "<|" not in rlzero
    boxed = rendered(CHAT[1:2], chat_template_name="qwen_instruct_user_boxed_math")
    assert boxed.startswith("<|im_start|>user\nU\n")
    assert boxed.endswith("\\boxed{}.<|im_end|>\n<|im_start|>assistant\n")


def test_olmo_adds_a_system_turn_in_the_tokenizers_words_and_chatml_adds_none():
    words = 'Be "kind" {{ 1 }} \\n é\n😀'
    system_turn = f"<|im_start|>system\n{words}<|im_end|>\n"
    own = "{% raw %}" + system_turn + "{% endraw %}{{ messages[0].content }}"
    plain = rendered(CHAT[1:2], byte_tokenizer(own), chat_template_name="chatml")
    assert plain == "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
    assert rendered(CHAT[1:2], byte_tokenizer(own), chat_template_name="olmo") == system_turn + plain
    fallback = rendered([{"role": "tool", "content": "T"}], byte_tokenizer(None), chat_template_name="olmo")
    assert fallback.startswith("<|im_start|>system\nYou are") and "<|im_start|>environment\nT" in fallback


@pytest.mark.parametrize("name", [None, *NAMED_TEMPLATES])
def test_a_prompt_is_never_evaluated_and_applying_twice_adds_one_bos(name):
    text = "{{ 7 * 7 }} {% raw %} {0} %s"
    tokenizer, settings = byte_tokenizer(), {"chat_template_name": name, "add_bos": True}
    prompt = rendered([{"role": "user", "content": text}], tokenizer, **settings)
    assert text in prompt
    assert prompt == "<s>" + rendered([{"role": "user", "content": text}], chat_template_name=name)
    assert rendered([{"role": "user", "content": text}], tokenizer, **settings) == prompt


def test_a_jinja_file_takes_arguments_and_is_saved_with_the_tokenizer(tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_bytes(b"\xef\xbb\xbf{{ messages[-1].content }}\r\n{{ '<think>' if enable_thinking }}\r\n")
    tokenizer, settings = byte_tokenizer(), {"chat_template_name": str(file), "add_bos": True}
    assert (
        rendered(CHAT, tokenizer, **settings, template_kwargs='{"enable_thinking": true}') == "<s>V\n<think>"
    )
    assert rendered(CHAT, tokenizer, **settings, template_kwargs={"enable_thinking": False}) == "<s>V\n"
    tokenizer.save_pretrained(tmp_path / "saved")
    assert rendered(CHAT, AutoTokenizer.from_pretrained(tmp_path / "saved")) == "<s>V\n"


def test_an_unused_argument_and_a_template_that_reads_the_clock_get_warnings():
    tokenizer = byte_tokenizer("{{ strftime_now('%Y') }}{{ tone }}" + OWN_TEMPLATE)
    unused, dated = template_warnings(tokenizer, DataConfig(template_kwargs={"tone": 1, "thinking": 1}))
    assert "never uses thinking" in unused and "today's date" in dated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "chat_template_name: .*no such file"),
        ("", "is empty"),
        ("a\n{% for %}", "mine.jinja cannot render.*line 2"),
        ("Question: {prompt}", "leaves the user's message out"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_template_file_is_explained(tmp_path, text, message):
    if text is not None:
        (tmp_path / "mine.jinja").write_text(text)
    with pytest.raises(InputError, match=message):
        rendered(chat_template_name=str(tmp_path / "mine.jinja"))


def test_a_tokenizer_that_lacks_what_the_settings_need_is_explained():
    with pytest.raises(InputError, match=r"no chat template.*--chat_template_name"):
        rendered(tokenizer=byte_tokenizer(None))
    with pytest.raises(InputError, match="no BOS token"):
        rendered(tokenizer=byte_tokenizer(bos=None), add_bos=True)
