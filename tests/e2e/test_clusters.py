"""One run over two nodes, and two runs on one machine."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.dataset as ds
import pytest
from support.running import Command, grpo, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]


def test_a_run_on_two_nodes_with_its_store_on_s3_survives_the_loss_of_one(tmp_path, model_folder):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")
    inside = ["unshare", "--net", *["--map-root-user"] * (os.getuid() != 0)]
    cluster = Command("support.two_nodes", tmp_path, model_folder("llama", head_scale=0.3), inside=inside)
    try:
        cluster.finish()
    finally:
        cluster.kill_all()

    result = json.loads(Path(tmp_path, "result.json").read_text())
    assert result["lost"] == {"Engine": 1, "Learner": 1}, "each node had one of each"
    assert "Replaced engine" in result["said"]
    assert "Replaced the learner" in result["said"]
    assert result["problems"] == []


def test_the_runs_of_a_sweep_go_side_by_side_in_folders_of_their_own(tmp_path, model_folder):
    settings = {"run_name": None, "total_episodes": 3 * 32, "lr_scheduler_type": "constant"}
    recipe = write_recipe(tmp_path, model_folder("llama", head_scale=0.3), **settings)

    commands = [grpo("train", recipe, "--learning_rate", rate) for rate in (1e-3, 1e-4)]

    assert [command.finish().processes() for command in commands] == [[], []]
    rates = [ds.dataset(run / "metrics").to_table()["lr"].to_pylist() for run in tmp_path.glob("grpo__*")]
    assert sorted(rates) == [[1e-4] * 3, [1e-3] * 3]
