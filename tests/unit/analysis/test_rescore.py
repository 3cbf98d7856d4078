"""`grpo rescore`, with real verifiers in real worker processes."""

import uuid
from pathlib import Path

import pytest
from support.judges import CALL_DOLLARS, MODEL, SEVEN, judge  # noqa: F401
from support.stored import Writer, episode, group, small_run

from grpo_core import InputError, RunError, RunReader
from grpo_core.cluster.rescoring import rescore
from grpo_core.rewards.scorer import Scorer
from grpo_core.store.schema import SCHEMA
from grpo_flows.cli.main import main

SCORES = ["reward", "advantage", "status"]
ONE_WORKER = {"num_reward_workers": 1}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "s3", "ray"])
def test_unchanged_settings_give_the_stored_scores(place, tmp_path, request):
    parent = f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}" if place == "s3" else tmp_path
    run = Writer(f"{parent}/run").step(
        group("a", ("7", 10.0), ("1", 0.0)), group("b", ("2", 0.0), ("1", 0.0))
    )
    run.step(group("a", (episode("add(3, 4)", "seven", "It is 7", versions=(0, 1)), 10.0), ("5", 0.0)))

    log = run.folder.rescored(
        rescore(run.url, ONE_WORKER | {"ray_address": "local" if place == "ray" else None})
    )

    assert log.steps() == [0, 1]
    for step in log.steps():
        again, original = log.read(step)[0], run.folder.rollouts.read(step)[0]
        assert again.schema.equals(SCHEMA)
        recomputed = ["reward_parts", "scoring_seconds", "full_score"]
        assert again.drop_columns(recomputed).equals(original.drop_columns(recomputed))


@pytest.mark.slow
def test_other_rewards_are_written_beside_the_run_and_the_changes_are_shown(tmp_path, capsys):
    run = small_run(tmp_path / "run", learning_rate=1e-3)
    before = files(tmp_path)
    flags = ["--non_stop_penalty", "--advantage_normalization_type", "standard", "--num_reward_workers", "1"]

    assert main(["rescore", run.url, "--name", "strict", *flags]) == 0

    shown = " ".join(capsys.readouterr().out.split())
    assert "1 of 15 rewards changed" in shown and "gsm8k 15 1 0 1 0 4.667 -> 4 5 -> 5" in shown
    assert "gsm8k, step 0: 10 -> 0 ground truth: '7' response: '7 and'" in shown
    assert before.items() < files(tmp_path).items()
    sql = "SELECT advantage FROM rescored WHERE step = 0 AND prompt LIKE 'lost%' ORDER BY sample_idx"
    advantages = RunReader(run.url, rescored="strict").query(sql)["advantage"].to_pylist()
    assert advantages == pytest.approx([2**0.5, -(0.5**0.5), -(0.5**0.5)])
    footer = run.folder.rescored("strict").footer(0)
    assert (
        footer.settings["rewards"]["non_stop_penalty"]
        and footer.settings["optimizer"]["learning_rate"] == 1e-3
    )
    assert footer.metrics["unfiltered_scores"] == pytest.approx(30 / 9)
    with pytest.raises(InputError, match="already stored"):
        rescore(run.url, {"verification_reward": 1}, "strict")


@pytest.mark.slow
def test_a_stopped_rescore_goes_on_and_a_step_may_lose_every_sample(tmp_path):
    outage = tmp_path / "outage"
    (tmp_path / "flat.py").write_text(
        f"import os\ndef flat(sample):\n    if sample.prompt == 'late' and os.path.exists({str(outage)!r}):\n"
        "        raise OSError('down')\n    return 1.0\n"
    )
    run = Writer(tmp_path / "run").step(group("early", ("7", 10.0), ("1", 0.0)))
    run.step(group("late", ("7", 10.0), ("1", 0.0)))
    settings = ONE_WORKER | {
        "reward_functions": f"{tmp_path}/flat.py:flat",
        "remap_verifier": "gsm8k=passthrough",
    }
    outage.touch()
    with pytest.raises(RunError, match="down"):
        rescore(run.url, settings)
    (name,) = run.folder.storage.names("rescored")
    log = run.folder.rescored(name)
    first = Path(log.url(0)).read_bytes()
    assert log.steps() == [0]
    with pytest.raises(InputError, match="other settings"):
        rescore(run.url, ONE_WORKER, name)
    outage.unlink()

    assert rescore(run.url, settings) == name
    assert Path(log.url(0)).read_bytes() == first
    table, footer = log.read(1)
    assert table.select(SCORES).to_pylist() == [{"reward": 10.0, "advantage": 0.0, "status": "zero_std"}] * 2
    assert list(footer.reward_hashes) == ["flat"] and footer.metrics["real_batch_size_ratio"] == 0


