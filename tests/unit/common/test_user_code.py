"""Stored runs hold these hashes, so a change to any would stop them from resuming."""

from pathlib import Path

import pytest

from grpo_core.algorithm.custom import load_custom
from grpo_core.config.tools import ToolConfig
from grpo_core.envs.toolbox import Toolbox
from grpo_core.rewards.functions import find_function
from grpo_core.store.code import reference_to_copy

FILES = {
    "mine.py": "import helper\ndef reward(sample: str) -> int:\n    import later\n    return 1\n",
    "helper.py": "A = 1\n",
    "later.py": "B = 2\n",
    "site/installed_code.py": "def reward(sample: str) -> int: return 1\n",
}


@pytest.mark.parametrize(
    ("reference", "as_reward", "as_tool", "as_loss"),
    [
        (
            "mine.py:reward",
            "bcd6b1924a67839e",
            "47b62a40df585b19",
            "run/code/eace16df72145da2/mine.py:reward",
        ),
        ("mine:reward", "bcd6b1924a67839e", "47b62a40df585b19", "run/code/eace16df72145da2/mine:reward"),
        ("installed_code:reward", "4c50b6b7e522df2a", "e3b0c44298fc1c14", "installed_code:reward"),
    ],
)
def test_code_has_the_hashes_that_runs_stored(tmp_path, monkeypatch, reference, as_reward, as_tool, as_loss):
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")

    (tool,) = Toolbox(ToolConfig(tools=[reference])).ready(["reward"])
    assert tool.code.sha256.startswith(as_tool)
    assert find_function(reference, 1.0).code.sha256.startswith(as_reward)
    assert reference_to_copy(load_custom("custom_loss", reference)[1], "run") == as_loss
