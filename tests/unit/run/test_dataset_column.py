"""A `dataset` column never adds a verifier to the user's own reward unasked."""

import json

import pytest
from support.running import write_recipe
from support.started import load_inputs, store_steps

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.rewards.response_file import read_groups
from grpo_core.run.branching import plan_branch
from grpo_core.run.setup import check_run

pytestmark = pytest.mark.slow

QUESTION = "(?s)prompts.jsonl, line 1: .*--dataset_column_is label.*--dataset_column_is verifier"
each_own_reward = pytest.mark.parametrize("own", ["reward_functions", "rollout"])


@pytest.fixture
def configure(tmp_path, model_folder):
    (tmp_path / "mine.py").write_text("def reward(sample): return 1\ndef rollout(row, client): return 1")
    recipe = write_recipe(tmp_path, model_folder("llama"), verifier=None, total_episodes=128)

    def configure(own="reward_functions", dataset="gsm8k", **settings):
        row = {"prompt": "say", "answer": 7, "dataset": dataset, "response": "7"}
        (tmp_path / "prompts.jsonl").write_text(json.dumps(row))
        return load_config(recipe, overrides=({own: str(tmp_path / "mine.py")} if own else {}) | settings)

    return configure


@each_own_reward
@pytest.mark.parametrize("dataset", ["GSM8K", "code", ["math"]])
def test_it_is_refused_until_the_user_says_what_it_is(configure, own, dataset):
    config = configure(own, dataset)
    for read in (check_run, load_inputs, lambda one: read_groups(one.data.dataset_mixer_list[0], one)):
        with pytest.raises(InputError, match=QUESTION):
            read(config)


@pytest.mark.parametrize(
    ("settings", "verifiers"),
    [
        ({"dataset_column_is": "label"}, set()),
        ({"dataset_column_is": "label", "own": "rollout"}, set()),
        ({"dataset_column_is": "label", "own": None, "verifier": "math"}, {"math"}),
        ({"dataset_column_is": "verifier"}, {"gsm8k"}),
        ({"verifier": "math"}, {"gsm8k"}),
        ({"remap_verifier": "gsm8k=math"}, {"math"}),
        ({"reward_weights": 0}, {"gsm8k"}),
        ({"own": None}, {"gsm8k"}),
        ({"dataset": "orders"}, set()),
        ({"dataset": "passthrough"}, {"passthrough"}),
        ({"dataset_mixer_list": ["builtin:addition", "2"]}, {"gsm8k"}),
    ],
)
def test_where_the_meaning_is_plain_it_is_taken(configure, settings, verifiers):
    assert check_run(configure(**settings)).inputs.scoring.verifiers == verifiers


def test_a_label_makes_another_run_and_the_old_meaning_keeps_its_name(configure):
    unset, verifier, label = (
        run_name(configure(run_name=None, dataset_column_is=one)) for one in (None, "verifier", "label")
    )
    assert unset == verifier != label


@each_own_reward
def test_a_run_from_before_the_setting_keeps_its_verifier(configure, own):
    folder = store_steps(configure(own, dataset_column_is="verifier"), 1)
    record = json.loads(folder.storage.read("run.json"))
    del record["settings"]["data"]["dataset_column_is"]
    folder.storage.write("run.json", json.dumps(record).encode())

    for start in ([configure(own)], [folder.config_to_resume()], plan_branch(folder.url, 0, {})):
        assert check_run(*start).inputs.scoring.verifiers == {"gsm8k"}
    with pytest.raises(InputError, match="the training prompts"):
        check_run(configure(own, dataset_column_is="label"))


def test_a_reward_that_joins_a_stored_run_is_asked_about_too(configure):
    store_steps(configure(own=None), 1)
    with pytest.raises(InputError, match=QUESTION):
        check_run(configure())
