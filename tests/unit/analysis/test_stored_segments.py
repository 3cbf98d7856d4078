"""An episode of several segments is one sample: to the scorer, the metrics, the log and all its readers."""

import asyncio
import json
from dataclasses import asdict, replace

import pytest
from support import scoring
from support.stored import Writer, completion, encode, group

from grpo_core import RunReader
from grpo_core.algorithm.filters import filter_group
from grpo_core.algorithm.metrics import batch_metrics, evaluation_metrics
from grpo_core.analysis.changes import changes_of
from grpo_core.analysis.stored_run import open_run
from grpo_core.analysis.traces import write_traces
from grpo_core.analysis.training_rows import write_training_rows
from grpo_core.cluster.rescoring import rescore
from grpo_core.common.rollouts import AgentResult
from grpo_core.rewards.scorer import Scorer
from grpo_core.sampling.transcript import unstarted
from grpo_core.store.schema import to_groups, to_table, trained_samples


def episode(*answers, **result):
    """Segment i answers the prompt `ask i`."""
    *earlier, last = (
        replace(completion(text), prompt_P=encode(f"ask {i}")) for i, text in enumerate(answers)
    )
    agent = AgentResult(**result)
    messages = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": answers[-1]}]
    record = asdict(agent) | {"calls": len(answers), "segments": len(answers), "messages": messages}
    return replace(last, earlier=tuple(earlier), agent=agent, tool_info=json.dumps({"agent": record}))


NO_CALL = "The agent made no call."
GROUP = group("q", (episode("1", "22", "7"), 10.0), (episode("7", "3"), 0.0), (unstarted(NO_CALL), NO_CALL))


@pytest.fixture
def run(tmp_path):
    return Writer(tmp_path / "run").step(GROUP).evaluation(GROUP)


def test_each_segment_is_a_row_with_its_episodes_advantage(run):
    table, _ = run.folder.rollouts.read(0)

    assert table["advantage"].to_pylist() == [5, 5, 5, -5, -5, 0]
    assert table["segment_idx"].to_pylist() == [0, 1, 2, 0, 1, 0]
    assert table["is_final"].to_pylist() == [False, False, True, False, True, True]
    assert to_table(0, to_groups(table), 1000).equals(table)
    assert [sample.episode_length for sample in trained_samples(table)] == [7, 7, 7, 4, 4]


def test_metrics_count_episodes(run):
    config = run.config
    metrics = batch_metrics([filter_group(GROUP, config.filters)], 0, config.sizes, config.rewards)

    assert (metrics["scores"], metrics["batch/error_rate"], metrics["agent/segments"]) == (5, 1 / 3, 2.5)
    assert (metrics["batch/generated_tokens"], metrics["val/sequence_lengths_max"]) == (11, 7)
    assert evaluation_metrics([GROUP], 10.0)["eval/pass_at_1"] == 0.5


def test_a_query_sees_one_row_an_episode_unless_it_asks_for_segments(run):
    def responses(table):
        return RunReader(run.url).query(f"SELECT response FROM {table}")["response"].to_pylist()

    assert responses("rollouts") == responses("eval") == ["7", "3", ""]
    assert responses("segments") == responses("eval_segments") == ["1", "22", "7", "7", "3", ""]


def test_exports_have_every_segment_or_the_final_conversation(run, tmp_path):
    assert write_traces(open_run(run.url), None)[1] == 5
    write_training_rows(open_run(run.url), "sft", None, None)
    assert json.loads((tmp_path / "run/sft.jsonl").read_text())["messages"][-1]["content"] == "7"


@pytest.mark.slow
def test_a_rescore_grades_the_final_segment_and_keeps_the_rest(run):
    name = rescore(run.url, {"num_reward_workers": 1, "verification_reward": 2})

    again, original = run.folder.rescored(name).read(0)[0], run.folder.rollouts.read(0)[0]
    assert again["reward"].to_pylist() == [2, 2, 2, 0, 0, None] and again["error"][-1].as_py() == NO_CALL
    assert again["prompt_tokens"].equals(original["prompt_tokens"])
    assert [example.response for example in changes_of(run.url, name).examples] == ["7"]


def test_an_agents_result_is_a_reward_and_a_failure_never_does_better():
    def scores(*episodes):
        spec = replace(scoring.prepare(["passthrough"], verification_reward=2), verifiers=frozenset())
        return asyncio.run(Scorer(spec).score(scoring.prompt(), episodes))

    named, nothing, failed = scores(
        episode("a", reward=1, parts={"x": 3}), episode("a"), episode("a", failure="x")
    )
    assert (named.reward, named.full_score, named.parts["function/rollout/x"]) == (2, 2, 3)
    assert nothing.reward is None and "no other reward" in nothing.error
    assert (failed.reward, failed.full_score) == (0, 2)
    assert scoring.rewards(scores(episode("a", reward=-3), episode("a", failure="x"))) == [-6, -6]
