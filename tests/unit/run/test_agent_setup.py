"""A run with an agent, up to its start."""

import json

import pytest
from support.paths import ROOT
from support.running import write_recipe

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.run.claim import record_run
from grpo_core.run.resuming import check_resume
from grpo_core.run.setup import check_run

pytestmark = pytest.mark.slow


def test_rows_need_no_prompt_or_verifier_and_an_edit_of_the_agent_is_noticed(tmp_path, model_folder):
    rows = [{"task": number, "tools": ["its own"], "dataset": "shop"} for number in range(6)]
    for name, part in (("train", rows), ("held", rows[:2])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    (tmp_path / "agent.py").write_text("async def rollout(row, client): ...")
    data = {"dataset_mixer_list": ["train.jsonl", 1.0], "dataset_mixer_eval_list": ["held.jsonl", 1.0]}
    unset = {"verifier": None, "max_prompt_token_length": None}
    config = load_config(write_recipe(tmp_path, model_folder("llama"), rollout="agent.py", **data, **unset))

    setup = check_run(config)

    assert [json.loads(prompt.columns)["task"] for prompt in setup.inputs.prompts] == [2, 3, 4, 5]
    assert setup.config.sizes.max_sample_length == 512  # all of the model's context
    record_run(setup)
    (tmp_path / "agent.py").write_text("async def rollout(row, client): return 1")
    changes = check_resume(setup.config, check_run(config).inputs, setup.folder)
    assert list(changes.values()) == ["the code of the agent"]


def test_tools_and_an_agent_do_not_mix():
    with pytest.raises(InputError, match="tools cannot be used with rollout"):
        load_config(str(ROOT / "examples/agents_sdk.yaml"), ["--tools", "python"])
