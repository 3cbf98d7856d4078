"""`grpo plan`, on open-instruct's own launch commands and on layouts of our own."""

import json
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import tiny
from support.paths import SHARED
from support.started import load_inputs

from grpo_core.common.errors import InputError
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_url
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import GIB, Gpu
from grpo_core.planning.splits import Cluster, choose_split
from grpo_flows.cli.commands import run_command

LAUNCH_FLAGS = SHARED / "reference/launch_flags.json"
RECIPES = json.loads(LAUNCH_FLAGS.read_text())["recipes"] if LAUNCH_FLAGS.exists() else []
ABSENT = pytest.param(
    None, marks=pytest.mark.skip(reason="open-instruct's launch flags are not on this machine")
)
each_recipe = pytest.mark.parametrize(
    "recipe", [pytest.param(recipe, id=recipe["name"]) for recipe in RECIPES] or [ABSENT]
)
MINIMAL = "--model_name_or_path org/model --dataset_mixer_list org/data 1.0 "


def words(flags):
    return [word for name, values in flags.items() for word in (f"--{name}", *values)]


def faulty_flags(recipe):
    names_no_template = recipe["flags"].get("chat_template_name") == ["olmo123"]
    errors = recipe["flag_errors"] + ["--chat_template_name"] * names_no_template
    return {re.search(r"--(\w+)", error)[1] for error in errors}


def repaired(recipe):
    flags = {name: values for name, values in recipe["flags"].items() if name not in faulty_flags(recipe)}
    return words({"dataset_mixer_eval_list_splits": ["train"], **flags})


@pytest.fixture
def planned(capsys):
    def planned(flags, recipe=None, fits=True):
        with nullcontext() if fits else pytest.raises(InputError):
            run_command(["plan", *filter(None, [recipe]), *flags, "--json"])
        return json.loads(capsys.readouterr().out)

    return planned


@each_recipe
def test_a_launch_is_accepted_as_typed_or_refused_for_its_own_errors(recipe, planned):
    flags = words(recipe["flags"])
    if faulty_flags(recipe):
        with pytest.raises(InputError) as caught:
            planned(flags)
        mistakes = str(caught.value).splitlines()[1:]
        assert {re.search(r"\w+", mistake)[0] for mistake in mistakes} == faulty_flags(recipe)
        flags = repaired(recipe)
    result = planned(flags)
    assert {name: result[name] for name in recipe["derived"]} == recipe["derived"]
    if stated := re.search(r"fill (\d+) nodes of 8", " ".join(recipe["notes"])):
        assert result["nodes"] == int(stated[1])


@each_recipe
def test_training_takes_every_launch_that_the_plan_takes(recipe, planned):
    result = planned(repaired(recipe))
    assert not result["unsupported"]
    assert run_url(load_config(flags=repaired(recipe))) == result["run_folder"]


@pytest.mark.parametrize(
    ("layout", "nodes"),
    [
        ("", 1),
        ("--single_gpu_mode", 1),
        ("--num_learners_per_node 4 --vllm_num_engines 4", 1),
        ("--num_learners_per_node 4 --vllm_num_engines 5", 2),
        ("--num_learners_per_node 2 2 --vllm_num_engines 1", 2),
        ("--num_learners_per_node 6 6 --vllm_tensor_parallel_size 4", 3),
        ("--num_learners_per_node 8 8 --vllm_num_engines 56", 9),
        ("--num_learners_per_node 16 --vllm_tensor_parallel_size 16", 4),
    ],
)
def test_nodes(layout, nodes, planned):
    assert planned(shlex.split(MINIMAL + layout))["nodes"] == nodes


@pytest.mark.parametrize(
    ("recipe", "billions", "nodes"),
    [
        ("single_gpu", 1.7, 1),
        ("multi_node", 8.2, 2),
        ("qwen3_4b_dapo", 4.0, 1),
        pytest.param("qwen3_30b_a3b", 30.5, 3, marks=pytest.mark.slow),
        ("olmo3_7b_rlzero", 7.3, 9),
        ("olmo3_32b_think", 32.2, 18),
        ("olmo3_32b_rlzero", 32.2, 9),
    ],
)
def test_a_large_recipe_fits_its_cluster_and_no_other(recipe, billions, nodes, planned):
    def misfits(*flags):
        return [line for line in planned(flags, recipe)["warnings"] if "template" not in line]

    result = planned([], recipe)
    assert (round(result["parameters"] / 1e9, 1), result["nodes"]) == (billions, nodes)
    assert misfits("--nodes", str(nodes)) == []
    assert misfits("--nodes", str(nodes + 10))[0] == f"10 of the {nodes + 10} nodes would be idle."
    config = load_config(recipe)
    small = Cluster(nodes, gpu=Gpu(4 * GIB))
    assert "needs at least" in choose_split(config, shape_at_hand(config.model), small, True).misfit


