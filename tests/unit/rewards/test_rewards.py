"""The scorer as training uses it: token ids in, scores out, through real worker processes."""

import asyncio
import json
import pickle
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from pydantic import ValidationError
from support.paths import DATA
from support.scoring import TOKENIZER, completion, open_scorer, prepare, prompt, rewards, score
from tokenizers import Tokenizer

from grpo_core.algorithm.metrics import evaluation_metrics
from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Completion, Group, Score, Slot
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards import pool
from grpo_core.rewards.composition import compose
from grpo_core.rewards.metrics import reward_metrics
from grpo_core.rewards.sample import Check, TextSample, Verdict
from grpo_core.rewards.scorer import check_ground_truth, prepare_scoring

pytestmark = pytest.mark.slow

TOKENIZER.add_special_tokens(["<|end_7|>"])


def test_concurrent_groups_get_their_own_scores_and_special_tokens_count_only_for_length():
    spec = prepare(["sums", "max_length"], remap_verifier="Sums=GSM8K", max_length_verifier_max_length=10)

    async def score_all(scorer):
        group = [completion(f"{n}<|end_7|>") for n in range(5)]
        return await asyncio.gather(*(scorer.score(prompt({"sums": str(n)}), group) for n in range(5)))

    with open_scorer(spec) as scorer:
        groups = asyncio.run(score_all(scorer))
        assert rewards(score(scorer, prompt({"max_length": "3"}), "ab<|end_7|>", "ab")) == [10, 9]
    assert [rewards(group) for group in groups] == (10 * np.eye(5)).tolist()
    assert groups[0][0].parts == {"verifiable": 10, "verifier/gsm8k": 10}


def test_the_non_stop_penalty_follows_the_completions_finish_reason():
    with open_scorer(prepare(["gsm8k"], non_stop_penalty=True, non_stop_penalty_value=-1)) as scorer:
        scores = asyncio.run(
            scorer.score(prompt({"gsm8k": "1"}), [completion("1"), completion("1", "length")])
        )
    assert rewards(scores) == [10, -1]


def test_a_verifier_that_raises_is_an_error_and_not_a_zero():
    with open_scorer(prepare(["max_length"])) as scorer:
        (result,) = score(scorer, prompt({"max_length": "many"}), "text")
    assert result.reward is None
    assert "max_length: ValueError: expected a number of tokens" in result.error


@pytest.mark.slow
def test_a_tower_of_powers_scores_0_and_symbolic_answers_behind_it_still_score():
    with open_scorer(prepare(["math"], verifier_timeout=2)) as scorer:
        # Under some hash seeds SymPy gives up on the first tower at once. It always tries the second.
        answers = (r"\boxed{5^{5^{5^{5^5}}}}", r"\boxed{9^{9^9}}", r"\boxed{\sqrt{16}}")
        tower, endless, equal = score(scorer, prompt({"math": "4"}), *answers)
    assert (tower.reward, endless.reward, equal.reward) == (0, 0, 10)
    assert reward_metrics([endless, equal])["objective/math_timeout_rate"] == 0.5


def test_every_problem_is_reported_before_scoring_starts():
    with pytest.raises(InputError) as caught:
        prepare(["gsm8", "general-qualty", "math", "zzz"], reward_functions=["absent.py"])
    for words in ("did you mean 'gsm8k'", "did you mean 'general-quality'", "absent.py"):
        assert words in str(caught.value)
    assert "'zzz': choose from gsm8k" in str(caught.value)


def test_rows_without_a_verifier_need_a_reward_function():
    with pytest.raises(InputError, match="Some rows have no reward"):
        prepare(["", "gsm8k"])


def test_verifiers_are_neither_checked_nor_run_when_only_the_format_counts():
    spec = prepare(["code"], apply_verifiable_reward=False, apply_r1_style_format_reward=True)
    check_ground_truth(spec.config, "ifeval", "nonsense")
    with open_scorer(spec) as scorer:
        assert rewards(score(scorer, prompt({"code": ""}), "</think><answer>1</answer>", "1")) == [1, 0]


def test_ground_truths_are_checked_by_the_verifier_that_will_score_them():
    check_ground_truth(RewardConfig(), "mine", "nonsense")
    with pytest.raises(ValueError, match="instruction_id"):
        check_ground_truth(RewardConfig(remap_verifier=["mine=ifeval"]), "Mine", "nonsense")


def test_the_format_gate_and_the_full_score_hold_for_fractional_rewards():
    sample, correct = TextSample("</think> <answer>1</answer>"), [Check("gsm8k", Verdict(1.0))]
    settings = {
        "apply_r1_style_format_reward": True,
        "r1_style_format_reward": 0.5,
        "verification_reward": 2.5,
    }
    gated, additive = RewardConfig(**settings), RewardConfig(**settings, additive_format_reward=True)
    assert compose(gated, sample, correct).reward == gated.full_score == 2.5
    assert compose(additive, sample, correct).reward == additive.full_score == 3
    assert RewardConfig(additive_format_reward=True).full_score == 10


