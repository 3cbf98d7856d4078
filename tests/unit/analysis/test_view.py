"""`grpo view`: what its server answers and refuses, and the page in a real browser."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pytest
from support.pages import assert_is_only_text, click_point, drawn_lines, visit  # noqa: F401
from support.paths import ROOT
from support.running import wait_until
from support.stored import END, HOSTILE, Writer, completion, encode, episode, group, small_run, tokenizer
from tokenizers import Tokenizer

from grpo_core import RunError
from grpo_core.analysis.stored_run import open_run
from grpo_core.analysis.view import library, queries
from grpo_core.analysis.view.bulk_decoding import bulk_decoder
from grpo_core.analysis.view.server import serving
from grpo_core.common.caches import cache_folder
from grpo_core.store.lease import hold_lease
from grpo_flows.cli.main import main

pytestmark = pytest.mark.slow

INJECTION = "'); DROP TABLE x; -- %_ $q {0} \\"


@pytest.fixture
def serve():
    """`serve(folder)` starts a view. Its `ask` gives an answer, which must have the expected status."""
    with ExitStack() as stack:

        def start(folder):
            view = stack.enter_context(serving(str(folder), port=0))
            headers = {"Authorization": f"Bearer {view.token}"}
            client = stack.enter_context(httpx.Client(base_url=view.url, headers=headers, timeout=60))

            def ask(topic, expected=200, **fields):
                response = client.get(f"api/{topic}", params={"run": "run"} | fields)
                assert response.status_code == expected, response.text
                answer = response.json()
                if "read" in answer and answer["read"][0] < answer["read"][1]:
                    time.sleep(0.1)
                    return ask(topic, expected, **fields)
                return answer

            return view, ask

        yield start


def drifting_run(url):
    """From step 3 on, one answer to the prompt `a` says "Wait", and is right."""
    run = Writer(url)
    for step in range(6):
        first = (f"Wait, it is 7 at {step}", 10.0) if step >= 3 else ("It is 1", 0.0)
        others = group("b", ("await 8", 0.0), (completion("on and on and on", "length"), 2.0), dataset="math")
        run.step(group("a", first, (INJECTION, 0.0)), others, metrics={"time/total": 60})
    return run


def test_only_the_token_opens_it_and_only_under_its_own_name(tmp_path, serve):
    small_run(tmp_path / "runs/run")
    small_run(tmp_path / "private")
    view, ask = serve(tmp_path / "runs")
    signed = {"Authorization": f"Bearer {view.token}"}

    assert view.url.startswith("http://127.0.0.1:")
    for topic in ("runs", "summary", "matches", "groups", "group", "prompts", "visits"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
            assert httpx.get(f"{view.url}api/{topic}?run=run", headers=headers, timeout=60).status_code == 401
    for path in ("", "api/runs"):
        assert httpx.get(view.url + path, headers=signed | {"Host": "rebound.example"}).status_code == 400
        assert httpx.get(view.url + path, headers=signed | {"Host": "localhost:9"}).status_code == 200
    assert view.token not in (page := httpx.get(view.url).text) and str(tmp_path) not in page
    for name in ("../private", str(tmp_path / "private"), "..", "", "run/rescored/../../../private/rollouts"):
        ask("summary", 400, run=name)
    assert ask("summary")["samples"] == 19
    assert {folder.stat().st_mode & 0o077 for folder in cache_folder("view").iterdir()} == {0}


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_search_finds_the_step_where_a_phrase_began(place, tmp_path, serve, request):
    parent = (
        tmp_path / "lr=1e-6 [a]" if place == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"
    )
    drifting_run(f"{parent}/run")
    _, ask = serve(parent)

    rows = ask("matches", q="Wait", match_case=1)["rows"]

    assert [row["matches"] for row in rows] == [0, 0, 0, 1, 1, 1]
    assert rows[3] == {
        "step": 3,
        "samples": 4,
        "matches": 1,
        "groups": 1,
        "reward": 10,
        "other_reward": 2 / 3,
    }
    first = ask("groups", q="Wait", match_case=1)["rows"][0]
    assert (first["step"], first["excerpts"]) == (3, [["", "Wait", ", it is 7 at 3"], None])
    opened = ask("group", split="training", step=3, group_id=first["group_id"])
    assert "".join(opened["samples"][0]["segments"][0]["pieces"]) == f"Wait, it is 7 at 3{END}"
    assert [one["name"] for one in ask("runs")["runs"]] == ["run"]


def test_filters_combine_and_what_is_typed_stays_text(tmp_path, serve, monkeypatch):
    drifting_run(tmp_path / "run")
    _, ask = serve(tmp_path / "run")

    ask("summary")

    def found(**fields):
        rows = ask("matches", **fields)["rows"]
        return sum(row["matches"] for row in rows), sum(row["samples"] for row in rows)

    assert found(q="wait") == (9, 24)
    assert found(q=r"\bwait.* at [45]$", is_pattern=1) == (2, 24)
    assert found(q=INJECTION) == (6, 24)
    assert found(q=".*") == (0, 24)
    assert found(verifier=INJECTION) == found(dataset=INJECTION) == (0, 0)
    assert found(verifier="math", status="cut_off", first_step=1, last_step=2) == (2, 4)
    assert found(min_reward=1, max_reward=2) == found(min_tokens=16, max_tokens=16) == (6, 24)
    assert (found(status="solved"), found(status="unsolved"), found(status="error")) == (
        (3, 24),
        (21, 24),
        (0, 24),
    )
    assert ask("prompts", split="training", q=INJECTION)["total"] == 0
    assert "not valid" in ask("matches", 400, q="(", is_pattern=1)["detail"]
    assert ask("matches", 400, status="1=1")["detail"].startswith("status: ")
    assert "000009.parquet is not stored" in ask("groups", 400, step=9)["detail"]

    monkeypatch.setattr(queries, "PAGE_ROWS", 5)
    pages = [ask("groups", offset=offset) for offset in (0, 5, 10)]
    places = [(row["step"], row["question"]) for page in pages for row in page["rows"]]
    assert places == [(step, question) for step in range(6) for question in "ab"]
    assert {page["total"] for page in pages} == {12}


def test_a_costly_pattern_is_ended_by_its_limit_or_by_leaving(tmp_path, serve, monkeypatch):
    Writer(tmp_path / "run").step(group("a", *[("abcdefghij" * 20_000, 0.0)] * 2))
    view, ask = serve(tmp_path)
    costly = {"run": "run", "q": "[a-j]*a" + "[a-j]{999}" * 40 + "z", "is_pattern": 1}

    def searches():
        found = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                found += [child] * any("sql_process" in word for word in child.cmdline())
        return found

    assert ask("matches", q="(.*.*)*z", is_pattern=1)["rows"][0]["matches"] == 0
    with socket.create_connection(("127.0.0.1", httpx.URL(view.url).port)) as connection:
        head = f"GET /api/matches?{httpx.QueryParams(costly)} HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall(f"{head}Authorization: Bearer {view.token}\r\n\r\n".encode())
        wait_until(searches, 30)
        assert ask("summary")["steps"] == 1
    wait_until(lambda: not searches(), 30)

    monkeypatch.setattr(queries, "SEARCH_SECONDS", 1)
    assert "took over 1 s" in ask("matches", 400, **costly)["detail"]


def test_the_cache_is_reused_follows_a_live_run_and_keeps_to_its_limit(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = drifting_run(tmp_path / "run")
    small_run(tmp_path / "other")

    def made():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*.parquet")}

    serve(tmp_path)[1]("matches", q="wait")
    before, (_, ask) = made(), serve(tmp_path)
    assert len(before) == 12

    run.step(group("a", ("wait", 0.0), ("wait", 0.0)))
    assert ask("matches", q="wait")["rows"][-1]["matches"] == 2
    assert before.items() < made().items()

    run.folder.storage.remove("rollouts/000006.parquet")  # as one does with a damaged step, before a resume
    run._steps -= 1
    run.step(group("a", ("no longer", 4.0), ("so", 0.0)))
    assert ask("matches", q="wait")["rows"][-1]["matches"] == 0
    assert ask("summary")["curves"]["reward"][1][-1] == 2

    monkeypatch.setattr(library, "CACHE_BYTES", 1)
    other = library.Library(str(tmp_path))
    other.open("other")[1].catch_up("samples", None)
    other.close()
    assert len(made()) == 4
    assert ask("matches", q="Wait", match_case=1)["rows"][3]["matches"] == 1


def test_decoding_in_bulk_gives_the_tokenizers_own_text(tmp_path):
    writer, extended = Writer(tmp_path / "run"), Tokenizer.from_str(tokenizer().to_str())
    extended.add_special_tokens(["<think>"])
    extended.add_tokens(["  ", "<call é>"])
    writer.folder.storage.write("tokenizer/tokenizer.json", extended.to_str().encode())
    run = open_run(writer.url)
    rows = [
        [],
        encode(HOSTILE + END).tolist(),
        *np.random.default_rng(0).integers(270, size=(200, 30)).tolist(),
    ]

    assert bulk_decoder(run)(pa.array(rows, pa.list_(pa.int32()))) == list(map(run.tokenizer.decode, rows))


def agent_run(url):
    """An episode of 41 turns, one of two segments, and an agent that made no call."""
    long = completion("".join(f"{turn:02d}[ok]" for turn in range(41)))
    call = {"name": "look", "output": HOSTILE, "seconds": 1, "reward": 0, "success": False}
    turns = [
        {"start": 6 * i, "sampled_end": 6 * i + 2, "generation_seconds": 1, "calls": [call]}
        for i in range(41)
    ]
    long = replace(long, tool_info=json.dumps({"turns": turns}))
    split = replace(
        completion("So 7"), earlier=(episode("add", "seven", "ok"),), prompt_P=encode("Summary: 7")
    )
    silent = replace(completion("", "length"), finish_reason="stop", prompt_P=encode(""))
    return Writer(url).step(group("task", (long, 0.0), (split, 10.0), (silent, "The agent made no call.")))


def test_an_episode_of_several_segments_counts_once(tmp_path, serve):
    agent_run(tmp_path / "run")
    _, ask = serve(tmp_path)

    summary = ask("summary")

    assert (summary["samples"], summary["tokens"]) == (3, 247 + 13 + 5)
    assert summary["curves"]["reward"][1] == [5]
    (row,) = ask("groups", step=0, q="seven.*\nSo", is_pattern=1)["rows"]
    assert (row["rewards"], row["matches"]) == ([0, 10, None], [False, True, False])
    assert ask("groups", status="failed_call")["rows"][0]["matches"] == [True, False, False]


def test_a_run_of_the_first_format_opens(serve):
    (record,) = (ROOT / "tests/format_1").glob("**/run.json")
    _, ask = serve(record.parent)
    name = record.parent.name

    assert ask("summary", run=name)["steps"] == 3
    (row, *_) = ask("groups", run=name, step=2)["rows"]
    opened = ask("group", run=name, split="training", step=2, group_id=row["group_id"])

    assert [sample["reward"] for sample in opened["samples"]] == row["rewards"]


def test_the_command_prints_its_link_and_stops_on_ctrl_c(tmp_path, capsys):
    assert main(["view", str(tmp_path)]) == 2 and "holds none" in capsys.readouterr().err
    small_run(tmp_path / "output/run")
    command = [sys.executable, "-m", "grpo_flows.cli", "view", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, _, token = process.stdout.readline().strip().partition("#token=")
            listed = httpx.get(f"{url}api/runs", headers={"Authorization": f"Bearer {token}"}, timeout=60)
            assert [run["name"] for run in listed.json()["runs"]] == ["run"]
            assert main(["view", str(tmp_path / "output"), "--port", str(httpx.URL(url).port)]) == 2
            assert "Choose another --port" in capsys.readouterr().err
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_a_reader_goes_from_the_list_to_a_curve_a_search_and_a_prompt(tmp_path, serve, visit):
    from playwright.sync_api import expect

    drifting_run(tmp_path / "run")
    small_run(tmp_path / "<i>other&run=x")
    view, _ = serve(tmp_path)
    page = visit(view.url)
    expect(page.get_by_role("alert")).to_contain_text("Open the link that grpo view printed")

    visit(view.link).get_by_role("link", name="run", exact=True).click()
    assert view.token not in page.url
    expect(page.locator(".note").first).to_contain_text("24 samples")  # until then, the curves are partial
    click_point(page, "Reward", step=4)
    expect(page.locator(".detail h2")).to_have_text("Step 4, group 4000")
    page.get_by_label("Match case").check()
    page.get_by_label("Search the answers").fill("Wait")
    page.keyboard.press("Enter")
    expect(page.locator(".result")).to_have_text("3 of 24 samples match (13%), first at step 3.")
    assert drawn_lines(page, "Share that match") == [[[step, 0.25 * (step >= 3)] for step in range(6)]]
    assert drawn_lines(page, "Their reward")[0] == [[3, 10], [4, 10], [5, 10]]
    click_point(page, "Share that match", step=5)
    expect(page.locator(".detail h2")).to_have_text("Step 5, group 5000")

    page.reload()
    expect(page.get_by_label("Search the answers")).to_have_value("Wait")
    expect(page.locator(".tokens mark")).to_have_text(list("Wait"))
    page.go_back()
    expect(page.locator(".item")).to_have_count(3)
    page.get_by_role("link", name="Follow this prompt").click()
    expect(page.locator(".visits button")).to_have_text([f"step {n}{int(n >= 3)}/2" for n in range(6)])

    page.get_by_role("link", name="Runs").click()
    for name in ("run", "<i>other&run=x"):
        page.get_by_label(f"Compare {name}", exact=True).check()
    page.get_by_role("link", name="Compare 2 runs").click()
    expect(page.locator("h1")).to_have_text("2 runs compared")
    assert sorted(page.locator("nav .run").all_text_contents()) == ["<i>other&run=x", "run"]


@pytest.mark.parametrize(
    ("label", "typed", "committed"), [("Search the answers", "Wait", "q=Wait"), ("Step", "2", "step=2")]
)
def test_what_is_being_typed_outlasts_a_redraw(label, typed, committed, tmp_path, serve, visit):
    from playwright.sync_api import expect

    run = drifting_run(tmp_path / "run")
    with hold_lease(run.url, 60, 1):
        page = visit(f"{serve(tmp_path)[0].link}&run=run&page=samples")
        expect(page.locator(".detail h2")).to_have_text("Step 5, group 5000")
        field = page.get_by_label(label, exact=True)
        field.fill(typed)

        # As when the answer to an earlier click comes late.
        page.evaluate("location.hash += '&step=4'")
        expect(page.locator(".detail h2")).to_have_text("Step 4, group 4000")
        expect(field).to_have_value(typed, timeout=1000)

        run.step(group("c", ("7", 10.0), ("1", 0.0), dataset="novel"))
        wait_until(lambda: len(drawn_lines(page, "Reward")[0]) == 7, 60)
        page.keyboard.press("Enter")

        expect(page).to_have_url(re.compile(committed))
        expect(page.get_by_label("Verifier")).to_contain_text("novel")


def test_html_and_script_stay_text_on_every_page(tmp_path, serve, visit):
    from playwright.sync_api import expect

    run = Writer(tmp_path / "run", stop_strings=[HOSTILE], dataset_mixer_list=[f"{HOSTILE}.jsonl", "1.0"])
    hostile = group(HOSTILE, (HOSTILE, HOSTILE), ("7", 10.0), truth=HOSTILE, dataset=HOSTILE)
    run.step(hostile, metrics={f"tools/{HOSTILE}/failure_rate": 1, f"env/{HOSTILE}": 1})
    with suppress(RunError), hold_lease(run.url, 60, 1):
        raise RunError(HOSTILE)
    page = visit(serve(tmp_path)[0].link)

    expect(page.locator(".reason")).to_have_text(HOSTILE)
    expect(page.locator(".trouble")).to_have_text(f"The tool {HOSTILE} always fails")
    page.get_by_role("link", name="run", exact=True).click()
    expect(page.locator(".finding").first).to_contain_text(f"The run failed after 0 steps. {HOSTILE}")
    expect(page.locator(".finding").nth(1)).to_contain_text(f"The tool {HOSTILE} always fails")
    for tab, selector in (("Settings", "tbody"), ("Prompts", ".question"), ("Samples", "article footer")):
        assert_is_only_text(page)
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.locator(selector)).to_contain_text(HOSTILE)
    page.get_by_label("Search the answers").fill(HOSTILE)
    page.keyboard.press("Enter")
    expect(page.locator(".excerpt mark")).to_have_text(HOSTILE)
    page.get_by_label("Pattern").check()
    page.get_by_label("Search the answers").fill(f"({HOSTILE}")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("not valid.*onerror"))


def test_a_live_run_grows_in_place_and_shows_when_it_fails(tmp_path, serve, visit):
    from playwright.sync_api import expect

    run, one = Writer(tmp_path / "run", total_episodes=10_000), group("a", ("7", 10.0), ("1", 0.0))
    run.evaluation(one)
    with suppress(RunError), hold_lease(run.url, 60, 1):
        page = visit(serve(run.url)[0].link)
        expect(page.locator(".state")).to_have_text("running")
        expect(page.locator(".tiles .card").first).to_have_text(
            "Held-out pass@150%at step 0, the only one so far"
        )

        run.step(one, metrics={"time/total": 60}).evaluation(group("a", ("7", 10.0), ("7", 10.0)))
        run.step(one, metrics={"time/total": 60}).evaluation(group("a", ("1", 0.0), ("2", 0.0)))
        expect(page.locator(".tiles")).to_contain_text("50% → 0%best 100%, at step 1")
        expect(page.locator(".note").first).to_contain_text(re.compile(r"2 of \d+ steps, about .* left"))
        raise RunError("The disk is full.")
    page.reload()
    expect(page.locator(".state")).to_have_text("failed")
    expect(page.locator(".finding").first).to_have_text(
        f"The run failed after 2 steps. The disk is full.To go on: grpo resume {run.url}"
    )


def test_every_turn_and_segment_is_shown_and_like_prompts_get_their_own_titles(tmp_path, serve, visit):
    from playwright.sync_api import expect

    preamble = "Think it over step by step, and put your final answer in a box. " * 8
    twin = group(f"{preamble}Add 3 and 4.", ("7", 10.0))
    twin = replace(twin, prompt=replace(twin.prompt, prompt_id="twin"))
    alike = [group(f"{preamble}{question}", ("7", 10.0)) for question in ("Add 3 and 4.", "Halve 14.")]
    agent_run(tmp_path / "run").step(*alike, twin)
    page = visit(f"{serve(tmp_path)[0].link}&run=run&page=samples")

    expect(page.locator(".question")).to_have_text(
        [re.compile(ending) for ending in (r"^\w{8}….{0,40}Add 3 and 4", "^….*Halve 14", "^twin…")]
    )
    page.get_by_label("Previous step").click()
    long, split, silent = (page.locator("article").nth(i) for i in range(3))
    expect(long.locator("header")).to_contain_text("41 turns41 failed calls")
    expect(long.locator(".turn")).to_have_count(41)
    expect(long.locator(".call").last).to_have_text(f"look 1 s · failed: {HOSTILE}")
    expect(split.locator(".segment")).to_have_text(
        ["Segment 1 of 2", "Segment 2 of 2 has a prompt of its ownSummary: 7"]
    )
    expect(silent.locator("footer")).to_have_text("The agent made no call.")
