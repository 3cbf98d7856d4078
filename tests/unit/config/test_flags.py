"""The command line: spellings, layers, and how mistakes are reported."""

import shlex
import shutil
import subprocess
import sys
from importlib import resources

import pytest

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.config.open_instruct import FOREIGN_NAMES, SHARED_NAMES
from grpo_core.config.settings import all_settings, full_name


def load(line, **layers):
    return load_config(flags=shlex.split(line), **layers)


def mistakes(line, **layers):
    with pytest.raises(InputError) as caught:
        load(line, **layers)
    return [mistake.strip() for mistake in str(caught.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--active_sampling", "active_sampling", True),
        ("--active_sampling --seed 1", "active_sampling", True),
        ("--active_sampling TRUE", "active_sampling", True),
        ("--inflight_updates False", "inflight_updates", False),
        ("--inflight_updates=n", "inflight_updates", False),
        ("--no_inflight_updates", "inflight_updates", False),
        ("--no_resampling_pass_rate 0.875", "no_resampling_pass_rate", 0.875),
        ("--total_episodes 10_000", "total_episodes", 10_000),
        ("--total_episodes 1.5e4", "total_episodes", 15_000),
        ("--learning-rate=1e-6", "learning_rate", 1e-6),
        ("--learn 1e-6", "learning_rate", 1e-6),
        ("--keep_last_n_checkpoints -1", "keep_last_n_checkpoints", -1),
        ("--non_stop_penalty_value -1e-1", "non_stop_penalty_value", -0.1),
        ("--num_learners_per_node 8 8", "num_learners_per_node", [8, 8]),
        ("--num_learners_per_node=8 4", "num_learners_per_node", [8, 4]),
        ("--stop_strings 'Question: ' --- a=b", "stop_strings", ["Question: ", "---", "a=b"]),
        ("--dataset_mixer_list a 1.0 b 64", "dataset_mixer_list", ["a", "1.0", "b", "64"]),
        ("--loss_denominator 1024", "loss_denominator", 1024.0),
        ("--run_name 007", "run_name", "007"),
        ("--run_name cafe\u0301", "run_name", "caf\u00e9"),
        ("--sft_messages_key none", "sft_messages_key", "none"),
        ("--pack_length 600 --pack_length None", "pack_length", None),
        ("--stop_strings a --stop_strings none", "stop_strings", []),
        ("--seed 1 --seed 2", "seed", 2),
        ("--learning_r 1e-6", "learning_rate", 1e-6),
        ("--stop_string a", "stop_strings", ["a"]),
        ("--model_name a/b", "model_name_or_path", "a/b"),
        ("--chat_template tulu", "chat_template_name", "tulu"),
        ("--template_kwargs enable_thinking=False", "template_kwargs", {"enable_thinking": False}),
        ("""--template_kwargs '{"a": [1]}'""", "template_kwargs", {"a": [1]}),
    ],
)
def test_spelling(line, name, value):
    assert load(line).flat()[name] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lerning_rate 1", "--lerning_rate: unknown flag; did you mean --learning_rate?"),
        ("--lr 1e-6 --lr_scheduler_type constant", "--lr: unknown flag; did you mean --learning_rate?"),
        (
            "--tokenizer_name_or_path a/b",
            "--tokenizer_name_or_path: the model's own tokenizer is always used",
        ),
        ("--max_length 9", "--max_length: unknown flag; did you mean --response_length, or in SFT"),
        ("--rollouts 8", "--rollouts: unknown flag; did you mean --num_samples_per_prompt_rollout?"),
        ("--rollout 8", "--rollout: names an agent"),
        ("--max_grad 1", "--max_grad: unknown flag; did you mean --max_grad_norm?"),
        ("--stall 1", "--stall: unknown flag; did you mean --stall_alert_minutes?"),
        ("--zzz", "--zzz: unknown flag; see --help"),
        ("--clip 1", "--clip: is ambiguous: it starts clip_higher, clip_lower"),
        ("--seed", "--seed: needs a value"),
        ("--seed 1 2", "--seed: takes one value, but got ['1', '2']"),
        ("--seed none", "--seed: should be a valid integer (got 'none')"),
        ("--seed 1.25e1", "--seed: should be a valid integer (got '12.5')"),
        ("--beta nan", "--beta: should be a finite number (got 'nan')"),
        ("--active_sampling maybe", "--active_sampling: should be true or false (got 'maybe')"),
        ("--loss_fn ppo", "--loss_fn: should be 'dapo', 'cispo', 'gspo' or 'rloo' (got 'ppo')"),
        ("--run_name ../up", "--run_name: should be a folder name"),
        ("--template_kwargs {a", "--template_kwargs: is not valid JSON"),
        ("--template_kwargs a", "--template_kwargs: takes a JSON object or key=value words"),
        ("--single_gpu_mode --vllm_num_engines 2", "single_gpu_mode needs"),
        ("--wandb_project_name a/b", "--wandb_project_name: is not a valid name (got 'a/b')"),
        ("stray --seed 1", "'stray': expected a --flag before this value"),
        ("--stop_strings a -seed 1", "'-seed': write --seed, with two hyphens"),
        ("--stop_strings a \N{EM DASH}seed 1", "'\N{EM DASH}seed': write --seed, with two hyphens"),
        ("'--seed 1'", "'--seed 1': write --seed, with two hyphens, as a word of its own"),
    ],
)
def test_mistake(line, message):
    [mistake] = mistakes(line)
    assert mistake.startswith(message)


