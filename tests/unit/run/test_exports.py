"""Exports and evaluations are never lost, and an export is served as it was trained."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.paths import ROOT
from support.started import load_inputs
from transformers import AutoTokenizer

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.models.served_template import with_training_defaults
from grpo_core.run.evaluation import for_evaluation
from grpo_core.store.folder import RunFolder, set_model_aside
from grpo_core.store.record import RunRecord
from grpo_flows.cli.main import main

TEMPLATE = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ mood | tojson }}"
USER = [{"role": "user", "content": "hi"}]
AWKWARD = st.lists(st.sampled_from(["{{ 1 }}", "%}", "'", '"', "\\n", "\n", "\r", "é", "😀", "\x00"])).map(
    "".join
)


def render(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)


@given(system=AWKWARD, mood=AWKWARD | st.booleans() | st.none() | st.just({"a": [1e-6]}))
def test_a_bare_conversation_is_served_as_it_was_trained(system, mood):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    served = with_training_defaults(tokenizer, system, {"mood": mood})
    assert render(served, USER) == render(
        tokenizer, [{"role": "system", "content": system}, *USER], mood=mood
    )


def test_the_defaults_are_saved_and_a_caller_can_replace_them(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    with_training_defaults(tokenizer, "ours", {"mood": 1}).save_pretrained(tmp_path)
    served = AutoTokenizer.from_pretrained(tmp_path)
    assert render(served, USER) == "system=ours;user=hi;1"
    assert render(served, [{"role": "system", "content": "own"}, *USER], mood=2) == "system=own;user=hi;2"
    assert tokenizer.chat_template == TEMPLATE


def test_a_run_stores_the_template_with_its_system_prompt(model_folder, tmp_path):
    (tmp_path / "system.txt").write_text("be brief")
    settings = {
        "model_name_or_path": model_folder("llama"),
        "system_prompt_override_file": f"{tmp_path}/system.txt",
    }
    inputs = load_inputs(load_config(overrides=settings | {"dataset_mixer_list": ["builtin:addition", "4"]}))
    for name, content in inputs.tokenizer_files.items():
        (tmp_path / name).write_bytes(content)
    assert render(AutoTokenizer.from_pretrained(tmp_path), USER) == "<s>be brief\nhi\n:"


@pytest.fixture
def old_run(tmp_path):
    (record,) = (ROOT / "tests/format_1").rglob("run.json")
    return shutil.copytree(record.parent, tmp_path / "run")


def test_an_export_is_replaced_only_when_asked(old_run, capsys):
    assert main(["export", str(old_run)]) == 0
    (config,) = old_run.glob("exports/*/config.json")
    again, before = ["export", str(old_run), "--model_dtype", "bfloat16"], config.read_text()

    assert main(again) == 2
    assert "--overwrite" in capsys.readouterr().err and config.read_text() == before
    assert main([*again, "--overwrite"]) == 0
    assert json.loads(config.read_text())["dtype"] == "bfloat16"


def test_a_run_that_is_made_longer_keeps_its_earlier_model(tmp_path):
    folder = RunFolder(str(tmp_path))
    folder.write_record(RunRecord.model_validate({"model_steps": 3}))
    for name in ("config.json", "model.safetensors"):
        folder.storage.write(f"model/{name}", name.encode())

    set_model_aside(folder, 3)
    assert not (tmp_path / "exports").exists()
    set_model_aside(folder, 5)
    assert (tmp_path / "exports/000003/model.safetensors").read_text() == "model.safetensors"
    assert (tmp_path / "exports/000003/config.json").exists()


def test_an_evaluation_is_named_by_its_weights_and_replaces_no_result(old_run, tmp_path):
    settings = {"model_name_or_path": tiny.save(tiny.model("llama"), tmp_path / "model")}
    settings |= {"dataset_mixer_eval_list": ["builtin:addition", "1"], "output_dir": str(tmp_path)}
    config = load_config(overrides=settings)
    first = for_evaluation(config)
    assert run_name(for_evaluation(config)) == run_name(first)  # it has no result yet

    shutil.copytree(old_run / "rollouts", tmp_path / run_name(first) / "eval")
    assert run_name(for_evaluation(config)) == f"{run_name(first)}__2"
    with pytest.raises(InputError, match="already holds an evaluation"):
        for_evaluation(first)
    tiny.save(tiny.model("llama", seed=1), tmp_path / "model")
    assert not run_name(for_evaluation(config)).startswith(run_name(first))
