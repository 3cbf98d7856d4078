"""The report: its numbers and warnings, and the page in a real browser."""

import re
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.pages import click_point, drawn_lines, report_data, visit  # noqa: F401
from support.stored import END, HOSTILE, Writer, completion, group, small_run

from grpo_core.algorithm.metrics import batch_metrics
from grpo_core.analysis import report
from grpo_core.analysis.curves import Curve
from grpo_core.analysis.findings import findings_of
from grpo_core.analysis.report import write_report
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.record import Origin, Replay
from grpo_core.store.schema import to_groups
from grpo_flows.cli.main import main


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_numbers_are_those_of_the_samples(place, tmp_path, request):
    parent = tmp_path if place == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"
    run = small_run(f"{parent}/run")
    assert main(["report", run.url]) == 0

    (data,) = report_data(run.folder.storage.read("report.html"))

    expected = {
        "reward": [40 / 9, 5],
        "pass_1": [4 / 9, 1 / 2],
        "pass_k": [2 / 4, 2 / 3],
        "truncated": [1 / 9, 0],
        "tied_solved": [2 / 9, 2 / 6],
        "tied_unsolved": [4 / 9, 2 / 6],
        "lag_max": [0, 1],
        "eval_pass_1": [0, 1 / 2],
        "eval_pass_k": [0, 1],
        "kl": [0.01],
    }
    for name, values in expected.items():
        assert data["curves"][name][1] == pytest.approx(values, rel=1e-3), name
    assert data["seconds"] == {"training": 5, "total": 10}
    verdicts = {prompt["question"]: prompt["verdict"] for prompt in data["prompts"]}
    assert verdicts == {name: name for name in ("always", "never", "newly", "lost")} | {"held out": "newly"}
    assert (
        sum("packed" in one for prompt in data["prompts"] for one in prompt["visits"]) == data["groups"] == 9
    )


def test_a_replay_of_traces_says_where_it_comes_from_and_shows_no_lag(tmp_path):
    folder = small_run(tmp_path / "run").folder
    origin = Origin("/runs/source", "", 0, Replay(3, 4, None, (), of_traces=True))
    folder.update_record(origin=origin)

    (run,) = report_data(write_report(folder.url))

    assert (run["origin"], run["status"]["total_steps"], run["imported"]) == (
        "replays steps 3 to 4 of source",
        2,
        True,
    )
    assert "lag" not in run["curves"]


def test_a_replay_shows_the_lag_that_its_samples_had_in_the_source(tmp_path):
    source = Writer(tmp_path / "source")
    for step, version in enumerate([0, 0, 1, 1]):
        source.step(
            group("a", (completion("7", versions=(version,)), 10.0), (completion("1", versions=(step,)), 0.0))
        )
    replay = Writer(tmp_path / "replay")
    origin = Origin(source.url, source.folder.identity(), 0, Replay(2, 3, None, ()))
    replay.folder.update_record(origin=origin)
    for step in range(2):
        table, footer = source.folder.rollouts.read(step + 2)
        metrics = batch_metrics(to_groups(table), step + 2, source.config.sizes, source.config.rewards)
        replay.folder.rollouts.commit(step, table, replace(footer, metrics=metrics))

    (run,) = report_data(write_report(replay.url))

    assert run["curves"]["lag_max"] == [[0, 1], [1, 2]]


def test_diversity_and_length_are_measured_within_groups(tmp_path):
    run = Writer(tmp_path / "run")
    run.step(group("a", ("same", 0.0), ("same", 0.0)), group("b", ("longer", 10.0), ("longer", 10.0)))
    run.config = run.config.with_settings({"non_stop_penalty": True})
    run.step(group("a", ("one", 10.0), ("TWO WORDS", 0.0), ("7", "gsm8k: died")))

    (data,) = report_data(write_report(run.url))

    assert data["curves"]["diversity"] == [[0, 1], [0, 1]]
    assert data["curves"]["length_correlation"] == [[1], [-1]]
    assert data["curves"]["reward"][1] == [5, 5], "an error is not a zero"
    assert [one["title"] for one in data["findings"]] == ["The rewards changed during the run"]


@pytest.mark.parametrize(
    ("ends", "title"),
    [
        ({"truncated": (0.02, 0.2)}, "Truncation is rising"),
        ({"truncated": (0.5, 0.5)}, "Many responses are cut off"),
        ({"diversity": (0.8, 0.2)}, "Diversity is collapsing"),
        ({"surprisal": (1.0, 0.05)}, "Entropy is collapsing"),
        ({"entropy": (0.5, 3.0)}, "Entropy is climbing"),
        ({"length_correlation": (0.1, 0.8)}, "The reward tracks length"),
        ({"pass_1": (0.7, 1), "diversity": (0.8, 0.1)}, "The training prompts have become easy"),
        ({}, None),
    ],
)
def test_each_trouble_has_its_warning_and_a_healthy_run_none(ends, title):
    healthy = {"truncated": (0.1, 0.1), "diversity": (0.8, 0.7), "surprisal": (0.6, 0.4)}
    random = np.random.default_rng(0)
    curves = {
        name: Curve(np.arange(50.0), np.linspace(*pair, 50) + random.normal(0, 0.02, 50))
        for name, pair in (healthy | ends).items()
    }
    assert [finding.title for finding in findings_of(curves, [])] == ([title] if title else [])