def test_a_secret_is_refused_and_not_repeated():
    assert mistakes("--hf_token=hf_secret") == [
        "--hf_token: unknown flag; keys and tokens are read from the environment only"
    ]


def test_every_mistake_is_reported_at_once():
    found = mistakes(
        "--sede 1 --temperature hot --kl_estimator 9 --load_ref_policy false --use_vllm_logprobs "
        "--pack_length 8 --tokenizer_name other --beta 0.1 --response_length 64",
        required=["model_name_or_path"],
    )
    assert sorted(mistake.split()[0] for mistake in found) == [
        "--kl_estimator:",
        "--model_name_or_path:",
        "--sede:",
        "--temperature:",
        "--tokenizer_name:",
        "beta",
        "pack_length",
        "use_vllm_logprobs",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "--load_ref_policy false --beta zero",
        "--total_episodes 8 --num_unique_prompts_rollout two",
        "--fsdp_shard_degree 8 --num_learners_per_node eight",
    ],
)
def test_a_conflict_with_a_wrong_value_is_not_guessed_at(line):
    [mistake] = mistakes(line)
    assert "valid" in mistake


def test_a_conflict_in_a_section_hides_none_between_sections():
    found = mistakes("--num_learners_per_node 1 --fsdp_shard_degree 3 --pack_length 8 --response_length 64")
    assert [mistake.split()[0] for mistake in found] == ["fsdp_shard_degree", "pack_length"]


def test_later_layers_win_and_only_the_result_is_validated(tmp_path):
    base = load("--seed 1 --alpha 0.1 --temperature 0.1 --clip_lower 0.1")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("alpha: 0.2\ntemperature: 0.2\nclip_lower: 0.2\nload_ref_policy: false\nbeta: wrong\n")
    overrides = {"sampling": {"temperature": 0.3}, "clip_lower": 0.3}
    config = load_config(str(recipe), ["--clip_lower", "0.4", "--beta", "0"], overrides=overrides, base=base)
    names = ["seed", "alpha", "temperature", "clip_lower"]
    assert [config.flat()[name] for name in names] == [1, 0.2, 0.3, 0.4]


def test_overrides_take_python_values():
    config = load(
        "", overrides={"dataset_mixer_list": ["a", 1.0, "b", 2], "run_name": 7, "pack_length": None}
    )
    assert (config.data.dataset_mixer_list, run_name(config)) == (["a", "1.0", "b", "2"], "7")
    assert mistakes("", overrides={"seed": True})[0].startswith(
        "overrides: --seed: should be a valid integer"
    )


def test_a_dumped_config_loads_unchanged():
    config = load("--dataset_mixer_list a 1.0 --stop_strings 'a b' --loss_denominator 8 --learning_rate 1e-7")
    assert load("", overrides=config.model_dump()) == load("", overrides=config.flat()) == config
    assert load("", base=config) == config
    assert load("") == RunConfig()


def test_only_what_affects_learning_renames_a_run():
    name = run_name(load(""))
    assert run_name(load("--num_reward_workers 3 --vllm_num_engines 2 --with_tracking --beta 0")) == name
    assert (
        len(
            {
                name,
                run_name(load("--beta 0.05")),
                run_name(load("--seed 1")),
                run_name(load("--total_episodes 256")),
            }
        )
        == 4
    )


