"""The `grpo` command, end to end, with its own Ray and Prefect."""

import ipaddress
import json
import re
from collections import Counter

import numpy as np
import pyarrow.dataset as ds
import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.running import PROMPTS, grpo, write_recipe
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_core.store.folder import RunFolder
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow

STEPS, ASYNC_STEPS = 30, 2


def rows(path):
    return ds.dataset(path).to_table().to_pylist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """Two ranks and two engines, running ahead, with a reference policy. One of each has a head start."""
    folder = tmp_path_factory.mktemp("flow")
    settings = {"total_episodes": STEPS * 32, "async_steps": ASYNC_STEPS, "active_sampling": True}
    settings |= {"num_learners_per_node": [2], "vllm_num_engines": 2, "weight_transport": "cpu", "beta": 0.05}
    settings |= {
        "dataset_mixer_eval_list": ["prompts.jsonl", 6],
        "eval_on_step_0": True,
        "local_eval_every": 15,
    }
    settings |= {"eval_pass_at_k": 8, "eval_response_length": 6, "with_tensorboard": True, "temperature": 0.9}
    settings |= {"checkpoint_state_freq": 10, "keep_last_n_checkpoints": 2, "save_freq": 20}
    recipe = write_recipe(folder, model_folder("llama", head_scale=0.3), **settings)
    return folder / "run", grpo("train", recipe, head_start=True).finish()


def test_the_model_learns(trained):
    metrics = {row["step"]: row for row in rows(trained[0] / "metrics")}
    # It usually gains about 0.6, but an asynchronous run is not repeatable and this is only 48 samples.
    assert metrics[STEPS]["eval/pass_at_1"] > metrics[0]["eval/pass_at_1"] + 0.25


def test_it_listens_on_loopback_only_and_leaves_no_process(trained):
    command = trained[1]
    addresses = [ipaddress.ip_address(address) for address in command.listening]
    assert addresses
    assert all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses), addresses
    assert command.processes() == []


def test_the_terminal_shows_progress_and_the_log_has_the_noise(trained):
    run, command = trained
    assert f"({STEPS}/{STEPS}): reward" in command.stderr
    assert re.search(r"\(2/30\): .*, lr \d\.\d\de-0\d, \d+ (s|min) left", command.stderr)
    assert str(run) in command.stdout
    assert "Finished in state" not in command.stdout + command.stderr
    log = (run / "train.log").read_text()
    assert all(
        f"'{task}" in log for task in ("generate 0.0", "score 0.0", "filter 0.0", "train 0", "checkpoint 10")
    )


def test_ray_starts_before_the_data_is_read_and_that_is_done_once(trained):
    log = (trained[0] / "train.log").read_text()
    assert log.count(f"{PROMPTS} prompt(s)") == log.count("Started a local Ray instance") == 1
    assert log.index("Started a local Ray instance") < log.index(f"{PROMPTS} prompt(s)")


def test_every_sample_is_stored_and_none_is_older_than_allowed(trained):
    samples = rows(trained[0] / "rollouts")
    assert set(Counter(sample["group_id"] for sample in samples).values()) == {8}
    assert Counter(s["step"] for s in samples if s["status"] == "trained") == dict.fromkeys(range(STEPS), 32)
    assert "zero_std" in {sample["status"] for sample in samples}
    lags = {sample["step"] - version for sample in samples for version in sample["policy_versions"]}
    assert min(lags) >= 0
    assert 0 < max(lags) <= ASYNC_STEPS
    for sample in samples:
        number = json.loads(sample["columns"])["number"]
        text = tiny.tokenizer().decode(sample["prompt_tokens"])
        assert text == f"<s>say {number}{' now' * (number % 4)}\n:", "one BOS, and the template's own"