def test_a_fall_in_the_reward_or_a_failing_tool_is_a_warning_that_names_its_curve(tmp_path):
    run = Writer(tmp_path / "run")
    for step in range(12):
        reward = 8.0 if step < 8 else 2.0
        metrics = {"unfiltered_scores": reward, "tools/add/failure_rate": 1, "time/total": 1}
        run.step(group("a", ("7", 10.0), ("1", 2 * reward - 10)), metrics=metrics)

    (data,) = report_data(write_report(run.url))

    shown = {one["title"]: one["chart"] for one in data["findings"]}
    assert shown == {"The reward has collapsed": "reward", "The tool add always fails": "failures:add"}
    assert data["ends"]["reward"] == {"first": 8, "last": 2, "count": 2}


def test_an_agents_prompt_is_titled_by_its_user_turn(tmp_path):
    one = group(f"system\nBe brief.{END}\nuser\nAdd 3 and 4.{END}\nassistant\n", ("7", 10.0))
    run = Writer(tmp_path / "run")
    run.step(replace(one, prompt=replace(one.prompt, columns="{}")), metrics={"agent/calls": 3})

    (data,) = report_data(write_report(run.url))

    assert (data["prompts"][0]["question"], data["curves"]["agent_calls"]) == ("Add 3 and 4.", [[0], [3]])


def test_data_sets_are_named_by_their_source_and_go_from_first_to_last(tmp_path):
    mixer = {"dataset_mixer_list": ["easy.jsonl", "1.0", "hard.jsonl", "1.0"]}
    run = small_run(tmp_path / "run", dataset_mixer_eval_list=["test.jsonl", "1.0"], **mixer)

    def solved():
        rows = report_data(write_report(run.url))[0]["datasets"]
        assert {row["verifier"] for row in rows} == {"gsm8k"}
        return {row["dataset"]: [row["ends"]["solved"][end] for end in ("first", "last")] for row in rows}

    assert solved() == {"easy.jsonl + hard.jsonl": [4 / 9, 1 / 2], "test.jsonl": [0, 1 / 2]}
    run.folder.update_record(source_sizes={"train": [1, 3], "eval": [1]})
    assert solved() == {"easy.jsonl": [1, 1], "hard.jsonl": [2 / 7, 1 / 4], "test.jsonl": [0, 1 / 2]}


@pytest.mark.slow
def test_a_run_of_many_short_prompts_is_held_whole(tmp_path):
    run = Writer(tmp_path / "run")
    for step in range(3):
        run.step(*(group(f"{step} {i}", ("7", 10.0)) for i in range(700)))

    (data,) = report_data(write_report(run.url))

    assert sum("packed" in one for prompt in data["prompts"] for one in prompt["visits"]) == 2100


def test_a_damaged_step_is_named_and_the_rest_is_reported(tmp_path):
    run = small_run(tmp_path / "run")
    run.folder.storage.write("rollouts/000000.parquet", b"PAR1")

    (data,) = report_data(write_report(run.url))

    assert "000000.parquet is damaged" in data["gaps"][0]
    assert data["curves"]["reward"] == [[1], [5]]


@pytest.mark.slow
def test_model_text_is_only_text_and_a_prompt_can_be_followed(tmp_path, visit):
    from playwright.sync_api import expect

    run = small_run(tmp_path / "<b>run", stop_strings=[HOSTILE])
    run.step(group(HOSTILE, (HOSTILE, HOSTILE), ("7", 10.0), truth=HOSTILE, dataset=HOSTILE))
    MetricsTable(RunFolder(run.url).storage).record(1, {"env/shop/solved": 0.5, "tools/add/failure_rate": 0})
    page = visit(write_report(run.url))

    expect(page.get_by_label("Episodes").locator("h3")).to_have_text(["shop/solved", "Failed calls"])
    expect(page.locator("h1")).to_have_text("<b>run")
    click_point(page, "Reward", step=2)
    expect(page.locator(".prompt")).to_have_text(HOSTILE + END)
    expect(page.locator("article footer")).to_have_text(HOSTILE)

    page.get_by_role("link", name="Prompts").click()
    page.get_by_label("Verdict").select_option("newly")
    expect(page.locator(".visits button")).to_have_text(["step 00/2", "step 11/2"])
    page.locator(".visits button").last.click()
    expect(page.locator("h3.visit")).to_have_text(["Step 1"])
    expect(page.locator(".tokens").last).to_have_text(HOSTILE + END)
    first, second = (card.bounding_box() for card in page.locator("article").all())
    assert first["y"] == second["y"] and first["x"] < second["x"]
    assert "".join(page.locator(".tokens .masked").all_text_contents()) == "[seven]"
    expect(page.locator(".turn").first).to_have_text("Turn 1 9 tokens in 1.5 s")
    expect(page.locator(".call")).to_have_text("add 0.25 s")
    expect(page.locator(".tokens .version")).to_have_text("v1")

    logprobs = completion(HOSTILE).logprobs_T[:20]
    tokens = page.locator(".tokens").last.locator("span")
    tokens.nth(int(logprobs.argmin())).hover()
    expect(page.get_by_role("tooltip")).to_contain_text(f"logprob {round(float(logprobs.min()), 2):g}")
    shades = [
        tokens.nth(int(at)).evaluate("token => token.style.background") for at in logprobs.argsort()[[0, 10]]
    ]
    assert float(shades[0].split()[-1][:-1]) > float(shades[1].split()[-1][:-1])
    page.locator(".visits button").first.click(modifiers=["Shift"])
    expect(page.locator("h3.visit")).to_have_text(["Step 0", "Step 1"])