def test_metrics_average_each_verifier_over_its_own_rows_and_skip_failures():
    scores = [
        Score(10, {"verifiable": 10, "verifier/gsm8k": 10}),
        Score(0, {"verifiable": 0, "verifier/math": 0}),
        Score(None, error="down"),
    ]
    metrics = reward_metrics(scores)
    assert [metrics[f"objective/{name}_reward"] for name in ("verifiable", "gsm8k", "math")] == [5, 10, 0]
    assert reward_metrics(scores[2:]) == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remap_verifier": ["math"]}, "old=new"),
        ({"remap_verifier": ["math="]}, "old=new"),
        ({"reward_functions": ["a.py"], "reward_weights": [1, 2]}, "one number for each"),
        ({"apply_verifiable_reward": False}, "leaves no reward"),
        ({"apply_verifiable_reward": False, "reward_functions": ["a.py"]}, "need apply_verifiable_reward"),
    ],
)
def test_settings_that_disagree_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        RewardConfig(**settings)


def test_heavy_libraries_are_not_imported():
    heavy = {"torch", "transformers", "ray", "prefect", "sympy", "nltk", "langdetect"}
    code = f"import sys, grpo_core.rewards.scorer; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_samples_columns_match_in_any_spelling_and_an_exact_one_wins():
    row = pickle.loads(pickle.dumps(TextSample("", row={"Order No": "7", "A": 1, "a": 2}))).row
    assert (row["order_no"], row.get("ORDER NO"), row["A"], row["a"], row.get("b", 3)) == ("7", "7", 1, 2, 3)
    assert ("order_no" in row, "b" in row, list(row)) == (True, False, ["Order No", "A", "a"])
    with pytest.raises(KeyError, match="b"):
        row["b"]


def test_an_episodes_rewards_and_errors_reach_its_score():
    episodes = [
        replace(completion("4"), turn_rewards=(0.25, 0.5)),
        replace(completion("4"), error="tool down"),
    ]
    for aggregator, reward in (("last", 0.5), ("sum", 0.75)):
        config = RewardConfig(reward_aggregator=aggregator)
        with open_scorer(
            prepare_scoring(config, [""], TOKENIZER.to_str(), environment_rewards=True)
        ) as scorer:
            played, failed = asyncio.run(scorer.score(prompt(), episodes))
        assert played.reward == reward and failed == Score(None, error="tool down")


def test_only_good_tool_outputs_can_be_rewarded():
    good = {"tool_outputs": "4", "tool_errors": "", "timeouts": 0}
    infos = [good, good | {"tool_outputs": ""}, good | {"tool_errors": "NameError"}, good | {"timeouts": 1}]
    plain = completion("</think><answer>4</answer>")
    episodes = [*(replace(plain, tool_info=json.dumps(info)) for info in infos), plain]
    spec = prepare(["gsm8k"], only_reward_good_outputs=True, apply_r1_style_format_reward=True)
    with open_scorer(spec) as scorer:
        assert rewards(asyncio.run(scorer.score(prompt({"gsm8k": "4"}), episodes))) == [10, 1, 1, 1, 1]


def test_tags_that_the_tokenizer_calls_special_still_mark_the_answer():
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_special_tokens(["<think>", "</think>", "<answer>", "</answer>"])
    config = RewardConfig(num_reward_workers=1, apply_r1_style_format_reward=True)
    with open_scorer(prepare_scoring(config, ["gsm8k"], tokenizer.to_str())) as scorer:
        for line in (DATA / "cases" / "special-think-tokens.jsonl").read_text().splitlines():
            case = json.loads(line)
            tokens = np.array(tokenizer.encode(case["response"] + "<|end_7|>").ids, np.int32)
            sampled = Completion(tokens, np.zeros(len(tokens), np.float32), np.zeros_like(tokens), "stop")
            scores = asyncio.run(scorer.score(prompt({"gsm8k": case["ground_truth"]}), [sampled]))
            assert rewards(scores) == [case["expected"]]


def test_a_verifier_reads_only_what_the_policy_wrote_after_its_thinking():
    def episode(*turns):
        own = [np.full(len(turn), index % 2 == 0) for index, turn in enumerate(turns)]
        return replace(completion("".join(turns)), loss_mask_T=np.concatenate(own))

    plain = prompt({"gsm8k": "7"})
    thinking = replace(plain, tokens_P=completion("Assistant: <think>\n").tokens_T)
    episodes = [
        episode("Add.", r"\boxed{7}"),
        episode("Add.", "8", "So 7"),
        episode("Add.", "8<think>", "So 7"),
    ]
    with open_scorer(prepare(["gsm8k"])) as scorer:
        assert rewards(score(scorer, thinking, "Maybe 7", "Hm.</think>7")) == [0, 10]
        assert rewards(asyncio.run(scorer.score(plain, episodes))) == [0, 10, 0]


