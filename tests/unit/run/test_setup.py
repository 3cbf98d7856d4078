"""What is refused before any GPU is taken, and what a resume may change."""

import json
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pyarrow as pa
import pytest
from safetensors.torch import load_file, save_file
from support import tiny
from support.running import write_recipe
from support.started import store_steps

from grpo_core import InputError, RunConfig
from grpo_core.analysis.status import run_status
from grpo_core.config.loading import load_config, load_to_continue
from grpo_core.config.naming import run_name
from grpo_core.config.recipes import shipped_recipes
from grpo_core.objectives.replay import Replay
from grpo_core.planning.layouts import Layout, check_layout, choose_layout
from grpo_core.run.branching import plan_branch
from grpo_core.run.claim import record_run
from grpo_core.run.evaluation import for_evaluation
from grpo_core.run.setup import check_run
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path, model_folder):
    return Path(shutil.copytree(model_folder("llama"), tmp_path / "model"))


@pytest.fixture
def config(tmp_path, model):
    return load_config(write_recipe(tmp_path, str(model), total_episodes=128))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model, which is not one of"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}, "lack .*qkv_proj"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(96, 128\)"),
        ({"max_position_embeddings": 16}, "only 16 positions"),
        ({"vocab_size": 10}, "44 tokens"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_by_name(config, model, changes, message):
    edit_json(model / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        check_run(config)


def test_missing_weights_are_named(config, model):
    weights = load_file(model / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if k != "model.norm.weight"}, model / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"lack model.norm.weight"):
        check_run(config)
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match="as safetensors"):
        check_run(config)


def test_a_models_own_code_runs_only_when_trusted(config, model, tmp_path):
    marker = tmp_path / "ran"
    (model / "custom.py").write_text(
        f"from transformers import TokenizersBackend\nopen({str(marker)!r}, 'w').close()\n"
        "class Custom(TokenizersBackend):\n    pass\n"
    )
    edit_json(
        model / "tokenizer_config.json",
        tokenizer_class="Custom",
        auto_map={"AutoTokenizer": [None, "custom.Custom"]},
    )
    with pytest.raises(InputError, match="--trust_remote_code"):
        check_run(config)
    assert not marker.exists()
    check_run(config.with_settings({"trust_remote_code": True}))
    assert marker.exists()


def test_every_end_of_sequence_token_stops_a_response(config, model):
    edit_json(model / "generation_config.json", eos_token_id=[9, tiny.EOS])
    assert check_run(config).inputs.stop_token_ids == (tiny.EOS, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed: 42 -> 1"),
        ({"chat_template_name": "simple_concat_with_space"}, "the training prompts"),
        ({"total_episodes": 32}, "only 1 steps"),
        ({"ref_policy_update_freq": 2}, "ref_policy_update_freq"),
    ],
)
def test_a_resume_refuses_changes_that_would_invalidate_stored_steps(config, changes, message):
    store_steps(config, 2)
    with pytest.raises(InputError, match=message):
        check_run(config.with_settings(changes))


@pytest.mark.parametrize("prompts", [1, 64])
def test_a_resume_or_branch_with_another_batch_keeps_its_steps_unless_it_gives_a_length(config, prompts):
    stored, flags = store_steps(config, 2).config_to_resume(), ["--num_unique_prompts_rollout", str(prompts)]
    size = prompts * config.sizes.samples_per_group

    def steps(*length):
        return check_run(load_to_continue(stored, [*flags, *length])).total_steps

    assert steps() == config.sizes.steps
    assert steps("--max_train_steps", "9") == steps("--total_episodes", str(9 * size)) == 9
    url, batch = RunFolder.of(config).url, {"num_unique_prompts_rollout": prompts}
    assert check_run(*plan_branch(url, 1, batch)).total_steps == config.sizes.steps
    assert check_run(*plan_branch(url, 1, batch | {"max_train_steps": 9})).total_steps == 9


def test_an_fp8_cache_cannot_begin_after_the_step_that_would_check_it(config):
    url, fp8 = store_steps(config, 2).url, {"vllm_kv_cache_dtype": "fp8"}
    for start in ([config.with_settings(fp8)], plan_branch(url, 1, fp8)):
        with pytest.raises(InputError, match="did not train its first step with an FP8"):
            check_run(*start)
    assert check_run(*plan_branch(url, 0, fp8)).config.sampling.has_fp8_cache


def test_a_branch_keeps_an_fp8_cache_only_if_the_first_step_passed_its_check(config):
    config = config.with_settings({"vllm_kv_cache_dtype": "fp8"})
    folder = store_steps(config, 0)
    folder.rollouts.commit(0, pa.table({"step": [0]}), Footer(config.model_dump(mode="json"), {}))
    assert check_run(config).stored_steps == 1
    with pytest.raises(InputError, match="--vllm_kv_cache_dtype auto"):
        check_run(*plan_branch(folder.url, 1, {}))
    MetricsTable(folder.storage).record(0, {"time/total": 1.0})
    assert check_run(*plan_branch(folder.url, 1, {})).config.sampling.has_fp8_cache


