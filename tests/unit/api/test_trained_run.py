"""A stored run of three steps, with a checkpoint after two, as a trainer returns it."""

import shutil

import fsspec
import pytest
from support.paths import ROOT

from grpo_core import InputError
from grpo_flows import TrainedRun


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/format_2/run", tmp_path / "run")


def test_metrics_and_queries_are_data_frames(folder):
    run = TrainedRun(folder)
    rewards = run.query("SELECT avg(reward) r FROM rollouts WHERE step < ? GROUP BY step ORDER BY step", [3])
    assert run.metrics["unfiltered_scores"].loc[:2].tolist() == pytest.approx(rewards.r.tolist())
    with pytest.raises(InputError, match="is not a run"):
        TrainedRun(folder.parent)


@pytest.mark.slow
def test_it_loads_the_model_from_any_store_or_else_the_newest_checkpoint(folder, caplog):
    from safetensors.torch import load_file

    final = load_file(folder / "model/model.safetensors")["model.norm.weight"]
    fsspec.filesystem("memory").put(str(folder), f"/{folder.parent.name}", recursive=True)
    model, tokenizer = TrainedRun(f"memory://{folder.parent.name}").load()
    assert model.model.norm.weight.equal(final) and tokenizer.chat_template

    shutil.rmtree(folder / "model")
    for _ in range(2):  # the second time, the export is there
        earlier = TrainedRun(folder).load()[0].model.norm.weight
    assert earlier.equal(load_file(folder / "exports/000002/model.safetensors")["model.norm.weight"])
    assert "the weights after 2 steps. The run has stored 3" in caplog.text
