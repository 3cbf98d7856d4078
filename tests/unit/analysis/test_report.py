"""The report: its numbers and warnings, and the page in a real browser."""

import json
import re
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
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


def data_of(page):
    return json.loads(re.search(rb'id="data">(.*?)</script>', page, re.DOTALL)[1])


@pytest.fixture
def visit(browser):
    """Opens a report with no network. It must raise no error, and ask for nothing but itself."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))

    def open_page(path):
        page.goto(Path(path).as_uri())
        return page

    yield open_page
    page.close()
    assert not trouble


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_numbers_are_those_of_the_samples(place, tmp_path, request):
    parent = tmp_path if place == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"
    run = small_run(f"{parent}/run")
    assert main(["report", run.url]) == 0

    (data,) = data_of(run.folder.storage.read("report.html"))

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
    verdicts = {prompt["title"]: prompt["verdict"] for prompt in data["prompts"]}
    assert verdicts == {name: name for name in ("always", "never", "newly", "lost")} | {"held out": "newly"}
    assert data["groups_shown"] == data["groups"] == 9


def test_a_replay_of_traces_says_where_it_comes_from_and_shows_no_lag(tmp_path):
    folder = small_run(tmp_path / "run").folder
    origin = Origin("/runs/source", "", 0, Replay(3, 4, None, (), of_traces=True))
    folder.update_record(origin=origin)

    (run,) = data_of(Path(write_report(folder.url)).read_bytes())

    assert (run["origin"], run["planned_steps"], run["imported"]) == (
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

    (run,) = data_of(Path(write_report(replay.url)).read_bytes())

    assert run["curves"]["lag_max"] == [[0, 1], [1, 2]]


def test_diversity_and_length_are_measured_within_groups(tmp_path):
    run = Writer(tmp_path / "run")
    run.step(group("a", ("same", 0.0), ("same", 0.0)), group("b", ("longer", 10.0), ("longer", 10.0)))
    run.config = run.config.with_settings({"non_stop_penalty": True})
    run.step(group("a", ("one", 10.0), ("TWO WORDS", 0.0), ("7", "gsm8k: died")))

    (data,) = data_of(Path(write_report(run.url)).read_bytes())

    assert data["curves"]["diversity"] == [[0, 1], [0, 1]]
    assert data["curves"]["length_correlation"] == [[1], [-1]]
    assert data["curves"]["reward"][1] == [5, 5], "an error is not a zero"
    assert [one["title"] for one in data["findings"]] == [
        "Scoring often fails",
        "The rewards changed during the run",
    ]


@pytest.mark.parametrize(
    ("ends", "title"),
    [
        ({"truncated": (0.02, 0.2)}, "Truncation is rising"),
        ({"truncated": (0.5, 0.5)}, "Many responses are cut off"),
        ({"diversity": (0.8, 0.2)}, "Diversity is collapsing"),
        ({"surprisal": (1.0, 0.05)}, "Entropy is collapsing"),
        ({"entropy": (0.5, 3.0)}, "Entropy is climbing"),
        ({"reward": (0.6, 0.3)}, "The reward is falling"),
        ({"length_correlation": (0.1, 0.8)}, "The reward tracks length"),
        ({"tied_solved": (0.1, 0.7)}, "Most samples teach nothing"),
        ({"gap": (0.02, 0.3)}, "The learner is far from the policy that sampled"),
        ({"eval_reward": (0.5, 0.3)}, "Held-out prompts do not improve"),
        ({"skipped": (0.1, 1)}, "Updates were skipped"),
        ({}, None),
    ],
)
def test_each_trouble_has_its_warning_and_a_healthy_run_none(ends, title):
    healthy = {
        "reward": (0.3, 0.6),
        "eval_reward": (0.3, 0.5),
        "truncated": (0.1, 0.1),
        "diversity": (0.8, 0.7),
    }
    healthy |= {"surprisal": (0.6, 0.4), "tied_solved": (0.1, 0.2), "tied_unsolved": (0.2, 0.1)}
    random = np.random.default_rng(0)
    curves = {
        name: Curve(np.arange(50.0), np.linspace(*pair, 50) + random.normal(0, 0.02, 50))
        for name, pair in (healthy | ends).items()
    }
    assert [finding.title for finding in findings_of(curves, [])] == ([title] if title else [])


@pytest.mark.slow
def test_model_text_is_only_text_and_a_prompt_can_be_followed(tmp_path, visit):
    from playwright.sync_api import expect

    run = small_run(tmp_path / "<b>run", stop_strings=[HOSTILE])
    run.step(group(HOSTILE, (HOSTILE, HOSTILE), ("7", 10.0), truth=HOSTILE, dataset=HOSTILE))
    MetricsTable(RunFolder(run.url).storage).record(1, {"env/shop/solved": 0.5, "tools/add/failure_rate": 0})
    page = visit(write_report(run.url))

    expect(page.locator("#episodes h3")).to_have_text(["shop/solved", "Failed calls"])

    expect(page.locator("h1")).to_have_text("<b>run")
    page.get_by_label("Search").fill("onerror")
    expect(page.locator(".prompt")).to_have_text(HOSTILE + END)
    expect(page.locator("article footer")).to_have_text(HOSTILE)
    page.get_by_label("Search").fill("")
    page.get_by_label("Any verdict").select_option("newly")
    page.get_by_label("Any split").select_option("training")
    expect(page.locator(".visits button")).to_have_text(["step 00/2", "step 11/2"])
    page.locator(".visits button").last.click()
    expect(page.locator(".tokens").last).to_have_text(HOSTILE + END)
    first, second = (card.bounding_box() for card in page.locator("article").all())
    assert first["y"] == second["y"] and first["x"] < second["x"]
    assert "".join(page.locator(".tokens .tool").all_text_contents()) == "[seven]"
    expect(page.locator(".turns li").first).to_contain_text("in 1.5 s · add 0.25 s, reward 0")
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
    expect(page.locator(".groups h3")).to_have_text(["Step 0", "Step 1"])
    assert page.evaluate("() => [window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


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
    expect(page.locator("figure[data-curves^=truncated] > svg .line")).to_have_count(3)
    expect(page.locator("#settings tbody td:first-child")).to_have_text(["beta"])
    page.get_by_label("Any verdict").select_option("lost")
    expect(page.locator(".timelines .run")).to_have_text(["first", "second", "first (fixed)"])
    page.get_by_label("Run", exact=True).select_option(label="second")
    expect(page.locator(".tokens").first).to_have_text(re.compile(r"^[\d ]+$"))
    page.locator("figure > svg").first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("second: training")
    expect(visit(write_report(empty.url)).locator(".calm")).to_have_text("No samples are stored yet.")


@pytest.mark.slow
def test_a_large_run_is_sampled_to_fit_and_says_so(tmp_path, visit, monkeypatch):
    from playwright.sync_api import expect

    monkeypatch.setattr(report, "MAX_BYTES", 500_000)
    random, run = np.random.default_rng(0), Writer(tmp_path / "run")
    for _ in range(8):
        texts = [random.bytes(1500).hex() + "the end" for _ in range(2)]
        run.step(*(group(f"q{i}", *zip(texts, (10.0 * (i == 0), 0.0), strict=True)) for i in range(12)))
    path = Path(write_report(run.url))
    page = visit(path)

    assert 250_000 < path.stat().st_size < 500_000
    expect(page.locator("#prompts")).to_contain_text(re.compile(r"a sample of run: \d+ of its 96 groups"))
    expect(page.locator("#prompts")).to_contain_text("Never solved 11")
    expect(page.locator(".prompts")).to_contain_text("Sometimes solved")
    expect(page.locator(".visits button:disabled")).to_have_count(2)
    expect(page.locator(".tokens").first).to_contain_text(re.compile(r"1,008 tokens left out.*the end"))