def test_a_resume_shows_other_changes_and_works_after_the_folder_has_moved(config, tmp_path, caplog):
    moved = RunFolder(shutil.move(store_steps(config, 2).url, str(tmp_path / "run (1)")))

    setup = check_run(moved.stored_config().with_settings({"learning_rate": 0.5}))

    assert (setup.folder.url, setup.stored_steps) == (moved.url, 2)
    assert "learning_rate: 0.001 -> 0.5" in caplog.text


def test_a_resume_with_a_step_missing_is_refused_by_its_dry_run(config, capsys):
    folder = store_steps(config, 3)
    folder.storage.remove(folder.rollouts.name(1))
    assert main(["resume", folder.url, "--dry_run"]) == 2
    assert "000001.parquet is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    "leave_sign",
    [
        lambda folder: folder.update_record(model_steps=3),
        lambda folder: folder.checkpoints.seal(3, {}),
        lambda folder: MetricsTable(folder.storage).record(2, {"time/total": 1.0}),
    ],
)
def test_a_lost_last_step_is_not_quietly_generated_again(config, leave_sign):
    leave_sign(folder := store_steps(config, 3))
    assert check_run(config).stored_steps == 3
    folder.storage.remove(folder.rollouts.name(2))
    with pytest.raises(InputError, match=r"000002\.parquet is missing"):
        check_run(config)


def test_a_resume_may_hold_out_other_rows_or_add_a_kl_penalty_and_keeps_its_reference(
    config, tmp_path, caplog
):
    folder = store_steps(config, 1)
    changes = {"dataset_mixer_eval_list": [tmp_path / "prompts.jsonl", 4], "beta": 0.1}
    record_run(check_run(config.with_settings(changes)))
    assert "the rows to train on, which are now 36" in caplog.text
    assert check_run(folder.stored_config().with_settings({"beta": 0})).config.keeps_reference
    with pytest.raises(InputError, match="load_ref_policy"):
        check_run(config.with_settings({"load_ref_policy": False}))


def test_a_renewed_link_resumes_the_run_which_keeps_no_signature(config, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()

        def linked(secret):
            url = f"http://me:{secret}@127.0.0.1:{server.server_port}/prompts.jsonl?X-Amz-Signature={secret}"
            return config.with_settings({"dataset_mixer_list": [url, 1], "run_name": None})

        folder = store_steps(linked("canary-1"), 1)
        assert check_run(linked("canary-2")).stored_steps == 1
        server.shutdown()
    assert b"canary" not in folder.storage.read("run.json")


def test_the_starting_model_may_move_but_not_change(config, model, tmp_path):
    store_steps(config, 1)
    config = config.with_settings({"model_name_or_path": shutil.move(model, str(tmp_path / "elsewhere"))})
    assert check_run(config).stored_steps == 1
    tiny.save(tiny.model("llama", seed=1), tmp_path / "elsewhere")
    with pytest.raises(InputError, match="not the one that the run began with"):
        check_run(config)


def test_a_hub_model_keeps_its_commit_and_the_run_its_name(config, model, tmp_path, monkeypatch, caplog):
    repository = tmp_path / "hub/models--team--tiny"
    shutil.copytree(model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = config.with_settings({"model_name_or_path": "team/tiny", "run_name": None})
    store_steps(config, 1)
    (repository / "refs/main").write_text("b" * 40)

    setup = check_run(config)

    assert (run_name(setup.config), setup.config.model.model_revision) == (run_name(config), "a" * 40)
    assert "Changed" not in caplog.text


def test_a_run_whose_rollouts_were_deleted_is_not_overwritten(config):
    storage = store_steps(config, 2).storage
    storage.write("model/config.json", b"{}")
    storage.remove("rollouts")
    with pytest.raises(InputError, match="has model/ but no rollouts"):
        check_run(config)


def test_a_refused_command_leaves_the_users_log_alone(config, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("train.log", "notes.txt"):
        (tmp_path / "run" / name).write_text("mine")
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 2
    assert (tmp_path / "run/train.log").read_text() == "mine"


def test_a_finished_run_refuses_settings_that_ask_for_other_results(config, caplog):
    store_steps(config, 4).storage.write("model/config.json", b"{}")
    check_run(config).folder.update_record(model_steps=4)

    for change in ({"learning_rate": 0.5}, {"eval_pass_at_k": 2}, {"beta": 0.1}):
        with pytest.raises(InputError, match="has finished, with other settings"):
            check_run(config.with_settings(change))
    setup = check_run(config.with_settings({"vllm_num_engines": 2, "hf_repo_id": "me/model"}))

    assert setup.is_finished
    assert (setup.config.engines.vllm_num_engines, setup.config.tracking.hf_repo_id) == (None, "me/model")
    assert "do nothing" in caplog.text
    assert not check_run(config.with_settings({"total_episodes": 160})).is_finished


def test_a_solved_run_has_finished_unless_it_is_made_longer(config):
    folder = store_steps(config, 2)
    folder.storage.write("model/config.json", b"{}")
    folder.update_record(model_steps=2, solved="The task is solved.")

    status = run_status(folder.url)
    assert (status.state, status.step, status.reason) == ("finished", 2, "The task is solved.")
    assert check_run(config).is_finished
    longer = check_run(config.with_settings({"total_episodes": 160}))
    assert not longer.is_finished
    record_run(longer)
    assert run_status(folder.url).state == "stopped"


def test_evaluations_that_could_differ_get_different_folders(config):
    changes = [{}, {"seed": 1}, {"eval_pass_at_k": 2}, {"dataset_mixer_eval_list": ["other.jsonl", "1.0"]}]
    assert (
        len({run_name(for_evaluation(config.with_settings({"run_name": None} | one))) for one in changes})
        == 4
    )


def test_a_folder_that_holds_something_else_is_left_alone(config):
    with pytest.raises(InputError, match="not a run, and already holds"):
        check_run(config.with_settings({"run_name": "model"}))
    store_steps(config, 0)
    with pytest.raises(InputError, match="both training and"):
        check_run(for_evaluation(config))


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, Layout(False, False, "builtin", "broadcast")),
        (1, {}, Layout(True, True, "vllm", "ipc")),
        (2, {}, Layout(True, False, "vllm", "broadcast")),
        (2, {"single_gpu_mode": True, "engine": "builtin"}, Layout(True, True, "builtin", "ipc")),
        (8, {"weight_transport": "cpu"}, Layout(True, False, "vllm", "cpu")),
        (0, {"device": "gpu"}, Layout(True, False, "vllm", "broadcast")),
        (1, {"device": "cpu"}, Layout(False, False, "builtin", "broadcast")),
    ],
)
def test_hardware_is_detected(gpus, settings, expected):
    assert choose_layout(RunConfig().with_settings(settings), gpus) == expected


