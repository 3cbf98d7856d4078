"""Rewards that were written for TRL."""

import json
import math
from dataclasses import replace

import pytest
from support.scoring import completion, open_scorer, prepare, prompt, rewards, score

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.data.columns import map_row
from grpo_core.data.rows import Row
from grpo_core.rewards.sample import TextSample
from grpo_core.rewards.trial import function_failures
from grpo_core.rewards.trl_signature import TrlCall

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
FILE = """
def correct(completions, answer, log_extra, log_metric, **kwargs):
    log_extra("seen", [one[0]["content"] + "!" for one in completions])
    log_metric("size", len(completions))
    return [float(one[0]["content"] == truth) for one, truth in zip(completions, answer)]

async def short(prompts, completion_ids):
    return [-len(ids) if len(ids) > 1 else float("nan") for ids in completion_ids]
"""


def sample_of(response, **row):
    example = map_row(Row(row, "rows", "row 1"), DataConfig())
    return TextSample(response, example.datasets, example.ground_truths, json.loads(example.columns))


def seen_by(*samples):
    return TrlCall(samples).make(lambda **keywords: keywords)


@pytest.mark.parametrize("row", [{"prompt": CHAT}, {"prompt": CHAT, "question": "2+2?"}, {"messages": CHAT}])
def test_a_conversation_comes_as_messages(row):
    seen = seen_by(sample_of("4", **row))
    assert (seen["prompts"], seen["completions"]) == ([CHAT], [[{"role": "assistant", "content": "4"}]])


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_text_comes_as_text_with_a_list_for_each_column(column):
    row = {column: "2+2?", "dataset": "gsm8k", "ground_truth": "4", "level": 3}
    seen = seen_by(sample_of("4", **row), sample_of("5", **row))
    assert (seen["prompts"], seen["completions"]) == (["2+2?"] * 2, ["4", "5"])
    assert (seen["level"], seen["ground_truth"], seen["dataset"]) == ([3, 3], ["4", "4"], ["gsm8k"] * 2)
    assert "prompt" not in seen


@pytest.mark.parametrize("hint", ["", "even"])
def test_an_agents_row_with_no_prompt_comes_as_text(hint):
    assert seen_by(TextSample("4", row={"task": "2+2?", "hint": hint}))["completions"] == ["4"]


def test_a_completion_has_neither_a_tools_output_nor_the_prompts_open_tag():
    sample = sample_of("a <output>4</output> b", prompt="2+2?")
    with_tool, opened = (
        replace(sample, own_text="a \n b"),
        replace(sample, own_text=f"<think>{sample.response}"),
    )
    assert seen_by(with_tool, opened)["completions"] == ["a \n b", sample.response]


@pytest.mark.slow
def test_functions_in_a_file_score_a_group(tmp_path):
    (path := tmp_path / "mine.py").write_text(FILE)
    spec = prepare(reward_functions=[f"{path}:correct", f"{path}:short"], verification_reward=1)
    with open_scorer(spec) as scorer:
        scores = score(scorer, prompt(prompt=CHAT, messages=CHAT, answer="4"), "4", "five")
    assert rewards(scores) == [1, -len(completion("five").tokens_T)]
    assert scores[0].parts["function/correct/size"] == 2 and "function/short" not in scores[0].parts
    assert json.loads(scores[1].notes) == {"function/correct/seen": "five!"}
    with pytest.raises(
        InputError, match=r"correct takes answer, which the first row does not have.*solution"
    ):
        function_failures(spec, prompt(prompt=CHAT, messages=CHAT, solution="4"), 2, math.inf)


@pytest.mark.slow
def test_trls_own_rewards_give_what_they_give_there():
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    texts = ["<think>\nhm\n</think>\n4", "4", "a much longer answer"]
    samples = [replace(sample_of(text, prompt=CHAT), response_tokens=text.encode()) for text in texts]
    assert TrlCall(samples).make(think_format_reward) == [1, 0, 0]
    assert TrlCall(samples).make(get_soft_overlong_punishment(21, 2)) == [-1, 0, -0.5]