def test_a_frozen_worker_is_replaced_and_costs_no_right_answer_its_reward(monkeypatch):
    monkeypatch.setattr(pool, "_FROZEN_SECONDS", 0.2)
    before = set(psutil.Process().children())
    with open_scorer(prepare(["gsm8k"], verifier_timeout=0.5)) as scorer:
        assert rewards(score(scorer, prompt({"gsm8k": "7"}), "7")) == [10]
        (worker,) = (
            one for one in set(psutil.Process().children()) - before if "spawn_main" in str(one.cmdline())
        )
        worker.send_signal(signal.SIGSTOP)
        assert rewards(score(scorer, prompt({"gsm8k": "7"}), "7", "8")) == [10, 0]


@pytest.mark.parametrize(
    ("checks", "turn_rewards", "settings", "passes"),
    [
        ([Check("ifeval", Verdict(0.5)), Check("string_f1", Verdict(0.5))], (), {}, False),
        ([Check("gsm8k", Verdict(1)), Check("ifeval", Verdict(0))], (), {}, False),
        ([Check("gsm8k", Verdict(1)), Check("ifeval", Verdict(1))], (), {}, True),
        ([Check("mine", Verdict(1), 0.5, False), Check("shown", Verdict(0), 0, False)], (), {}, True),
        ([Check("gsm8k", Verdict(1)), Check("mine", Verdict(applies=False), 1, False)], (), {}, True),
        ([Check("gsm8k", Verdict(1)), Check("fault", Verdict(0), -1, False)], (), {}, True),
        ([Check("gsm8k", Verdict(1)), Check("brevity", Verdict(0.3), 1, False)], (), {}, True),
        ([Check("gsm8k", Verdict(1)), Check("length", Verdict(-2), 1, False)], (), {}, True),
        ([Check("gsm8k", Verdict(0)), Check("bonus", Verdict(5), 1, False)], (), {}, False),
        ([Check("mine", Verdict(1), 1, False), Check("length", Verdict(0.4), -1, False)], (), {}, True),
        ([Check("mine", Verdict(1), 1, False), Check("other", Verdict(0.4), 1, False)], (), {}, False),
        ([Check("fault", Verdict(1), -1, False)], (), {}, False),
        (
            [Check("gsm8k", Verdict(1)), Check("length", Verdict(2), -1, False)],
            (),
            {"apply_r1_style_format_reward": True},
            False,
        ),
        ([Check("gsm8k", Verdict(1))], (0, 0), {}, True),
        ([Check("gsm8k", Verdict(1))], (0.5,), {}, False),
        ([Check("passthrough", Verdict(0))], (0, 1), {}, True),
        ([], (-0.1, -0.1, 1), {"reward_aggregator": "sum"}, True),
        ([], (1, 0.9), {}, False),
        ([], (), {}, False),
    ],
)
def test_a_sample_passes_at_its_own_rows_full_score(checks, turn_rewards, settings, passes):
    pays = any(reward > 0 for reward in turn_rewards)
    result = compose(RewardConfig(**settings), TextSample(""), checks, turn_rewards, environment_pays=pays)
    metrics = evaluation_metrics([Group(Slot(0, 0), prompt(), (completion("a"),), (result,))], 10)
    assert metrics["eval/pass_at_1"] == passes


def test_an_evaluation_that_lost_samples_uses_the_rest_and_gives_bounds():
    scores = [(Score(10.0), Score(None)), (Score(0.0), Score(10.0)), (Score(None), Score(None))]
    metrics = evaluation_metrics(
        [Group(Slot(0, 0), prompt(), (completion("a"),) * 2, two) for two in scores], 10
    )
    assert (metrics["eval/pass_at_1"], metrics["eval/pass_at_2"]) == (0.75, 1)
    assert (metrics["eval/pass_at_1_low"], metrics["eval/pass_at_1_high"]) == pytest.approx((2 / 6, 5 / 6))


@pytest.mark.parametrize(("paid", "solved"), [(1.0, False), (0.4, False), (0.5, True), (1.5, True)])
def test_an_environment_that_reports_solved_decides(paid, solved):
    info = json.dumps({"rollout_state": {"info": {"game": {"solved": solved}}}})
    result = compose(RewardConfig(), TextSample(""), [], [paid], info)
    assert (result.reward >= result.full_score) == solved
