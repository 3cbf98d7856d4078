"""Taking up someone else's run runs none of their code, unless it is trusted."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest
from support.running import write_recipe

from grpo_core import InputError, RunConfig
from grpo_core.config.loading import load_config
from grpo_core.run.branching import plan_branch, plan_replay
from grpo_core.run.claim import record_run
from grpo_core.run.setup import check_run
from grpo_core.run.stored_code import check_stored_settings, remember_as_own
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def run(tmp_path, model_folder, marker, monkeypatch):
    """Its owner allowed everything, and its loss leaves `marker` when it is imported."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "theirs"))
    code = f"open({str(marker)!r}, 'w').close()\ndef loss(sample): return -sample.new_logprobs\n"
    (tmp_path / "mine.py").write_text(code)
    settings = {"custom_loss": str(tmp_path / "mine.py"), "trust_remote_code": True}
    record_run(setup := check_run(load_config(write_recipe(tmp_path, model_folder("llama"), **settings))))
    setup.folder.rollouts.commit(0, pa.table({"step": [0]}), Footer(setup.config.model_dump(mode="json"), {}))
    marker.unlink()
    return setup.folder


@pytest.fixture
def received(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
    return RunFolder(shutil.copytree(run.url, str(tmp_path / "received")))


def resume(folder, *flags):
    return main(["resume", folder.url, "--dry_run", *flags])


def test_ones_own_run_needs_no_flag_even_once_moved(run, tmp_path):
    moved = RunFolder(shutil.move(run.url, str(tmp_path / "moved")))
    assert resume(moved) == 0 and moved.stored_config().model.trust_remote_code


def test_another_users_code_runs_only_when_trusted(received, marker, capsys):
    assert resume(received) == resume(received, "--custom_loss", "none") == 2  # the stored step names it too
    assert capsys.readouterr().err.count("add --trust_remote_code") == 2
    for plan in (lambda: plan_branch(received.url, 0, {}), lambda: plan_replay(received.url, {})):
        with pytest.raises(InputError, match="--trust_remote_code"):
            plan()
    assert not marker.exists()
    assert resume(received, "--trust_remote_code") == 0 and marker.exists()


def test_the_command_that_began_it_resumes_it_on_another_machine(received, tmp_path):
    config = load_config(str(tmp_path / "recipe.yaml"), ["--trust_remote_code", "false"])
    assert check_run(config).stored_steps == 1


@pytest.mark.parametrize("place", ["{run}/reward.py", "received/reward.py", "file://{run}/reward.py"])
def test_a_reward_that_came_with_the_run_is_not_imported(
    place, received, marker, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tmp_path / "mine.py", f"{received.url}/reward.py")
    record = json.loads(received.storage.read("run.json"))
    record["settings"]["loss"]["custom_loss"] = None
    record["settings"]["rewards"]["reward_functions"] = [place.format(run=received.url)]
    Path(received.url, "run.json").write_text(json.dumps(record))

    assert resume(received) == 2
    assert "reward.py, which is not code that you have given" in capsys.readouterr().err
    assert not marker.exists()


def test_a_trusted_copy_in_the_run_does_not_vouch_for_a_reward_that_lies_elsewhere(run, tmp_path):
    elsewhere = run.stored_config().loss.custom_loss.replace(run.url, f"file://{tmp_path}/elsewhere")
    config = run.stored_config().with_settings({"reward_functions": [elsewhere], "trust_remote_code": False})
    with pytest.raises(InputError, match="elsewhere"):
        check_stored_settings(config, config, run)


@pytest.mark.parametrize(
    "stored",
    [
        {"tools": ["subprocess:Popen"], "tool_configs": [{"args": "true"}]},
        {"tools": [f"{subprocess.__file__}:Popen"]},
        {"tools": ["generic_mcp"], "tool_configs": [{"command": "true", "args": ["a"]}]},
        {"reward_functions": ["os:system"]},
        {"reward_functions": [f"{__file__}:os.system"]},
        {"custom_loss": "/nowhere/code/0123456789abcdef/os:system"},
    ],
)
def test_installed_code_and_commands_count_only_once_given(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config, folder = RunConfig().with_settings(stored), RunFolder(str(tmp_path / "run"))
    with pytest.raises(InputError, match="--trust_remote_code"):
        check_stored_settings(config, config, folder)
    remember_as_own(config, ())
    check_stored_settings(config, config, folder)


def test_a_file_counts_if_it_is_the_users_own_and_a_relative_path_only_where_given(tmp_path, monkeypatch):
    def check(reference):
        config = RunConfig().with_settings({"reward_functions": [reference]})
        check_stored_settings(config, config, RunFolder(str(tmp_path / "run")))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("mine", "run"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "reward.py").touch()
    check(own := f"{tmp_path}/mine/reward.py")
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    with pytest.raises(InputError, match="--trust_remote_code"):
        check(own)

    monkeypatch.chdir(tmp_path / "mine")
    remember_as_own(RunConfig().with_settings({"reward_functions": ["reward.py"]}), ())
    check(own)
    monkeypatch.chdir(tmp_path / "run")
    with pytest.raises(InputError, match="--trust_remote_code"):
        check("reward.py")