def test_metrics_agree_with_the_stored_rows(trained):
    samples = rows(trained[0] / "rollouts")
    metrics = rows(trained[0] / "metrics")
    assert metrics[0]["debug/vllm_vs_local_logprob_diff_max"] < 1e-4
    for row in metrics[:STEPS]:
        kept = [s for s in samples if s["step"] == row["step"] and s["status"] == "trained"]
        assert row["learner_loss_tokens"] == sum(sum(s["loss_mask"]) for s in kept)
        assert row["scores"] == pytest.approx(np.mean([s["reward"] for s in kept]))
        assert row["time/total"] > row["time/training"] > 0
    # Step s ends with the sync of version s + 1, so its count is of the tokens sampled under version s.
    sampled = Counter(v for sample in samples + rows(trained[0] / "eval") for v in sample["policy_versions"])
    assert [row["engine_tokens"] for row in metrics[:STEPS]] == [sampled[step] for step in range(STEPS)]
    assert list((trained[0] / "tensorboard").rglob("events*"))


def test_each_evaluation_has_every_prompt_under_one_policy(trained):
    samples = rows(trained[0] / "eval")
    assert Counter(sample["step"] for sample in samples) == {0: 48, 15: 48, 30: 48}
    assert len({(sample["step"], sample["prompt_id"]) for sample in samples}) == 3 * 6
    assert all(set(sample["policy_versions"]) == {sample["step"]} for sample in samples)
    assert max(len(sample["response_tokens"]) for sample in samples) == 6


def test_the_final_model_loads_and_is_what_the_engines_served(trained):
    model = AutoModelForCausalLM.from_pretrained(trained[0] / "model")
    assert AutoTokenizer.from_pretrained(trained[0] / "model").chat_template == tiny.TEMPLATE
    assert model.generation_config.eos_token_id == [tiny.EOS]
    for sample in rows(trained[0] / "eval" / f"{STEPS:06d}.parquet"):
        logprobs = tiny.logprobs(model, sample["prompt_tokens"], sample["response_tokens"], 0.9)
        np.testing.assert_allclose(logprobs.detach(), sample["logprobs"], atol=1e-4)


def test_old_checkpoints_are_pruned_and_any_other_can_be_exported(trained, capsys):
    run = trained[0]
    scores = {row["step"]: row["eval/scores"] for row in rows(run / "metrics")}
    best = max((15, 30), key=scores.get)
    # That of 15 steps was the best when it was saved.
    assert RunFolder(str(run)).checkpoints.versions() == sorted({best, 20, 30})
    during_training = load_file(run / "exports/000020/model.safetensors")
    (run / "exports/000020/model.safetensors").unlink()

    assert main(["export", str(run), "--step", "20", "--overwrite"]) == 0

    torch.testing.assert_close(
        load_file(run / "exports/000020/model.safetensors"), during_training, rtol=0, atol=0
    )
    assert main(["export", str(run), "--step", "10"]) == 2
    assert "20, 30" in capsys.readouterr().err


@pytest.mark.long
def test_the_final_model_is_served_by_vllm_in_grpo_eval(trained, vllm_environment, tmp_path):
    run = trained[0]
    flags = ["--dataset_mixer_eval_list", run.parent / "prompts.jsonl", "1.0", "--verifier", "gsm8k"]
    flags += ["--engine", "vllm", "--vllm_enforce_eager", "--response_length", 4, "--eval_pass_at_k", 2]
    flags += ["--stop_strings", "7"]  # a response that is cut off does not score
    flags += ["--output_dir", tmp_path]

    command = grpo("eval", run / "model", *flags, env=vllm_environment, head_start=True).finish()

    assert json.loads(command.stdout)["eval/pass_at_2"] > 0.5
    assert len(rows(next(tmp_path.glob("*/eval")))) == 2 * PROMPTS
    assert command.processes() == []


@pytest.mark.long
def test_vllm_built_for_gpus_is_refused_on_a_cpu(model_folder, tmp_path):
    recipe = write_recipe(tmp_path, model_folder("llama"), engine="vllm", device="cpu")

    command = grpo("train", recipe).finish(2)

    assert "This build of vLLM needs a GPU" in command.stderr


@pytest.mark.long
def test_a_mistake_found_during_a_head_start_leaves_nothing_behind(model_folder, tmp_path):
    recipe = write_recipe(tmp_path, model_folder("llama"), vllm_num_engines=1, tensor_parallel_size=3)

    command = grpo("train", recipe, head_start=True)
    command.wait_until(lambda: command.find("LearnerActor") and command.find("EngineActor"))
    command.finish(2)

    assert "must divide the model's" in command.stderr
    assert command.processes() == [] and not (tmp_path / "run").exists()