def test_a_broadcast_is_refused_only_on_a_machine_with_one_gpu():
    config = RunConfig().with_settings({"weight_transport": "broadcast"})
    check_layout(config, None)
    assert choose_layout(config, 2).transport == "broadcast"
    with pytest.raises(InputError, match="weight_transport broadcast"):
        choose_layout(config, 1)
    assert choose_layout(config.with_settings({"objective": "eval"}), 1).engine == "vllm"  # no weights travel


@pytest.mark.parametrize(("gpus", "engine"), [(0, "vllm"), (1, "builtin")])
def test_grouped_decoding_needs_vllm_on_a_gpu(gpus, engine):
    config = RunConfig().with_settings({"vllm_grouped_decode": True, "engine": engine})
    with pytest.raises(InputError, match="vllm_grouped_decode needs vLLM on a GPU"):
        choose_layout(config, gpus)


@pytest.mark.parametrize(
    "settings",
    [
        {"vllm_grouped_decode": True, "device": "cpu"},
        {"vllm_tensor_parallel_size": 2, "device": "cpu"},
        {"vllm_tensor_parallel_size": 2, "engine": "builtin"},
        {"vllm_tensor_parallel_size": 3, "engine": "vllm"},
    ],
)
def test_an_engines_settings_can_stop_a_run_but_not_its_replay(config, settings):
    config = config.with_settings({"engine": "auto"})
    folder, config = store_steps(config, 1), config.with_settings(settings | {"run_name": "another"})
    with pytest.raises(InputError, match=next(iter(settings))):
        check_run(config)
    assert Replay.load_inputs(config, folder, has_begun=True).stop_token_ids == (tiny.EOS,)


def test_the_plan_shares_a_lone_gpu(capsys):
    command = "plan single_gpu --single_gpu_mode false --nodes 1 --gpus_per_node 1 --json"
    assert main(command.split()) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["nodes"], shown["chosen"]["share_gpus"]) == (1, True)