def test_a_small_cluster_or_node_is_refused(planned):
    result = planned(["--nodes", "16", "--gpus_per_node", "4"], "olmo3_32b_think", fits=False)
    assert result["fits"] is False
    assert "The cluster is too small: the run needs 36 nodes, and it has 16." in result["warnings"][-1]
    assert "--num_learners_per_node asks for 8 GPUs on one node, but a node has 4." in result["warnings"][-1]


def test_a_local_models_size_is_read_and_sft_needs_no_engine(planned, model_folder):
    result = planned(["--model_name_or_path", model_folder("llama")], "quickstart_sft")
    assert result["parameters"] == sum(p.numel() for p in tiny.model("llama").parameters() if p.ndim == 2)
    assert (result["learner_gpus"], result["engine_gpus"], result["engine_gpu_bytes"]) == (1, 0, 0)


def test_a_plan_names_the_back_end(planned, model_folder):
    flags = ["--model_name_or_path", model_folder("llama")]
    assert planned(flags, "quickstart")["learner_backend"] == "olmo_core"
    flags += ["--learner_backend", "transformers"]
    assert planned(flags, "quickstart")["learner_backend"] == "transformers"


def test_a_plan_needs_a_model_and_data(planned):
    with pytest.raises(InputError, match=r"(?s)--model_name_or_path: is required.*--dataset_mixer_list: is"):
        planned([])


def test_the_text_shows_the_folder_what_is_unsupported_and_settings_that_can_be_typed_again(capsys, caplog):
    supported = (
        MINIMAL + "--output_dir s3://b/runs --run_name a --stop_strings 'Q: ' --chat_template_name olmo "
    )
    run_command(shlex.split("plan " + supported + "--tokenizer_name org/other"))
    summary, settings, unsupported = capsys.readouterr().out.split("\n\n")
    assert "s3://b/runs/a" in summary
    assert "200 or one pass over the data, whichever is longer, each of 16 prompts x 8" in summary
    assert "--tokenizer_name: the model's own tokenizer" in unsupported
    config = load_config(flags=shlex.split(supported))
    assert load_config(flags=shlex.split(settings.partition("\n")[2])) == config
    assert config.data.warnings()
    assert caplog.messages == [f"Warning: {warning}" for warning in config.data.warnings()]


ABSENT_FILES = shlex.split(
    "--model_name_or_path ./model --chat_template_name t.jinja --system_prompt_override_file system.txt "
    "--dataset_mixer_list data/a.csv 1.0 org/data 1.0 s3://b/a.csv 1.0 builtin:addition 1.0 here.csv 1.0 "
    "--dataset_mixer_eval_list gsm8k 1.0 --reward_functions a.py:f absent:f here:f here.py operator:truth"
)


def test_missing_files_are_warnings_in_a_plan_and_all_stop_a_run_at_once(planned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here.csv").touch()
    Path("here.py").write_text("raise SystemExit('a plan runs no reward code')")
    warnings = planned(ABSENT_FILES)["warnings"]
    named = [warning.split()[1].removesuffix(":") for warning in warnings]
    assert named == ["./model", "t.jinja", "system.txt", "data/a.csv", "gsm8k", "a.py", "absent"]
    with pytest.raises(InputError) as caught:
        load_inputs(load_config(flags=ABSENT_FILES))
    assert str(caught.value).splitlines() == warnings


def test_unknown_verifiers_are_reported_with_other_mistakes_and_missing_files(planned, caplog):
    flags = MINIMAL + "--seed x --verifier gsm9k --remap_verifier a=nope --reward_functions absent.py"
    with pytest.raises(
        InputError, match=r"(?s)3 mistakes.*--seed.*--verifier.*'gsm8k'.*--remap_verifier.*'nope'"
    ):
        planned(flags.split())
    assert caplog.messages == ["--reward_functions absent.py: no such file."]


def test_a_remapped_verifier_is_known(planned):
    result = planned((MINIMAL + "--verifier Mine --remap_verifier mine=GSM8K other=rubric").split())
    assert result["settings"]["verifier"].lower() == "mine"
