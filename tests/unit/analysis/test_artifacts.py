"""The artifacts of a run's page in Prefect."""

import base64
import re
from dataclasses import replace

import pytest
from support.stored import Writer, completion, encode, group, small_run

from grpo_core.analysis.artifacts import RunArtifacts
from grpo_core.config import RunConfig
from grpo_core.store.metrics import MetricsTable


@pytest.mark.parametrize("rewards", [(1.0, 6.0), (10.0, 10.0), (0.0, 0.0), (-2.0, -1e-7)])
def test_the_reward_curve_follows_a_live_run_and_stays_inside_its_image(tmp_path, rewards):
    folder = small_run(tmp_path / "run").folder
    folder.storage.remove("metrics")
    table, artifacts = MetricsTable(folder.storage), RunArtifacts(folder, 4, RunConfig())
    assert [one.key for one in artifacts.current()] == ["progress", "files"]
    for step, reward in enumerate(rewards):
        table.record(step, {"unfiltered_scores": reward, "eval/scores": reward})
        shown = {one.key: one.data for one in artifacts.current()}
    svg = base64.b64decode(shown["reward"].partition(",")[2]).decode()
    heights = list(map(float, re.findall(r'cy="([^"]+)"', svg)))
    assert len(heights) == 2 and all(0 <= height < 320 for height in heights)
    assert "<path" in svg and shown["progress"] == 50 and "### Group" in shown["samples"]


def test_a_live_run_shows_when_it_ends_what_is_wrong_and_samples_that_fit_the_page(tmp_path):
    metrics = {"unfiltered_scores": 0.0, "time/total": 600.0, "tools/buy/failure_rate": 1.0}
    run = Writer(tmp_path / "my run").step(group("ask", ("word " * 99, 0.0), ("```", 1.0)), metrics=metrics)
    artifacts = RunArtifacts(run.folder, 13, run.config)

    shown = {one.key: one for one in artifacts.current()}

    assert re.fullmatch(
        r"1 of 13 steps, 2 h 0 min left: ends \w+ \d\d:\d\d UTC", shown["progress"].description
    )
    assert "The tool buy always fails" in shown["warnings"].data
    assert (
        max(map(len, shown["samples"].data.splitlines())) <= 100 and shown["samples"].data.count("word") == 99
    )
    assert "/#run=my%20run)" in shown["files"].data and f"grpo view {tmp_path}" in shown["files"].data
    assert artifacts.current(is_live=False)[0].description == "1 of 13 steps"


def test_an_episodes_segments_are_one_sample_and_keep_their_own_prompts(tmp_path):
    split = replace(completion("So 7"), earlier=(completion("Add them"),), prompt_P=encode("Summary: "))
    run = Writer(tmp_path / "run", objective="eval").evaluation(group("task", (split, 10.0)))
    shown = {one.key: one.data for one in RunArtifacts(run.folder, 0, run.config).current()}["samples"]
    assert shown.count("Reward 10") == 1 and "Add them" in shown and "Summary: So 7" in shown


def test_an_evaluation_shows_its_metrics_and_samples(tmp_path):
    run = Writer(tmp_path / "run", objective="eval")
    artifacts = RunArtifacts(run.folder, 0, run.config)
    assert [one.key for one in artifacts.current()] == ["files"]
    run.evaluation(group("held out", ("seven", 10.0)))
    shown = {one.key: one.data for one in artifacts.current()}
    assert list(shown) == ["metrics", "samples", "files"] and "seven" in shown["samples"]