@pytest.mark.parametrize(
    "flags", ["--tensor_parallel_size 3 --num_learners_per_node 6", "--vllm_tensor_parallel_size 3"]
)
def test_the_plan_refuses_a_layout_that_the_model_cannot_take(flags, caplog, capsys):
    assert main(["plan", "qwen3_4b_dapo", *flags.split()]) == 2
    assert "(3) must divide the model's num_attention_heads (32)" in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--vllm_grouped_decode --device cpu", "needs vLLM on a GPU"),
        ("--vllm_grouped_decode --model_dtype float32", "model_dtype is float32"),
        ("--vllm_grouped_decode --objective distill", "changes nothing in distillation"),
        ("--vllm_kv_cache_dtype fp8 --device cpu", "fp8 needs vLLM on a GPU"),
        ("--vllm_kv_cache_dtype fp8 --use_rho_correction false", "fp8 needs use_rho_correction"),
        ("--vllm_compile --vllm_enforce_eager", "cannot go with vllm_enforce_eager"),
        ("--weight_transport ipc --device cpu", "on one GPU, but the run has no GPU"),
        ("--weight_transport ipc --share_gpus false", "on one GPU, but they are apart"),
        ("--weight_transport ipc --vllm_num_engines 2 --num_learners_per_node 1", "on one GPU"),
        ("--share_gpus --vllm_tensor_parallel_size 2", "share_gpus needs"),
        ("--share_gpus false --single_gpu_mode", "cannot go with share_gpus false"),
        ("--weight_transport broadcast --single_gpu_mode", "on different GPUs, but they share one"),
        ("--weight_transport broadcast --nodes 1 --gpus_per_node 1", "on different GPUs"),
        ("--vllm_tensor_parallel_size 2 --engine builtin", "needs vLLM"),
        ("--use_peft --ref_policy_update_freq 2", "cannot go with use_peft"),
    ],
)
def test_the_plan_needs_no_model_to_refuse_what_none_can_take(flags, reason, caplog, capsys):
    assert main(f"plan --model_name_or_path no/such --dataset_mixer_list d 1.0 {flags}".split()) == 2
    assert reason in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_shipped_recipes_are_valid(recipe, capsys):
    assert main(["plan", recipe, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["learner_gpus"] >= 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", 'Did you mean "train"?'),
        ("resume", "RUN requires an argument"),
        ("resume --seed 1 run", "comes after the flags"),
        ("export run --step 1.5", "--step"),
        ("plan quickstart --gpu_gib nan", "--gpu_gib"),
        ("train --model_name_or_path some/model --objective eval", "nothing to evaluate on"),
        ("resume nowhere", "no run.json"),
        ("train quickstart --learning_rte 1", "learning_rate"),
        ("eval some/model", "nothing to evaluate on"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = (
        "import sys, grpo_flows.cli.main as c; c.main(['train', '-h']); print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--learning_rate" in result.stdout
    assert not {"torch", "ray", "prefect", "transformers", "pyarrow"} & set(result.stderr.split())


def test_a_near_miss_of_a_run_a_model_or_a_recipe_names_the_right_one(tmp_path, capsys):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/run.json").write_text("{}")
    (tmp_path / "mine.yaml").touch()
    assert main(["resume", str(tmp_path)]) == main(["plan", f"{tmp_path}/mine.yml"]) == 2
    errors = capsys.readouterr().err
    assert f"such as {tmp_path}/first." in errors and f"Did you mean {tmp_path}/mine.yaml?" in errors
    (tmp_path / "output/listed").mkdir(parents=True)
    (tmp_path / "output/listed/run.json").write_text("{}")
    assert main(["status", f"{tmp_path}/listed"]) == 2
    assert f"Did you mean {tmp_path}/output/listed?" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"whose trained model is .*first/model"):
        check_run(RunConfig().with_settings({"model_name_or_path": f"{tmp_path}/first"}))


def test_max_steps_without_tools_is_not_taken_for_the_length_of_the_run(tmp_path, model, caplog):
    check_run(load_config(write_recipe(tmp_path, str(model), max_steps=3)))
    assert "The length of the run is --max_train_steps" in caplog.text


def test_an_old_vllm_gets_no_recurrent_prompt_of_one_token(config, tmp_path, model_folder, monkeypatch):
    (rows := tmp_path / "short.jsonl").write_text(
        '{"prompt": "12", "answer": "1"}\n{"prompt": "7", "answer": "1"}\n'
    )
    (template := tmp_path / "bare.jinja").write_text("{{ messages[0].content }}")
    settings = {"dataset_mixer_list": [str(rows), "1"], "dataset_mixer_eval_list": [], "verifier": "gsm8k"}
    settings |= {"chat_template_name": str(template), "model_name_or_path": model_folder("qwen3.5")}
    config = config.with_settings(settings | {"device": "auto", "engine": "vllm"})
    check_run(config)

    monkeypatch.setattr("grpo_core.engines.interface.version", lambda _: "0.26.0")

    with pytest.raises(InputError, match=r"short\.jsonl, line 2: .* one token"):
        check_run(config)
    check_run(config.with_settings({"engine": "builtin"}))
