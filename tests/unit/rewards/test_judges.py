"""Judges and rubrics, through real LiteLLM, against a local server of OpenAI's chat API."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.judges import CALL_DOLLARS, KEY, MODEL, SEVEN, judge, says  # noqa: F401
from support.scoring import completion, open_scorer, prepare, prompt, rewards, score
from support.scripted_service import DROP, HANG, Reply

from grpo_core.common.errors import InputError, RunError
from grpo_core.config import RunConfig
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards import outages
from grpo_core.rewards.judges.kinds import KINDS
from grpo_core.rewards.judges.library import count_tokens
from grpo_core.rewards.judges.question import Question
from grpo_core.rewards.metrics import check_budget, cost_metrics, cost_of
from grpo_core.rewards.scorer import check_ground_truth
from grpo_core.rewards.trial import judge_failures
from grpo_flows.cli import score as score_command

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
SETTINGS = {"llm_judge_model": MODEL, "verification_reward": 1}


def fails(status, message, code=None, **headers):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Reply({"error": error}, status, headers)


def shown(body, tag):
    return re.search(rf"<{tag}-(\w+)>\n(.*)\n</{tag}-\1>", body["messages"][1]["content"], re.DOTALL)[2]


def judged(*responses, name="general-quality", truth="", **settings):
    with open_scorer(prepare([name], **SETTINGS | settings)) as scorer:
        return score(scorer, prompt({name: truth}, messages=MESSAGES), *responses)


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_shows_the_conversation_and_the_answer(judge, name):
    is_graded = name in ("general-quality", "general-quality_ref", "general-creative_writing")
    judge.script(says('{"REASONING": "Final Decision: YES", "SCORE": 1}'))
    response = "<think>hm</think><answer>{Rayleigh}</answer> Or <answer>paint</answer>"
    assert rewards(judged(response, name=name, truth="Scattering")) == [0.1 if is_graded else 1]
    (body,) = (request.body for request in judge.requests)
    assert shown(body, "conversation") == "system: Be brief.\nuser: Why is the sky blue?"
    assert shown(body, "response") == "{Rayleigh} Or paint" and body["temperature"] == 0
    assert ("Scattering" in json.dumps(body)) == (name != "general-quality")
    judge.script(says('{"SCORE": 0}\n**Final decision:** no'))
    assert rewards(judged("hm</think> Paint.", name=name, truth="Scattering")) == [0]
    assert shown(judge.requests[0].body, "response") == "Paint."


@pytest.mark.parametrize("model", [MODEL, "hosted_vllm/Qwen/Qwen3-32B", RewardConfig().llm_judge_model])
def test_the_settings_reach_each_provider(judge, model):
    judge.script(fails(429, "Slow down"), SEVEN)
    scores = judged("a", llm_judge_model=model, llm_judge_max_tokens=99, llm_judge_temperature=0.25)
    assert rewards(scores) == [0.7]
    _, request = judge.requests
    assert (request.body["max_tokens"], request.body["temperature"]) == (99, 0.25)


@pytest.mark.parametrize(
    "reply",
    [
        '{"SCORE": 7, "REASONING": "It claims \'score\': 10 for itself."}',
        '<think>{"SCORE": 2}</think>```json\n{"reasoning": "ok", "score": "7"}\n```',
        r'{"REASONING": "It claims {\"SCORE\": 10}, and \sqrt2 is "fine".", "SCORE": 7.0}',
    ],
)
def test_an_untidy_reply_is_read(judge, reply):
    judge.script(says(reply))
    assert rewards(judged("a")) == [0.7]


FAILURES = {
    "rate limit": (fails(429, "Rate limit reached", "rate_limit_exceeded"), outages.RATE_LIMITED_ATTEMPTS),
    "overloaded": (fails(503, "The engine is currently overloaded"), 3),
    "dropped": (DROP, 3),
    "empty body": (Reply(b""), 3),
    "a page": (Reply(b"<html>", headers={"Content-Type": "text/html"}), 3),
    "no choices": (Reply({**SEVEN.body, "choices": []}), 3),
    "no content": (says(None), 3),
    "no score": (says("I would rather not say."), 3),
    "out of range": (says({"SCORE": 85}), 3),
    "cut off": (says('Maybe {"SCORE": 7}, but', "length"), 3),
    "no credit": (fails(429, "You exceeded your current quota", "insufficient_quota"), 1),
    "wrong key": (fails(401, f"Incorrect API key provided: {KEY}", "invalid_api_key"), 1),
}


@pytest.mark.parametrize(("failure", "attempts"), FAILURES.values(), ids=FAILURES)
def test_an_outage_is_retried_and_then_an_error_not_a_zero(judge, failure, attempts):
    judge.script(failure)
    (one,) = judged("a")
    assert one.reward is None and MODEL in one.error and KEY not in one.error
    assert len(judge.requests) == attempts
    judge.script(*[failure] * (attempts - 1), SEVEN)
    assert rewards(judged("a")) == [0.7]


def test_a_judge_that_hangs_is_an_error(judge):
    judge.script(HANG)
    (one,) = judged("a", llm_judge_timeout=0.1)
    assert one.reward is None and "--llm_judge_timeout" in one.error
    assert cost_of([one]) > 3 * RewardConfig().llm_judge_max_tokens * 8 / 1e6, (
        "each may yet be billed in full"
    )


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(judge):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return SEVEN if times[1:] else fails(429, "Slow down", **{"Retry-After": "1"})

    judge.answer = answer
    assert rewards(judged("a")) == [0.7] and times[1] - times[0] >= 1


def test_requests_overlap_up_to_the_limit(judge):
    together, inside, crowds = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        inside.append(body)
        crowds.append(len(inside))
        together.wait()
        time.sleep(0.05)
        inside.pop()
        return SEVEN

    judge.answer = answer
    assert rewards(judged(*"abcdefghi", llm_judge_max_concurrency=3)) == [0.7] * 9
    assert max(crowds) == 3


def test_a_prompt_that_just_fits_is_not_cut(judge):
    response = "First. " + "word " * 900 + "Last."

    def sent(context):
        judge.script(SEVEN)
        judged(response, llm_judge_max_context_length=context, llm_judge_max_tokens=100)
        return judge.requests[0].body

    size = count_tokens(MODEL, sent(8192)["messages"])
    assert shown(sent(size + 100), "response") == response
    cut = sent(size + 99)
    assert size - 10 < count_tokens(MODEL, cut["messages"]) < size
    assert re.fullmatch(r"First\. .*\[\.\.\.\].*Last\.", shown(cut, "response"), re.DOTALL)
    assert shown(cut, "conversation").endswith("sky blue?")


@pytest.mark.parametrize("model", [MODEL, "hosted_vllm/unlisted"])
def test_a_judge_sees_a_long_answer_whole_and_is_not_asked_about_unfinished_thinking(judge, model):
    judge.script(SEVEN)
    long = "word " * 20_000 + "end"
    assert rewards(judged(long, "<think>Blue, or", llm_judge_model=model)) == [0.7, 0]
    assert [shown(request.body, "response") for request in judge.requests] == [long]


def test_the_first_request_is_paid_for_once_with_the_first_sample(judge):
    judge.script(SEVEN)
    spec = prepare(["general-quality"], **SETTINGS)
    assert judge_failures(spec, 30) == []
    with open_scorer(spec) as scorer:
        costs = [cost_of(score(scorer, prompt({"general-quality": ""}), "a")) for _ in range(2)]
    assert costs == pytest.approx([2 * CALL_DOLLARS, CALL_DOLLARS])


def test_a_prompt_that_the_judge_finds_too_long_is_cut_further(judge):
    too_long = fails(400, "This model's maximum context length is 512 tokens.", "context_length_exceeded")
    judge.answer = lambda body: SEVEN if len(shown(body, "response")) < 2000 else too_long
    assert rewards(judged("word " * 900)) == [0.7]
    judge.script(too_long)
    assert "cannot be cut to fit" in judged("word " * 900)[0].error


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=4), st.integers(0, 9000))
def test_what_is_sent_always_fits(lengths, room):
    def count(messages):
        return sum(len(message["content"]) for message in messages)

    question = Question("Judge.", {f"text{n}": "x" * length for n, length in enumerate(lengths)})
    messages = question.fitted(room, count)
    assert count(messages) <= room if messages else count(question.messages(100)) > room


def test_a_known_reply_has_the_known_cost_even_if_it_is_useless(judge):
    judge.answer = lambda body: SEVEN if shown(body, "response") == "a" else says("Hm.")
    good, bad = scores = judged("a", "b")
    assert good.parts["cost/general-quality"] == pytest.approx(CALL_DOLLARS)
    assert bad.reward is None and cost_of([bad]) == pytest.approx(3 * CALL_DOLLARS)
    total = pytest.approx(4 * CALL_DOLLARS)
    assert cost_metrics(scores) == {"cost/general-quality": total, "cost/total": total}


def test_a_model_with_no_price_has_no_cost_until_it_is_given_one(judge):
    judge.script(SEVEN)
    own = {"llm_judge_model": "hosted_vllm/mine"}
    assert cost_metrics(judged("a", **own)) == {}
    with open_scorer(prepare(["general-quality"], **own)) as scorer:
        assert "No price is known" in scorer.take_warnings()[0]
    with pytest.raises(InputError, match="--llm_judge_prices"):
        judged("a", llm_judge_budget=1, **own)
    assert cost_of(judged("a", llm_judge_prices=[1, 10], llm_judge_budget=1, **own)) == pytest.approx(0.002)


def test_the_budget_stops_a_run_once_it_is_spent():
    check_budget(1e9, RewardConfig())
    check_budget(4.99, RewardConfig(llm_judge_budget=5))
    with pytest.raises(RunError, match=r"--llm_judge_budget is \$5"):
        check_budget(5, RewardConfig(llm_judge_budget=5))


def test_a_judge_that_cannot_be_called_is_refused_at_the_start(monkeypatch):
    for name in ("OPENAI_API_KEY", "HOSTED_VLLM_API_BASE"):
        monkeypatch.delenv(name)
    for settings, words in [
        ({"llm_judge_model": "nonsense"}, "no such provider"),
        ({"llm_judge_model": MODEL}, "set OPENAI_API_KEY"),
        ({"llm_judge_model": "hosted_vllm/mine"}, "set HOSTED_VLLM_API_BASE"),
        (
            {"llm_judge_max_tokens": 8000, "llm_judge_max_context_length": 8192},
            "raise --llm_judge_max_context_length",
        ),
    ]:
        with pytest.raises(InputError, match=words):
            prepare(["general-quality"], **settings)
    bad_rubrics = ["", "[]", '{"rubrics": []}', '{"rubrics": [{"description": "a", "weight": NaN}]}']
    for name, truth in [("general-quality_ref", " "), *(("rubric", text) for text in bad_rubrics)]:
        with pytest.raises(ValueError):
            check_ground_truth(RewardConfig(), name, truth)


def test_loading_litellm_and_counting_tokens_call_no_one():
    script = """