def test_flags_with_no_effect_get_one_notice(caplog):
    config = load(
        "--deepspeed_stage 3 --deepspeed_zpg 8 --oe_eval_tasks a,b --try_beaker_x --send_slack_alerts"
    )
    [notice] = caplog.messages
    assert config == RunConfig()
    assert "--deepspeed_stage, --deepspeed_zpg: there is no DeepSpeed" in notice
    assert "--oe_eval_tasks, --try_beaker_x: nothing is sent" in notice
    assert "--send_slack_alerts: alert_block names" in notice


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--load_in_8bit", "cannot be kept in 8 bits"),
        ("--lora_dropout 0.05 --use_peft", "no dropout"),
        ("--lora_modules_to_save lm_head --use_peft", "only adapters"),
        ("--no_set_weight_decay_on_bias_and_norm --weight_decay 0.1", "every weight"),
        ("--dataset_transform_fn rlvr_tokenize_v1 mine", "change in the data"),
        ("--cache_dataset_only", "--dry_run"),
        ("--resume_from_checkpoint old/step10", "--from"),
        ("--tokenizer_revision v2 --model_revision v1", "only repeat model_revision"),
    ],
)
def test_a_refusal_says_why(line, reason):
    (mistake,) = mistakes(line)
    assert reason in mistake


def test_all_194_flags_of_open_instruct_are_known():
    assert full_name("wandb_project") == "wandb_project_name"
    assert len(SHARED_NAMES | FOREIGN_NAMES) == 194


def test_training_refuses_a_feature_that_would_change_what_is_learnt():
    (mistake,) = mistakes("--model_name_or_path org/model --tokenizer_name_or_path org/other")
    assert "own tokenizer is always used" in mistake
    assert load("--tokenizer_name_or_path none") == RunConfig()


def test_each_name_has_one_meaning():
    names = [name for section in RunConfig.sections().values() for name in section.model_fields]
    assert len(names) == len(set(names))
    assert FOREIGN_NAMES.isdisjoint(names)
    assert all_settings().keys() >= SHARED_NAMES


def test_our_own_settings_break_no_shortened_last_word_of_open_instruct():
    theirs = SHARED_NAMES | FOREIGN_NAMES
    for name in theirs:
        for prefix in {name[:end] for end in range(name.rfind("_") + 2, len(name))} - all_settings().keys():
            if sum(other.startswith(prefix) for other in theirs) == 1:
                assert full_name(prefix) == name


def test_planning_imports_nothing_heavy():
    code = (
        "import sys, grpo_flows.cli.main as cli;"
        "assert not cli.main('plan --model_name m --dataset_mixer_list d 1.0 --with_tracking'.split());"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"torch", "ray", "prefect", "pyarrow", "fsspec", "transformers", "wandb"}
    assert heavy.isdisjoint(modules.split())


@pytest.mark.parametrize(
    "line",
    [
        "--tokenizer_name_or_path a/b",
        "--tokenizer_revision main",
        "--dataset_skip_cache",
        "--dataset_transform_fn rlvr_tokenize_v1 rlvr_max_length_filter_v1",
        "--load_in_8bit False",
        "--lora_dropout 0.05",
        "--set_weight_decay_on_bias_and_norm false",
    ],
)
def test_a_flag_that_asks_for_what_happens_anyway_only_gets_a_notice(line, caplog):
    assert load(f"--model_name_or_path a/b {line}") == load("--model_name_or_path a/b")
    assert line.split()[0] in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "--record_entropy --trust_remote_code",
        "--verifier_timeout 9 --reward_function_timeout 99",
        "--max_error_share 1 --max_resample_factor 99",
        "--dataset_mixer_eval_list b.csv 1.0 --dataset_mixer_eval_list_splits train",
        "--dataset_mixer_list ./a.csv 1.0 --model_name_or_path ./m/ --reward_functions ./r.py:f",
    ],
)
def test_a_run_keeps_its_name_when_nothing_that_it_learns_changes(line):
    base = "--dataset_mixer_list a.csv 1.0 --model_name_or_path m --reward_functions r.py:f "
    assert (
        run_name(load(base + line))
        == run_name(load(base))
        != run_name(load(base + "--dataset_mixer_list b/a.csv 1.0"))
    )


def test_a_shipped_recipe_has_one_name_wherever_it_is_installed(tmp_path, monkeypatch):
    here = load_config("my_reward")
    name = run_name(here)
    elsewhere = shutil.copytree(str(resources.files("grpo_recipes")), tmp_path / "grpo_recipes")
    monkeypatch.setattr(resources, "files", lambda package: elsewhere)
    moved = load_config("my_reward")
    assert moved.data != here.data
    assert run_name(moved) == name


def test_the_names_in_the_settings_are_those_that_have_code():
    from grpo_core.config.lookups import TOOL_NAMES, VERIFIER_NAMES
    from grpo_core.envs.definition import BUILT_IN
    from grpo_core.rewards.verifiers.catalogue import VERIFIERS

    assert (tuple(VERIFIERS), tuple(BUILT_IN)) == (VERIFIER_NAMES, TOOL_NAMES)