@pytest.mark.slow
def test_an_episode_keeps_its_rewards_and_errors_and_a_prompt_its_memory(tmp_path, monkeypatch):
    samples = [
        (episode("f()", "x", "7", turn_reward=0.5), 0.0),
        ("7", "gsm8k: died"),
        ("7", "search is down"),
    ]
    prompt = group("q", *samples)
    run = Writer(tmp_path / "run").step(prompt, memories={prompt.prompt.prompt_id: '"rubrics"'}).step(prompt)
    memories, score = [], Scorer.score

    def noting(self, prompt, completions, memory, **options):
        memories.append(memory)
        return score(self, prompt, completions, memory, **options)

    monkeypatch.setattr(Scorer, "score", noting)
    table, _ = run.folder.rescored(rescore(run.url, ONE_WORKER)).read(0)

    assert table["reward"].to_pylist() == [10.5, 10.0, None]
    assert table["error"].to_pylist() == [None, None, "search is down"]
    assert set(memories) == {None, '"rubrics"'}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rate 1", "changes nothing"),
        ("--verifier math", "--remap_verifier"),
        ("--name ../rollouts", "--name"),
        ("--remap_verifier gsm8k=ifeval", "000000.parquet, a row of gsm8k"),
    ],
)
def test_a_mistake_is_refused_before_any_scoring(flags, message, tmp_path, capsys):
    run = Writer(tmp_path / "run").step(group("q", ("7", 10.0), ("1", 0.0)))
    assert main(["rescore", run.url, *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run" / "rescored").exists()


@pytest.mark.slow
def test_a_judges_budget_stops_a_rescore_and_still_counts_when_it_goes_on(judge, tmp_path):
    judge.script(SEVEN)
    run = Writer(tmp_path / "run")
    for _ in range(6):
        run.step(group("q", ("7", 10.0), ("1", 0.0)))
    settings = {"remap_verifier": "gsm8k=general-quality", "llm_judge_model": MODEL}

    for _ in range(2):
        with pytest.raises(RunError, match="llm_judge_budget"):
            rescore(run.url, settings | {"llm_judge_budget": CALL_DOLLARS}, "judged")
    assert len(judge.requests) <= 6

    log = run.folder.rescored(rescore(run.url, settings, "judged"))
    assert log.read(5)[0]["reward"].to_pylist() == [7, 7]
    assert [one.metrics["cost/total"] for one in log.footers()] == pytest.approx([2 * CALL_DOLLARS] * 6)


@pytest.mark.slow
def test_a_finished_rescore_is_neither_reused_nor_replaced(tmp_path):
    (tmp_path / "late.py").write_text("def reward(sample):\n    import helper\n    return helper.value()\n")
    helper = "def value():\n    return float(open(__file__ + '.txt').read())"
    run = Writer(tmp_path / "run").step(group("a", ("1", 0.0), ("2", 0.0)))
    settings, names = ONE_WORKER | {"reward_functions": f"{tmp_path}/late.py"}, []
    for code, value in [(helper, "1"), (helper, "2"), (f"{helper} + 1", "2")]:
        (tmp_path / "helper.py").write_text(code)
        (tmp_path / "helper.py.txt").write_text(value)
        names.append(rescore(run.url, settings))

    assert [run.folder.rescored(name).read(0)[0]["reward"][0].as_py() for name in names] == [10, 20, 30]
    assert names[1] == f"{names[0]}-2" and not names[2].startswith(names[0])


@pytest.mark.slow
def test_a_change_to_a_row_with_no_verifier_is_shown_with_its_prompt(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def reward(sample): return 1")
    run = Writer(tmp_path / "run").step(group("a", ("7", 10.0), ("1", 0.0), dataset=None))
    flags = ["--reward_functions", f"{tmp_path}/mine.py", "--num_reward_workers", "1"]
    assert main(["rescore", run.url, *flags]) == 0
    assert "At step 0: 0 -> 10 prompt: 'a' response: '1'" in " ".join(capsys.readouterr().out.split())
