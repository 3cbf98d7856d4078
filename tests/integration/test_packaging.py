"""The wheel holds everything, and works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.slow

PACKAGES = {"grpo_core": "grpo_core", "flows": "grpo_flows", "tasks": "grpo_tasks", "recipes": "grpo_recipes"}


def test_the_wheel_has_every_file_and_its_recipes_work_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = [path.relative_to(source).parts for path in source.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {"/".join([PACKAGES[top], *rest]) for top, *rest in files}
    command = [sys.executable, "-m", "grpo_flows.cli", "plan", "my_reward", "--json"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    plan = subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True).stdout
    assert json.loads(plan)["settings"]["dataset_mixer_list"][0] == str(site / "grpo_recipes/my_reward.csv")