@pytest.mark.slow
def test_runs_are_compared_even_if_empty_or_without_text(tmp_path, visit, monkeypatch):
    from playwright.sync_api import expect

    first, second = small_run(tmp_path / "first"), small_run(tmp_path / "second", beta=0.5)
    second.folder.storage.remove("tokenizer")
    shutil.copytree(tmp_path / "first" / "rollouts", tmp_path / "first" / "rescored" / "fixed")
    empty = Writer(tmp_path / "empty")
    monkeypatch.chdir(tmp_path)
    assert main(["report", first.url, second.url, empty.url, "--rescored", "fixed"]) == 0
    page = visit(tmp_path / "report.html")

    expect(page.locator("nav .run")).to_have_text(["first", "second", "empty", "first (fixed)"])
    assert drawn_lines(page, "Truncation") == [[[0, 0.1111], [1, 0]]] * 3
    page.get_by_role("link", name="Settings").click()
    expect(page.locator("tbody td:first-child")).to_have_text(["beta"])
    page.get_by_role("link", name="Prompts").click()
    page.get_by_label("Verdict").select_option("lost")
    expect(page.locator(".timeline .run")).to_have_text(["first", "second", "first (fixed)"])
    expect(page.locator(".tokens").nth(2)).to_have_text(re.compile(r"^[\d ]+$"))


@pytest.mark.slow
def test_a_comparison_misses_no_difference(tmp_path, visit):
    from playwright.sync_api import expect

    one, preamble = group("a", ("7", 10.0), ("1", 0.0)), "x" * 400
    runs = [Writer(tmp_path / name, stop_strings=[preamble + name]) for name in ("first", "second")]
    for run, digest in zip(runs, ("a" * 64, "b" * 64), strict=True):
        run.folder.update_record(data_fingerprint=digest)
        run.step(one, reward_hashes={"reward.py": digest})
    runs[0].step(one, reward_hashes={"reward.py": "a" * 64})
    runs[0].config = runs[0].config.with_settings({"learning_rate": 5e-7})
    runs[0].step(one, reward_hashes={"reward.py": "a" * 64})
    page = visit(write_report(*(run.url for run in runs), output=str(tmp_path / "both.html")))

    expect(page.locator("main")).to_contain_text(re.compile("At step 2, .* first changed its learning_rate"))
    page.get_by_role("link", name="Settings", exact=True).click()
    expect(page.locator("tbody td:first-child")).to_have_text(
        ["learning_rate", "stop_strings", "code of the rewards", "content of the training data"]
    )
    expect(page.locator("tbody td").nth(1)).to_have_text("1e-065e-07from step 2")
    expect(page.locator("summary")).to_have_text([re.compile("^…x+first$"), re.compile("^…x+second$")])


@pytest.mark.slow
def test_a_large_run_fills_its_limit_and_says_what_it_leaves_out(tmp_path, visit, monkeypatch):
    from playwright.sync_api import expect

    monkeypatch.setattr(report, "MAX_BYTES", 1_500_000)
    random, run = np.random.default_rng(0), Writer(tmp_path / "run")
    for _ in range(6):
        texts = [random.bytes(2000).hex() + "the end" for _ in range(2)]
        run.step(*(group(f"q{i}", *zip(texts, (10.0 * (i == 0), 0.0), strict=True)) for i in range(6)))
    path = Path(write_report(run.url))
    page = visit(f"{path.as_uri()}#page=prompts")

    assert 1_450_000 < path.stat().st_size < 1_500_000
    expect(page.locator("main")).to_contain_text(
        re.compile(r"under 1.5 MB, this file holds \d+ of the run's 36")
    )
    expect(page.locator(".legend").first).to_contain_text("Never solved 5")
    expect(page.locator(".items")).to_contain_text("Sometimes solved")
    page.get_by_role("button", name="Show 1,208 more tokens").last.click()
    expect(page.locator(".tokens").last).to_have_text(texts[1] + END)
