"""Planning a branch or a replay, and filling its folder, with no Ray."""

import math

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.running import write_recipe

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.data.order import PromptOrder
from grpo_core.run.branching import changes_to, plan_branch, plan_replay
from grpo_core.run.claim import claim_run, record_run
from grpo_core.run.setup import check_run
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.origin import copy_replayed_step

pytestmark = pytest.mark.slow

STEPS = 6


@pytest.fixture(scope="module")
def source(tmp_path_factory, model_folder):
    """Its learning rate was changed at step 3, and it has a checkpoint of 2 steps."""
    scratch = tmp_path_factory.mktemp("source")
    settings = {"total_episodes": STEPS * 32, "use_rho_correction": False, "hf_repo_id": "me/mine"}
    setup = check_run(load_config(write_recipe(scratch, model_folder("llama"), **settings)))
    record_run(setup)
    folder = setup.folder
    for step in range(STEPS):
        config = setup.config.with_settings({"learning_rate": 0.5} if step < 3 else {})
        table = pa.table({"step": pa.array([step], pa.int32()), "reward": [step], "routing": [b"experts"]})
        folder.rollouts.commit(step, table, Footer(config.model_dump(mode="json"), {}))
        MetricsTable(folder.storage).record(step, {"scores": step, "eval/scores": step})
        if step < 4:
            table = table.set_column(1, "reward", [[-step]])
            config = config.with_settings({"verification_reward": 3})
            folder.rescored("fixed").commit(step, table, Footer(config.model_dump(mode="json"), {}))
    (scratch / "staged").mkdir()
    (scratch / "staged/shard").write_bytes(b"weights")
    folder.checkpoints.seal(2, folder.checkpoints.take_shards(2, scratch / "staged"))
    return folder


def replayed(source, place, flags="", **choices):
    changes = changes_to(source.url, flags=["--output_dir", str(place), *flags.split()])
    with claim_run(check_run(*plan_replay(source.url, changes, **choices))) as (setup, _):
        for step in range(setup.total_steps):
            copy_replayed_step(setup.origin, setup.folder, setup.config, step)
    return setup


def column(setup, name):
    return [setup.folder.rollouts.read(step)[0][name][0].as_py() for step in setup.folder.rollouts.steps()]


def setting(setup, section, name):
    return [footer.settings[section][name] for footer in setup.folder.rollouts.footers()]


def test_each_replayed_step_keeps_its_own_settings_except_those_that_were_given(source, tmp_path):
    same, other = replayed(source, tmp_path), replayed(source, tmp_path, "--learning_rate 1e-3")

    assert setting(same, "optimizer", "learning_rate") == [0.5] * 3 + [1e-3] * 3
    assert setting(other, "optimizer", "learning_rate") == [1e-3] * 6
    assert column(other, "routing") == [b"experts"] * 6
    assert (setting(same, "loss", "use_rho_correction"), same.config.tracking.hf_repo_id) == (
        [False] * 6,
        None,
    )
    assert setting(other, "loss", "use_rho_correction") == [True] * 6, "it is off-policy now"
    assert same.folder.url != other.folder.url == replayed(source, tmp_path, "--learning 0.001").folder.url


@pytest.mark.parametrize(
    ("choices", "rewards", "checkpoints"),
    [
        ({"first_step": 3, "last_step": 4}, [0, 1, 2, 3, 4], [2]),
        ({"first_step": 4, "checkpoint": 1}, [0, 4, 5], []),
        ({"first_step": 2, "rescored": "fixed"}, [0, 1, -2, -3], [2]),
    ],
)
def test_a_replay_is_the_kept_steps_and_then_the_chosen_ones(source, tmp_path, choices, rewards, checkpoints):
    setup = replayed(source, tmp_path, **choices)

    assert (column(setup, "step"), column(setup, "reward")) == (list(range(len(rewards))), rewards)
    assert setup.folder.checkpoints.versions() == checkpoints
    kept, metrics = setup.origin.kept_steps, MetricsTable(setup.folder.storage)
    assert (metrics.row(kept - 1)["scores"], metrics.row(kept)) == (kept - 1, {"eval/scores": kept})
    resumed = check_run(setup.folder.stored_config())
    assert (resumed.origin, resumed.stored_steps, resumed.objective.generates) == (
        setup.origin,
        len(rewards),
        False,
    )


