"""A run in each stored format opens and resumes. A released sample may never be written again.

Each has three steps of a tiny model, a checkpoint after two of them, and the model after all three.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import learning
from support.paths import ROOT
from support.running import grpo

from grpo_core import InputError, RunConfig, RunReader
from grpo_core.analysis.report import write_report
from grpo_core.config.loading import load_config
from grpo_core.config.naming import default_name, run_name
from grpo_core.run.branching import plan_branch
from grpo_core.run.claim import record_run
from grpo_core.run.setup import check_run
from grpo_core.store.folder import RunFolder
from grpo_core.store.migrations import FORMAT_VERSION, format_1_identities

each_format = pytest.mark.parametrize("old", [1, 2], indirect=True)


@pytest.fixture
def old(request, tmp_path):
    """The run, of format 1 unless asked, and the flags that say where its inputs have moved."""
    home = shutil.copytree(ROOT / "tests/format_1", tmp_path / "moved")
    if (version := getattr(request, "param", 1)) > 1:
        shutil.rmtree(home / "run")
        shutil.copytree(ROOT / f"tests/format_{version}/run", home / "run")
    flags = f"""--model_name_or_path {home}/start --reward_functions {home}/reward.py
        --dataset_mixer_list {home}/prompts.jsonl 1.0 --dataset_mixer_eval_list {home}/prompts.jsonl 2"""
    return RunFolder(str(home / "run")), flags.split()


@each_format
def test_its_samples_metrics_and_report_can_be_read(old):
    reader = RunReader(old[0].url)
    sql = """SELECT step, avg(reward) AS stored, any_value(unfiltered_scores) AS noted, count(response) AS n
        FROM rollouts JOIN metrics USING (step) GROUP BY step ORDER BY step"""

    rows = [tuple(row.values()) for row in reader.query(sql).to_pylist()]

    is_first = old[0].require_record().format_version == 1
    means = [26.25, 23.75, 20.0] if is_first else [row[2] for row in rows]
    assert rows == [(step, means[step], means[step], 8) for step in range(3)]
    assert reader.query("SELECT count(*) AS n FROM eval").to_pylist() == [{"n": 2}]
    assert '"steps":3' in Path(write_report(old[0].url)).read_text()


@each_format
def test_its_inputs_are_still_recognised_and_its_checkpoint_leads_to_its_model(old, one_rank):
    folder, flags = old
    setup = check_run(load_config(None, [*flags, "--total_episodes", "32"], base=folder.stored_config()))
    assert (setup.stored_steps, setup.total_steps) == (3, 4)

    learner = learning.learner(setup.config, setup.inputs.source, folder, version=3)
    assert learner.version == 2
    learner.train(2)

    expected = load_file(folder.storage.url_of("model/model.safetensors"))
    torch.testing.assert_close(learning.weights(learner.state.policy), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_it_resumes_with_its_steps_and_without_its_held_out_prompts(old, prefect_server):
    folder, flags = old
    stored = [folder.storage.read(folder.rollouts.name(step)) for step in range(3)]

    command = grpo(
        "resume", folder.url, *flags, "--total_episodes", 48, "--save_traces", env=prefect_server.env
    )

    assert "Resuming from a checkpoint of 2 steps, with 1 more" in command.finish().stderr
    turns = RunReader(folder.url).query("SELECT DISTINCT epoch, position FROM rollouts ORDER BY ALL")
    assert len(turns) == 12 and "now 10, so a new pass over them begins" in command.stderr
    seen = "SELECT prompt_id FROM rollouts WHERE step >= 3 INTERSECT SELECT prompt_id FROM eval"
    assert not len(RunReader(folder.url).query(seen))
    assert stored == [folder.storage.read(folder.rollouts.name(step)) for step in range(3)]
    assert any(name.endswith(".jsonl") for name in folder.storage.names("traces"))


def edit_record(folder, **leaves):
    record = json.loads((path := Path(folder.url, "run.json")).read_text())
    for name, value in leaves.items():
        record["settings"][RunConfig.section_of(name)][name] = value
    path.write_text(json.dumps(record))


def resumed(folder, flags, *more):
    return check_run(
        load_config(None, [*flags, "--max_train_steps", "4", *more], base=folder.stored_config())
    )


def test_its_identity_and_the_meaning_of_its_settings_stay(old):
    folder, _ = old
    edit_record(folder, dataset_mixer_eval_list=["a.csv", "1", "b.csv", "1.0"], chat_template_name="olmo123")
    config = folder.stored_config()

    assert folder.identity() == "ca81aead68f65052"
    assert config.data.dataset_mixer_eval_list == ["a.csv", "1row", "b.csv", "1.0"]
    assert (config.data.chat_template_name, config.supervised.num_train_epochs) == (None, None)


def test_its_own_command_keeps_the_defaults_that_it_began_with_at_every_resume(old, caplog):
    folder, flags = old
    flags += f"""--output_dir {Path(folder.url).parent} --run_name run --verifier gsm8k --response_length 4
        --num_unique_prompts_rollout 2 --max_train_steps 4""".split()
    for _ in range(2):
        record_run(setup := check_run(load_config(None, flags)))
        config = setup.config
        assert (setup.stored_steps, config.sizes.samples_per_step, config.sizes.prompt_length) == (3, 8, 16)
        assert (config.beta, config.keeps_reference, config.optimizer.learning_rate) == (0.05, True, 0.01)
    assert caplog.text.count("began under an earlier") == 1
    assert folder.require_record().format_version == FORMAT_VERSION


GIVEN = "--model_name_or_path m --dataset_mixer_list d.csv 1.0 "
NAMES_IN_FORMAT_1 = [
    ("quickstart", "", "quickstart__42__70d20344"),
    ("wordle", "", "wordle__42__6dd1c8d8"),
    (None, GIVEN, "grpo__42__1e17e0cf"),
    (None, GIVEN + "--learning_rate 1e-6", "grpo__42__3a0c33f6"),
    (None, GIVEN + "--total_episodes 640", "grpo__42__a73f2651"),
    (None, GIVEN + "--total_episodes 640 --num_samples_per_prompt_rollout 8", "grpo__42__785b3e43"),
    (None, GIVEN + "--response_length 256 --llm_judge_temperature 0", "grpo__42__99e21462"),
    (None, GIVEN + "--objective sft", "sft__42__52f2dc5e"),
    (None, GIVEN + "--objective dpo", "dpo__42__032a6a06"),
    (None, GIVEN + "--objective distill", "distill__42__f11aad72"),
]


@pytest.mark.parametrize(("recipe", "flags", "name"), NAMES_IN_FORMAT_1)
def test_a_command_stops_at_the_run_that_it_began_under_a_default_name(recipe, flags, name, old, tmp_path):
    shutil.move(old[0].url, tmp_path / name)
    config = load_config(recipe, [*flags.split(), "--output_dir", str(tmp_path)])
    with pytest.raises(InputError, match=f"`grpo resume {tmp_path / name}`.*--run_name {run_name(config)}"):
        check_run(config)
    found = {run_name(config), *map(partial(default_name, config), format_1_identities(config))}
    assert found & {other for *_, other in NAMES_IN_FORMAT_1} == {name}


def test_a_branch_is_not_begun_again_under_a_new_name(old):
    folder, _ = old
    shutil.copytree(folder.url, Path(folder.url).with_name("grpo__from1__7a896563"))
    with pytest.raises(InputError, match=r"grpo resume .*grpo__from1__7a896563"):
        plan_branch(folder.url, 1, {"temperature": 0.5})


def test_an_edit_of_a_row_that_it_has_not_reached_is_refused(old):
    path = Path(old[0].url).with_name("prompts.jsonl")
    lines = path.read_text().splitlines()
    reached = RunReader(old[0].url).query("SELECT position FROM rollouts")["position"].to_pylist()
    unreached = max(set(range(12)) - set(reached))
    lines[unreached] = lines[unreached].replace(": 7", ": 8")
    path.write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"(?s)the training prompts.*grpo resume"):
        resumed(*old)


def test_rows_that_a_newer_rule_reads_otherwise_are_taken_if_the_stored_ones_are_there(old, caplog):
    """A prefill was dropped in format 1, so the run would have been the same with this file."""
    path = Path(old[0].url).with_name("prompts.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    reached = RunReader(old[0].url).query("SELECT position FROM rollouts")["position"].to_pylist()
    row = rows[max(set(range(12)) - set(reached))]
    row["prompt"] = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "so"}]

    def with_rows(rows, *flags):
        path.write_text("\n".join(map(json.dumps, rows)))
        return resumed(*old, *flags)

    assert with_rows(rows).stored_steps == 3 and "1 end with a prefill" in caplog.messages[-1]
    edited = [one | {"answer": 8} if i == reached[0] else one for i, one in enumerate(rows)]
    for change in ([edited], [rows, "--chat_template_name", "simple_concat_with_space"]):
        with pytest.raises(InputError, match="the training prompts"):
            with_rows(*change)


@pytest.mark.parametrize(
    ("columns", "refusal"),
    [({"question": "why"}, "lacks the text of its 'question'"), ({"image": "a.png"}, "has an image")],
)
def test_it_resumes_with_rows_that_a_new_run_refuses(columns, refusal, old, caplog):
    folder, flags = old
    path = Path(folder.url).with_name("prompts.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    reached = RunReader(folder.url).query("SELECT position FROM rollouts")["position"].to_pylist()
    # The prefill stands for a fingerprint that format 1 made of this file.
    row = rows[max(set(range(12)) - set(reached))]
    row["prompt"] = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "so"}]
    row |= columns
    path.write_text("\n".join(map(json.dumps, rows)))

    assert resumed(*old).stored_steps == 3
    assert caplog.text.count("A new run would refuse these files") == 1
    with pytest.raises(InputError, match=refusal):
        resumed(folder, flags, "--run_name", "new")


def test_a_newer_format_is_refused_by_name(old):
    record = Path(old[0].url, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(
        InputError, match=f"has format {FORMAT_VERSION + 1}; this release reads {FORMAT_VERSION}"
    ):
        RunReader(old[0].url)
