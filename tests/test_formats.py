"""A run that format 1 wrote opens and resumes. Nothing in tests/format_1 may ever be written again.

It has three steps of a tiny model, a checkpoint after two of them, and the model after all three.
"""

import json
import shutil
from pathlib import Path

import learning
import pytest
import torch
from running import grpo
from safetensors.torch import load_file

from grpo_core import InputError, RunReader
from grpo_core.analysis.report import write_report
from grpo_core.config.loading import load_config
from grpo_core.learner.learner import Learner
from grpo_core.run.setup import check_run
from grpo_core.store.folder import FORMAT_VERSION, RunFolder


@pytest.fixture
def old(tmp_path):
    """The run, and the flags that say where its inputs have moved."""
    home = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "moved")
    flags = f"""--model_name_or_path {home}/start --reward_functions {home}/reward.py
        --dataset_mixer_list {home}/prompts.jsonl 1.0 --dataset_mixer_eval_list {home}/prompts.jsonl 2"""
    return RunFolder(str(home / "run")), flags.split()


def test_its_samples_metrics_and_report_can_be_read(old):
    reader = RunReader(old[0].url)
    sql = """SELECT step, avg(reward) AS stored, any_value(unfiltered_scores) AS noted, count(response) AS n
        FROM rollouts JOIN metrics USING (step) GROUP BY step ORDER BY step"""

    rows = [tuple(row.values()) for row in reader.query(sql).to_pylist()]

    assert rows == [(0, 26.25, 26.25, 8), (1, 23.75, 23.75, 8), (2, 20.0, 20.0, 8)]
    assert reader.query("SELECT count(*) AS n FROM eval").to_pylist() == [{"n": 2}]
    assert '"steps":3' in Path(write_report(old[0].url)).read_text()


def test_its_inputs_are_still_recognised_and_its_checkpoint_leads_to_its_model(old, one_rank):
    folder, flags = old
    setup = check_run(load_config(None, [*flags, "--total_episodes", "32"], base=folder.stored_config()))
    assert (setup.stored_steps, setup.total_steps) == (3, 4)

    learning.forget_mesh()
    learner = Learner(setup.config, setup.inputs.source, folder, learning.CPU, version=3)
    assert learner.version == 2
    learner.train(2)

    expected = load_file(folder.storage.url_of("model/model.safetensors"))
    torch.testing.assert_close(learning.weights(learner.state.policy), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_it_resumes_with_the_prompts_that_it_had_not_reached(old, prefect_server):
    folder, flags = old

    command = grpo(
        "resume", folder.url, *flags, "--total_episodes", 48, "--save_traces", env=prefect_server.env
    )

    assert "Resuming from a checkpoint of 2 steps, with 1 more" in command.finish().stderr
    turns = RunReader(folder.url).query("SELECT DISTINCT epoch, position FROM rollouts ORDER BY ALL")
    assert turns.to_pylist() == [{"epoch": 0, "position": position} for position in range(12)]
    assert any(name.endswith(".jsonl") for name in folder.storage.names("traces"))


def test_a_newer_format_is_refused_by_name(old):
    record = Path(old[0].url, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(
        InputError, match=f"has format {FORMAT_VERSION + 1}; this release reads {FORMAT_VERSION}"
    ):
        RunReader(old[0].url)