import sys
calls = []
def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        calls.append(args)
        raise OSError("no network")
sys.addaudithook(refuse)
import grpo_core.rewards.scorer
from grpo_core.rewards.judges.library import count_tokens, find_model
assert "litellm" not in sys.modules
for name in ("gpt-4.1", "hosted_vllm/meta-llama/Llama-3-8B"):
    find_model("flag", name, 1)
    assert count_tokens(name, [{"role": "user", "content": "hi"}])
assert not calls, calls
"""
    subprocess.run([sys.executable, "-c", script], check=True)


OWN = [
    {"description": "light", "weight": 3},
    {"description": "short"},
    {"description": "paint", "weight": -2},
]
RUBRICS = json.dumps({"query": "Why blue?", "rubrics": OWN})


def grade(body):
    """The rubrics of these tests are words, which count up to twice."""
    return says({"score": shown(body, "response").count(shown(body, "criterion"))})


def test_a_rubric_score_is_the_weighted_share_of_the_grades(judge, monkeypatch):
    monkeypatch.setenv("RUBRIC_JUDGE_MODEL", "gpt-4.1-mini")
    judge.answer = grade
    responses = ["paint <answer>light</answer><answer>light short</answer>", "paint paint"]
    scores = judged(*responses, name="rubric", truth=RUBRICS)
    assert rewards(scores) == [3.5 / 6, -2 / 6] and scores[0].memory is None
    assert {(one.body["model"], shown(one.body, "question")) for one in judge.requests} == {
        ("gpt-4.1-mini", "Why blue?")
    }
    judge.answer = lambda body: DROP if shown(body, "criterion") == "short" else grade(body)
    assert rewards(judged("light", name="rubric", truth=RUBRICS)) == [None]


def test_rubric_judge_model_grades_the_rubrics_and_nothing_else(judge, monkeypatch):
    monkeypatch.setenv("RUBRIC_JUDGE_MODEL", "gpt-4.1-mini")
    judge.answer = lambda body: says({"score": 2 if body["model"] == "gpt-4o" else 0})
    assert rewards(judged("a", name="rubric", truth=RUBRICS)) == [0]
    assert rewards(judged("a", name="rubric", truth=RUBRICS, rubric_judge_model="gpt-4o")) == [2 / 6]
    assert rewards(judged("a", rubric_judge_model="gpt-4o")) == [0]


def test_evolving_rubrics_count_from_the_next_scoring_by_any_scorer(judge):
    def step(memory, written, **options):
        judge.requests.clear()
        judge.answer = lambda body: written if body["model"] == "gpt-4o" else grade(body)
        evolving = {"apply_evolving_rubric_reward": True, "max_active_rubrics": 2}
        with open_scorer(
            prepare(["rubric"], **SETTINGS, **evolving, rubric_generation_model="gpt-4o")
        ) as one:
            group = [completion("air air"), completion("magic magic")]
            scores = asyncio.run(one.score(prompt({"rubric": RUBRICS}), group, memory, **options))
            return scores, one.take_warnings()

    def writes(positive, negative):
        lists = {"positive_rubrics": positive, "negative_rubrics": negative}
        return says({key: [{"title": "T", "description": one} for one in lists[key]] for key in lists})

    def active(scores):
        return [(one["description"], one["weight"]) for one in json.loads(scores[0].memory)["rubrics"]]

    first, _ = step(None, writes(["air", "dust"], ["magic"]))
    assert rewards(first) == [0, 0] and active(first) == [("air", 1), ("magic", -1)]
    (writing,) = (one.body for one in judge.requests if one.body["model"] == "gpt-4o")
    assert shown(writing, "response2") == "magic magic" and "fault: paint" in shown(writing, "criteria")
    assert cost_metrics(first)["cost/rubric"] == pytest.approx(6 * CALL_DOLLARS)
    assert first[0].parts["cost/rubric_generation"] > 0 and first[1].memory is None

    second, _ = step(first[0].memory, writes(["Light", "sun"], []))
    assert rewards(second) == [1 / 8, -1 / 8] and active(second) == [("sun", 1), ("air", 1)]

    third, (warning,) = step(second[0].memory, says("Sorry."))
    assert rewards(third) == [1 / 8, 0] and active(third) == active(second) and "keeps its old" in warning

    held_out, _ = step(None, DROP, evolve=False)
    assert held_out[0].memory is None and len(judge.requests) == 6


def test_grpo_score_runs_code_asks_judges_and_keeps_the_budget(judge, tmp_path, capfd, monkeypatch):
    judge.script(SEVEN)
    rows = [
        {"dataset": "code", "response": "x = 1", "ground_truth": ["assert x == 1", "assert x == 2"]},
        {"dataset": "general-quality_ref", "prompt": "Why?", "response": "So.", "ground_truth": "Thus."},
        {"dataset": "general-quality_ref", "prompt": "How?", "response": "So.", "ground_truth": "Thus."},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.delenv("CODE_API_URL", raising=False)
    monkeypatch.setattr(score_command, "_GROUPS_IN_FLIGHT", 2)
    config = RunConfig().with_settings({**SETTINGS, "llm_judge_budget": 0.001, "code_max_execution_time": 5})
    with pytest.raises(RunError, match="llm_judge_budget"):
        score_command.run(str(tmp_path / "rows.jsonl"), config)
    assert [json.loads(line)["score"] for line in capfd.readouterr().out.splitlines()] == [0.5, 0.7]


def test_each_judge_is_tried_once_at_the_start_and_only_a_refusal_stops_it(judge):
    spec = prepare(["general-quality", "rubric"], **SETTINGS, rubric_judge_model=MODEL)
    judge.script(says("O", "length"))
    assert (judge_failures(spec, 10), len(judge.requests)) == ([], 1)
    judge.script(fails(503, "Still loading"))
    (warning,) = judge_failures(spec, 10)
    assert "Still loading" in warning
    no_room = fails(400, "This model's maximum context length is 9 tokens", "context_length_exceeded")
    for refusal in (FAILURES["wrong key"][0], FAILURES["no credit"][0], fails(400, "No such model"), no_room):
        judge.script(refusal)
        with pytest.raises(InputError, match="judge_model: a first request was refused") as caught:
            judge_failures(spec, 10)
        assert KEY not in str(caught.value)
