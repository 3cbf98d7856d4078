"""A whole run that skips prompts, and what can be done with its log."""

import pytest
from support.pages import report_data
from support.running import grpo, write_recipe

from grpo_core.analysis.findings import FEWER_TIES
from grpo_core.cluster.rescoring import rescore
from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

STEPS = 10


def test_a_kill_a_rescore_and_a_replay_change_no_bit(tmp_path, model_folder, prefect_server):
    settings = {"max_train_steps": STEPS, "async_steps": 0, "deterministic": True, "num_reward_workers": 1}
    settings |= {"skip_tied_prompts": True, "active_sampling": True}
    recipe = write_recipe(tmp_path, model_folder("llama", head_scale=0.3), 16, **settings)
    calm, killed = (RunFolder(str(tmp_path / name)) for name in ("run", "killed"))

    grpo("train", recipe, env=prefect_server.env).finish()
    command = grpo("train", recipe, "--run_name", "killed", env=prefect_server.env)
    command.wait_until(lambda: 3 in killed.rollouts)
    command.kill_all()
    assert len(killed.rollouts.steps()) < STEPS
    grpo("resume", killed.url, env=prefect_server.env).finish()
    name = rescore(calm.url, {"num_reward_workers": 1})
    grpo("replay", calm.url, "--rescored", name, "--run_name", "replayed", env=prefect_server.env).finish()

    metrics = [footer.metrics for footer in calm.rollouts.footers()]
    assert sum(one["batch/skipped_prompts"] for one in metrics[4:])
    models = {
        (tmp_path / run / "model/model.safetensors").read_bytes() for run in ("run", "killed", "replayed")
    }
    assert len(models) == 1
    (report,) = report_data(calm.storage.read("report.html"))
    assert report["curves"]["reward"][1] == pytest.approx(
        [one["unfiltered_scores"] for one in metrics], rel=1e-3
    )
    assert FEWER_TIES.title in [finding["title"] for finding in report["findings"]]
