"""`grpo eval RUN`, as far as the launch: which weights, and which settings."""

import shutil
import uuid
from pathlib import Path

import pytest
from support.paths import ROOT
from support.running import write_recipe
from support.started import store_steps

from grpo_core.config.loading import load_config
from grpo_core.run.setup import check_run
from grpo_core.store.metrics import MetricsTable
from grpo_flows.cli import launch
from grpo_flows.cli.main import main


@pytest.fixture(params=["disk", "remote"])
def run(request, tmp_path):
    """Finished after 3 steps, with a checkpoint of 2 that has a held-out score."""
    output_dir = str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"
    start, stored = str(ROOT / "tests/format_1/start"), ROOT / "tests/format_2/run"
    recipe = write_recipe(
        tmp_path,
        start,
        output_dir=output_dir,
        temperature=0.7,
        vllm_enable_sleep_mode=True,
        max_train_steps=3,
    )
    folder = store_steps(load_config(recipe), 3)
    for part in ("model", "metrics") + ("checkpoints",) * folder.storage.is_local:
        for file in filter(Path.is_file, (stored / part).rglob("*")):
            folder.storage.write(str(file.relative_to(stored)), file.read_bytes())
    folder.update_record(model_steps=3)
    return folder


@pytest.fixture
def launched(monkeypatch):
    """The checked settings of each launch, and the weights that it found."""
    seen = []

    def check(config):
        weights = Path(config.model.model_name_or_path, "model.safetensors").read_bytes()
        seen.append((check_run(config).config, weights))

    monkeypatch.setattr(launch, "launch", check)
    return seen


@pytest.mark.slow
def test_a_run_is_evaluated_with_its_own_settings_under_the_flags(run, launched):
    assert main(["eval", run.url, "--eval_pass_at_k", "4"]) == 0

    ((config, weights),) = launched
    assert weights == run.storage.read("model/model.safetensors")
    assert (config.objective.name, config.sampling.temperature, config.evaluation.eval_pass_at_k) == (
        "eval",
        0.7,
        4,
    )
    assert config.run.run_name.startswith("run__step3__eval") and f"{config.run.output_dir}/run" == run.url


@pytest.mark.slow
@pytest.mark.parametrize("run", ["disk"], indirect=True)
def test_a_checkpoint_is_exported_once_and_then_needs_no_keeping(run, launched, capsys):
    MetricsTable(run.storage).record(2, {"eval/scores": 99})
    assert main(["eval", run.url, "--step", "best"]) == 0
    shutil.rmtree(run.checkpoints.url(2))
    assert main(["eval", run.url, "--step", "2"]) == 0

    exported = run.storage.read("exports/000002/model.safetensors")
    assert [weights for _, weights in launched] == [exported] * 2
    assert exported != run.storage.read("model/model.safetensors")
    assert main(["eval", run.url, "--step", "1"]) == 2 and "no such checkpoint" in capsys.readouterr().err
    assert main(["eval", f"{run.url}/model", "--step", "2"]) == 2 and "not a run" in capsys.readouterr().err
