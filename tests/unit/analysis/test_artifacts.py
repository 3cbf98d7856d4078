"""The artifacts of a run's page in Prefect."""

import base64
import re

import pytest
from support.stored import small_run

from grpo_core.analysis.artifacts import RunArtifacts
from grpo_core.config.objectives import GRPO
from grpo_core.store.metrics import MetricsTable


@pytest.mark.parametrize("rewards", [(1.0, 6.0), (10.0, 10.0), (0.0, 0.0), (-2.0, -1e-7)])
def test_the_reward_curve_follows_a_live_run_and_stays_inside_its_image(tmp_path, rewards):
    folder = small_run(tmp_path / "run").folder
    folder.storage.remove("metrics")
    table, artifacts = MetricsTable(folder.storage), RunArtifacts(folder, 4, GRPO)
    assert [one.key for one in artifacts.current()] == ["progress", "files"]
    for step, reward in enumerate(rewards):
        table.record(step, {"unfiltered_scores": reward, "eval/scores": reward})
        shown = {one.key: one.data for one in artifacts.current()}
    svg = base64.b64decode(shown["reward"].partition(",")[2]).decode()
    heights = list(map(float, re.findall(r'cy="([^"]+)"', svg)))
    assert len(heights) == 2 and all(0 <= height < 320 for height in heights)
    assert "<path" in svg and shown["progress"] == 50 and "### Group" in shown["samples"]
