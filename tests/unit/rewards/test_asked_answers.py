"""An answer written as a shipped template or recipe asks for it is paid."""

import asyncio
import functools
from contextlib import ExitStack
from dataclasses import replace

import pytest
from jinja2 import Template
from support.scoring import completion, open_scorer, prepare, prompt, rewards

from grpo_core.config.loading import load_config
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.config.recipes import shipped_recipes

pytestmark = pytest.mark.slow

RECIPES = {name: load_config(name) for name in shipped_recipes()}
# Rows that name their own verifier, as do those of the other recipes, may name any of these.
ANSWERS = {"gsm8k": ("84", "74"), "math": (r"\frac{2}{9}", r"\frac{9}{2}")}
ANSWERS["code"] = tuple(f"```python\ndef f():\n    return {n}\n```" for n in (1, 2))
ANSWERS["ifeval"] = ("No commas", "Well, one")
TRUTHS = {
    "code": '["assert f() == 1"]',
    "ifeval": '[{"instruction_id": ["punctuation:no_comma"], "kwargs": [{}]}]',
}


def as_asked(text, answer, verifier):
    if verifier in ("gsm8k", "math"):
        if '"Answer: ..."' in text:
            answer = f"Twelve boxes hold 7 each.\n\nAnswer: {answer}"
        elif r"\boxed{}" in text:
            answer = rf"So $\boxed{{{answer}}}$, in 2 steps."
    if "<answer>" in text:
        answer = f"<answer> {answer} </answer>"
    opening = "" if text.endswith("<think>") else "<think>"
    return f"{opening} Perhaps 5, or 6. </think> {answer}" if "<think>" in text else answer


@pytest.fixture(scope="module")
def score():
    """A scorer stays on one event loop."""
    with ExitStack() as stack, asyncio.Runner() as runner:

        @functools.cache
        def scorer(needs_format):
            spec = prepare(ANSWERS, allow_unsandboxed_code=True, apply_r1_style_format_reward=needs_format)
            return stack.enter_context(open_scorer(spec))

        yield lambda row, group, needs_format: runner.run(scorer(needs_format).score(row, group))


def check(score, template, verifier, needs_format=False):
    messages = [{"role": "user", "content": "Solve it."}]
    text = Template(template).render(messages=messages, add_generation_prompt=True, eos_token="")
    row = prompt({verifier: TRUTHS.get(verifier, ANSWERS[verifier][0])})
    row = replace(row, tokens_P=completion(text).tokens_T)
    group = [completion(as_asked(text, answer, verifier)) for answer in ANSWERS[verifier]]
    assert rewards(score(row, group, needs_format)) == [10, 0], verifier


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_every_named_template(name, score):
    for verifier in ("gsm8k", "math"):
        check(score, NAMED_TEMPLATES[name], verifier)


@pytest.mark.parametrize(
    "name", [name for name, one in RECIPES.items() if one.data.verifier in (None, *ANSWERS)]
)
def test_every_recipe_that_a_rule_grades(name, score):
    config = RECIPES[name]
    for verifier in [config.data.verifier] if config.data.verifier else ANSWERS:
        check(
            score,
            NAMED_TEMPLATES[config.data.chat_template_name or "chatml"],
            verifier,
            config.rewards.apply_r1_style_format_reward,
        )
