"""What unset settings come to, by the objective, the model and the data."""

import json

import pytest
from support.running import write_recipe

from grpo_core import InputError, RunConfig
from grpo_core.config.loading import load_config, load_for
from grpo_core.objectives.grpo import count_episodes
from grpo_core.objectives.lengths import TokenBudget
from grpo_core.run.claim import record_run
from grpo_core.run.format_1 import with_stored_defaults
from grpo_core.run.setup import check_run
from grpo_core.store.migrations import format_1_identities


def load(flags, recipe=None, **options):
    return load_config(recipe, flags.split(), **options)


@pytest.mark.parametrize(
    ("flags", "rate", "beta"),
    [
        ("", 1e-6, 0),
        ("--use_peft", 1e-5, 0),
        ("--objective sft", 2e-5, None),
        ("--objective sft --use_peft", 2e-4, None),
        ("--objective dpo --use_peft", 5e-6, 5),
        ("--objective dpo", 5e-7, 5),
    ],
)
def test_the_rate_and_beta_follow_the_objective(flags, rate, beta):
    values = load(flags).objective_defaults()
    assert (values["learning_rate"], values.get("beta")) == (rate, beta)


@pytest.mark.parametrize(("objective", "rate"), [("sft", 2e-5), ("dpo", 5e-7)])
def test_a_lora_run_of_format_1_keeps_its_rate(objective, rate):
    config = load(f"--objective {objective} --use_peft")
    assert (
        with_stored_defaults(config, config.with_settings({"learning_rate": rate})).optimizer.learning_rate
        == rate
    )
    (identity,) = format_1_identities(config)
    assert identity.get("learning_rate", 2e-5) == rate


@pytest.mark.parametrize("objective", ["grpo", "dpo"])
def test_a_form_sent_back_whole_trains_with_the_defaults_of_its_flow(objective):
    form = (
        RunConfig().with_settings({"model_name_or_path": "m", "dataset_mixer_list": ["d", "1"]}).model_dump()
    )
    form["supervised"]["objective"] = objective
    config = load_for("dpo", base=RunConfig.model_validate(form))
    assert config.objective_defaults() == load("--objective dpo").objective_defaults()


@pytest.mark.parametrize(
    "flags", ["--beta 0.1", "--ref_policy_update_freq 2", "--custom_loss a.py", "--load_ref_policy"]
)
def test_a_reference_is_kept_only_when_something_needs_it(flags):
    assert load(flags).keeps_reference and not load("").keeps_reference


@pytest.mark.parametrize(
    ("flags", "prompts", "steps"),
    [
        ("", 500, 200),
        ("", 16_001, 1001),
        ("--num_train_epochs 2", 500, 63),
        ("--max_train_steps 900", 500, 900),
        ("--num_train_epochs 2 --max_train_steps 9", 500, 9),
        ("--total_episodes 1280", 500, 10),
    ],
)
def test_the_length_of_a_run(flags, prompts, steps):
    assert count_episodes(load(flags), prompts) == steps * 16 * 8


def test_a_length_takes_the_place_of_a_recipes_or_a_stored_one():
    longer = load("--max_train_steps 50", "quickstart")
    assert count_episodes(longer, 10) == 50 * 32
    assert count_episodes(load("--total_episodes 3200", base=longer), 10) == 3200


@pytest.mark.parametrize(
    ("flags", "context", "longest", "thinks", "room", "response"),
    [
        ("", 32768, 900, False, 30720, 2048),
        ("", 32768, 900, True, 24576, 8192),
        ("", 2048, 900, False, 1536, 1148),
        ("--pack_length 512", 32768, 100, False, 384, 412),
        ("--response_length 100 --eval_response_length 500", 2048, 900, False, 1548, 100),
    ],
)
def test_prompt_and_response_share_the_context(flags, context, longest, thinks, room, response):
    found = TokenBudget(load(flags), context)
    assert found.for_a_prompt(thinks) == room
    assert found.limits(longest, thinks) == {"max_prompt_token_length": longest, "response_length": response}


@pytest.mark.slow
def test_a_run_stores_what_its_unset_settings_came_to_and_finds_the_prompt_limit_again(
    tmp_path, model_folder
):
    unset = dict.fromkeys(["max_prompt_token_length", "response_length", "learning_rate"])
    record_run(setup := check_run(load_config(write_recipe(tmp_path, model_folder("llama"), **unset))))

    stored = setup.folder.stored_config()
    assert [stored.flat()[name] for name in unset] == [21, 512 - 21, 1e-6]
    assert (stored.sizes.max_sample_length, stored.sizes.steps, stored.run.exp_name) == (512, 200, "grpo")
    assert setup.folder.config_to_resume().data.max_prompt_token_length is None


@pytest.mark.slow
def test_sft_keeps_answers_whole_and_held_out_rows_out(tmp_path, model_folder, caplog):
    def checked(*lengths):
        rows = [{"prompt": "q", "completion": "a" * length} for length in lengths]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags = f"""--model_name_or_path {model_folder("llama")} --output_dir {tmp_path} --objective sft
            --dataset_mixer_list {tmp_path}/rows.jsonl 1 --chat_template_name simple_concat_with_space
            --dataset_mixer_eval_list {tmp_path}/rows.jsonl 1 --dataset_mixer_eval_list_splits test[:2]"""
        return check_run(load(flags))

    setup = checked(*range(381, 401), 600)
    assert (len(setup.inputs.examples), setup.config.supervised.max_seq_length) == (18, 403)
    assert "dropped 1 that the model's context (512) is too short for (line 21)" in caplog.text
    with pytest.raises(InputError, match=r"(?s)1 of its 4 rows.*line 4.*--max_seq_length 512"):
        checked(1, 2, 3, 600)
