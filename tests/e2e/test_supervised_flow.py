"""`grpo distill`, `grpo sft` and `grpo dpo` in a chain, each on the result of the one before."""

import json

import numpy as np
import pyarrow.dataset as ds
import pytest
import torch
from support import tiny
from support.running import grpo, wait_until
from transformers import AutoModelForCausalLM

from grpo_core import RunReader
from grpo_core.store.examples import example_samples
from grpo_core.store.folder import RunFolder
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("supervised")
    rows = [{"prompt": f"say {i}", "completion": f"it is {i % 7}"} for i in range(120)]
    rows = [row | {"chosen": row["completion"], "rejected": "no idea"} for row in rows]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    held_out = [row | {"prompt": row["prompt"].replace("say", "say 0")} for row in rows[:9]]
    (folder / "held_out.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    return folder


@pytest.fixture(scope="module")
def words(home, model_folder):
    """The command of each objective, less its run's name. Each builds on the run before."""
    rows = home / "rows.jsonl"
    training = ["--checkpoint_state_freq", 3, "--eval_on_step_0"]
    training += ["--dataset_mixer_eval_list", home / "held_out.jsonl", 9]
    own = {
        "distill": (model_folder("qwen3", spare_words=4), rows, ["--distill_top_k", 6]),
        "sft": (
            model_folder("llama"),
            home / "distill",
            ["--learning_rate", 3e-3, "--distill_weight", 0.5, *training],
        ),
        "dpo": (
            home / "sft/model",
            rows,
            ["--learning_rate", 1e-3, "--use_peft", "--local_eval_every", 3, *training],
        ),
    }
    shared = ["--max_seq_length", 32, "--examples_per_step", 4, "--output_dir", home, "--run_name"]
    return {
        objective: [
            objective,
            "--model_name_or_path",
            model,
            "--dataset_mixer_list",
            source,
            "1.0",
            *flags,
            *shared,
        ]
        for objective, (model, source, flags) in own.items()
    }


@pytest.fixture(scope="module")
def runs(home, words, prefect_server):
    for objective, command in words.items():
        grpo(*command, objective, env=prefect_server.env).finish()
    return {objective: RunFolder(str(home / objective)) for objective in words}


def metric(folder, name):
    return ds.dataset(folder.storage.url_of("metrics")).to_table()[name].drop_null().to_pylist()


def stored(folder):
    return ds.dataset(folder.storage.url_of("rollouts")).to_table()


@pytest.mark.long
@pytest.mark.parametrize("objective", ["distill", "sft", "dpo"])
def test_a_kill_changes_no_bit(runs, words, home, prefect_server, objective):
    calm, killed = runs[objective], RunFolder(str(home / f"killed-{objective}"))
    command = grpo(*words[objective], f"killed-{objective}", env=prefect_server.env)
    command.wait_until(lambda: 5 in killed.rollouts)
    command.process.kill()
    wait_until(lambda: not command.processes(), 15)
    assert len(killed.rollouts.steps()) < len(calm.rollouts.steps())

    grpo("resume", killed.url, env=prefect_server.env).finish()

    assert stored(killed).equals(stored(calm))
    if objective != "distill":
        assert killed.storage.read("model/model.safetensors") == calm.storage.read("model/model.safetensors")


def test_distillation_stores_the_teachers_top_tokens_for_every_row_once(runs):
    calm = stored(runs["distill"])
    assert sorted(calm["position"].to_pylist()) == list(range(120))
    sample = example_samples(calm)[7]
    with torch.no_grad():
        expected = tiny.all_logprobs(tiny.model("qwen3", spare_words=4), sample.prompt_P, sample.response_T)
    np.testing.assert_array_equal(sample.teacher[0], expected.topk(6).indices)
    np.testing.assert_allclose(sample.teacher[1], expected.topk(6).values, atol=1e-4)


def test_sft_learns_from_the_teacher(runs):
    before, after = metric(runs["sft"], "eval/loss")
    assert after < before / 2
    divergence = metric(runs["sft"], "loss/teacher_kl")
    assert np.mean(divergence[-5:]) < np.mean(divergence[:5])


def test_dpo_learns_against_the_starting_models_logprobs(runs):
    folder = runs["dpo"]
    losses = metric(folder, "eval/loss")
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4)
    assert (losses[-1] < 0.1, metric(folder, "eval/accuracy")[-1]) == (True, 1)
    start = AutoModelForCausalLM.from_pretrained(runs["sft"].storage.url_of("model"))
    for sample in example_samples(folder.rollouts.read(29)[0]):
        expected = tiny.logprobs(start, sample.prompt_P, sample.response_T).sum().item()
        assert sample.reference_logprob == pytest.approx(expected, abs=1e-3)


def test_a_run_can_be_queried_and_reported_but_has_no_rollouts_to_replay(runs, browser, capsys):
    folder = runs["dpo"]
    sql = "SELECT response, count(*) AS n FROM rollouts WHERE sample_idx = 1 GROUP BY ALL"
    assert RunReader(folder.url).query(sql).to_pylist() == [{"response": "no idea", "n": 120}]

    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"file://{folder.url}/report.html")
    assert {"Loss", "Ranking", "Implicit rewards"} <= set(page.locator("figure h3").all_inner_texts())
    assert errors == []

    for words in (["replay"], ["rescore"], ["train", "--from"]):
        assert main([*words, folder.url]) == 2
        assert "is a run of `grpo dpo`" in capsys.readouterr().err