@pytest.mark.parametrize(
    ("flags", "choices", "message"),
    [
        ("", {"first_step": 6}, "--first_step 6 is outside.*0 to 5"),
        ("", {"first_step": 3, "last_step": 2}, "--last_step 2 is outside.*3 to 5"),
        ("", {"checkpoint": 4}, "would have 10 steps.*--total_episodes to 320"),
        ("", {"rescored": "../run"}, "Those stored: fixed"),
        ("", {"rescored": "fixed", "last_step": 5}, "lacks step 4"),
        ("--temperature 0.5", {}, "--temperature: a replay generates nothing"),
        ("--mask_truncated_completions", {}, "grpo rescore"),
        ("--use_peft", {"first_step": 2}, r"(?s)first 2 steps.*use_peft"),
    ],
)
def test_a_replay_that_makes_no_sense_is_refused(source, tmp_path, flags, choices, message):
    with pytest.raises(InputError, match=message):
        replayed(source, tmp_path, flags, **choices)
    assert not list(tmp_path.iterdir())


def test_a_replay_of_a_rescore_records_its_rewards_and_is_never_continued_from_another_run(source, tmp_path):
    first = replayed(source, tmp_path, "--run_name first", rescored="fixed")
    assert first.folder.stored_config().rewards.verification_reward == 3

    replayed(source, tmp_path, "--run_name second", last_step=1)
    with pytest.raises(InputError, match="from another run"):
        replayed(first.folder, tmp_path, "--run_name second", last_step=2)


def test_another_model_starts_from_its_own_weights_and_needs_the_same_tokenizer(
    source, tmp_path, model_folder
):
    flags = f"--model_name_or_path {model_folder('qwen3')}"
    other = replayed(source, tmp_path, flags, first_step=4)
    assert column(other, "reward") == [4, 5]
    assert column(other, "routing") == [None, None], "they were the first model's experts"
    with pytest.raises(InputError, match="not the one that the run began with"):
        replayed(source, tmp_path, flags, first_step=4, checkpoint=2)

    model, tokenizer = tiny.save(tiny.model("llama"), tmp_path / "model"), tmp_path / "model/tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"z"', '"Z"'))
    with pytest.raises(InputError, match="another tokenizer"):
        replayed(source, tmp_path, f"--model_name_or_path {model}")


def test_a_branch_that_crashed_while_copying_is_finished_by_the_same_command(source, tmp_path, monkeypatch):
    plan = plan_branch(source.url, 4, {"output_dir": str(tmp_path), "run_name": "branch", "seed": 1})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsTable, "record_all", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        claim_run(check_run(*plan)).__enter__()

    with claim_run(check_run(*plan)) as (setup, _):
        assert (setup.stored_steps, column(setup, "reward")) == (4, [0, 1, 2, 3])
        assert setup.folder.checkpoints.latest() == 2
    with pytest.raises(InputError, match="began in another way"):
        check_run(*plan_branch(source.url, 3, {"output_dir": str(tmp_path), "run_name": "branch"}))
    with pytest.raises(InputError, match="began in another way"):
        check_run(*plan_branch(source.url, 3, {"run_name": "run"}))
    with pytest.raises(InputError, match="Raise --max_train_steps above 6"):
        check_run(*plan_branch(source.url, None, {}))


@given(st.lists(st.tuples(st.sampled_from([1, 3, 4, 10]), st.integers(1, 12)), min_size=1, max_size=4))
def test_however_often_the_data_changes_no_group_id_comes_twice(stretches):
    commits, ids = [], []
    for size, groups in stretches:
        order = PromptOrder.after(commits, size, 0, mixture=str(size))
        slots = [order.next_prompt()[1] for _ in range(groups)]
        if commits and commits[-1].mixture_size != size:
            assert slots[0].epoch >= math.ceil(commits[-1].cursor / commits[-1].mixture_size)
        ids += [slot.epoch * size + slot.position for slot in slots]
        commits.append(Footer({}, {}, order.cursor, mixture=str(size), mixture_size=size))
    assert len(ids) == len(set(ids))
