"""A user's own reward functions, and what happens when they misbehave."""

import asyncio
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import fsspec
import psutil
import pytest
from support.scoring import completion, open_scorer, prepare, prompt, rewards, score

from grpo_core.common.errors import InputError
from grpo_core.common.retries import RetryPolicy
from grpo_core.common.rollouts import Prompt
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards import in_workers
from grpo_core.rewards.metrics import reward_metrics
from grpo_core.rewards.scorer import prepare_scoring
from grpo_core.rewards.trial import function_failures

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_pauses_between_retries(monkeypatch):
    monkeypatch.setattr(in_workers, "RETRIES", RetryPolicy((0, 0)))


@pytest.fixture
def write(tmp_path):
    def write(code, name="mine.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return str(path)

    return write


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sync_async_sample_and_group_rewards_are_weighted_and_added_to_the_verifiers(write):
    file = write("""
        import numpy as np

        def sees(sample):
            seen = (sample.prompt, sample.ground_truth, sample.row["level"], sample.finish_reason)
            return seen == ("Sum?", "7", [3], "stop") and sample.num_response_tokens == len(sample.response)

        async def summed(sample):
            return {"a": 1, "b": np.float32(len(sample.response))}

        def rank(samples):
            return np.arange(len(samples))

        async def watched(samples):
            return [{"reward": 100, "size": len(samples)} for _ in samples]
    """)
    functions = [f"{file}:{name}" for name in ("sees", "summed", "rank", "watched")]
    spec = prepare(
        ["gsm8k"], reward_functions=functions, reward_weights=[1, 0.5, -2, 0], verification_reward=2
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sum?"}]
    with open_scorer(spec) as scorer:
        scores = score(scorer, prompt({"gsm8k": "7"}, messages=messages, level=[3]), "7", "two")
    assert rewards(scores) == [2 * (1 + 1 + 0.5 * 2 - 0), 2 * (0 + 1 + 0.5 * 4 - 2)]
    assert scores[0].parts["function/watched"] == 100
    metrics = reward_metrics(scores)
    assert (metrics["objective/summed_reward"], metrics["objective/summed/b"]) == (3, 2)
    assert (metrics["objective/watched_reward"], metrics["objective/watched/size"]) == (100, 2)


def test_files_and_their_imports_reach_a_worker_that_cannot_read_them(write, tmp_path, monkeypatch):
    write("VALUE = 1", "one/shared.py")
    write("VALUE = 2", "two/shared.py")
    write("from .constants import VALUE\nreward = lambda sample: VALUE", "here/team/scoring.py")
    write("VALUE = 4", "here/team/constants.py")
    code = "import math, shared\ndef reward(sample): return math.floor(shared.VALUE)"
    with fsspec.open("memory://rewards/remote.py", "w") as file:
        file.write("def reward(sample): return 8")
    functions = [write(code, "one/math.py"), write(code, "two/other.py"), "team.scoring:reward"]
    monkeypatch.chdir(tmp_path / "here")
    spec = prepare(reward_functions=[*functions, "memory://rewards/remote.py"], verification_reward=1)
    monkeypatch.chdir(tmp_path)
    for folder in ("one", "two", "here"):
        shutil.rmtree(folder)
    with open_scorer(spec) as scorer:
        (result,) = score(scorer, prompt(), "text")
    assert result.parts == {
        "verifiable": 15,
        **{"function/math": 1, "function/other": 2, "function/reward": 4, "function/remote": 8},
    }


def test_an_installed_module_is_imported_by_name_and_hashed(write, tmp_path, monkeypatch):
    code = "def half(sample): return 0.5"
    write(code, "site/installed_reward.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    spec = prepare(reward_functions=["installed_reward:half"])
    assert spec.hashes == {"half": hashlib.sha256(code.encode()).hexdigest()}
    with open_scorer(spec) as scorer:
        assert rewards(score(scorer, prompt(), "text")) == [5]


def test_the_hash_follows_the_file_and_what_it_imports(write):
    def hash_with(code, constants):
        write(constants, "constants.py")
        file = write(f"import constants\ndef reward(sample): return {code}")
        return prepare(reward_functions=[file]).hashes["mine"]

    assert hash_with("1", "A = 1") == hash_with("1", "A = 1")
    assert len({hash_with("1", "A = 1"), hash_with("2", "A = 1"), hash_with("1", "A = 2")}) == 3


@pytest.mark.parametrize(
    ("code", "suffix", "message"),
    [
        ("def reward(sample) return 1", "", r"SyntaxError.*mine.py, line 1"),
        ("\nimport not_installed", "", r"No module named 'not_installed' \(mine.py, line 2\)"),
        ("raise SystemExit(3)", "", "SystemExit"),
        ("def brevity(sample): return 1", "", "no function 'reward'. It defines: brevity"),
        ("def reward(prompt, response): return 1", "", "must take one argument"),
        ("reward = 3", "", "must take one argument"),
        ("def gsm8k(sample): return 1", ":gsm8k", "already named 'gsm8k'"),
        ("", ":", "expected file.py, file.py:function or module:function"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_with_the_cause(write, code, suffix, message):
    with pytest.raises(InputError, match=message):
        prepare(["gsm8k"], reward_functions=[write(code) + suffix])


def test_rewards_of_weight_0_are_not_enough_to_train_on(write):
    with pytest.raises(InputError, match="Some rows have no reward"):
        prepare(reward_functions=[write("def reward(sample): return 1")], reward_weights=[0])


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_failures_are_retried_and_then_spoil_only_their_own_sample(write, kind):
    file = write(f"""
        calls = []

        {kind} reward(sample):
            calls.append(sample.response)
            if sample.response == "down" or sample.response == "flaky" and calls.count("flaky") < 3:
                raise TimeoutError("no reply")
            return {{"nan": float("nan"), "none": None, "text": "1"}}.get(sample.response, 1)
    """)
    with open_scorer(prepare(reward_functions=[file])) as scorer:
        scores = score(scorer, prompt(), "fine", "flaky", "down", "nan", "none", "text")
    assert rewards(scores) == [10, 10, None, None, None, None]
    assert scores[2].error == "mine: TimeoutError: no reply (mine.py, line 7)"
    assert "not a finite number" in scores[3].error and "not a finite number" in scores[5].error
    assert scores[4].error == "mine: returned None, and the sample has no other reward"


def test_a_dicts_score_is_its_reward_and_what_is_not_a_number_is_only_recorded(write):
    file = write("""
        import numpy as np

        def reward(sample):
            return {
                "score": {"score": 0.5, "acc": True, "pred": "7", "ratio": float("nan"), "none": None},
                "both": {"reward": 1, "score": 80},
                "sum": {"a": 0.25, "b": np.float32(0.5), "why": np.str_("3")},
                "skipped": {"score": None, "why": "not mine"},
                "words": {"why": "no number"},
            }[sample.response]
    """)
    with open_scorer(prepare(["gsm8k"], reward_functions=[file])) as scorer:
        scores = score(scorer, prompt({"gsm8k": "1"}), "score", "both", "sum", "skipped", "words")
    assert rewards(scores) == [5, 10, 7.5, 0, None]
    assert [one.full_score for one in scores[:4]] == [15, 20, 17.5, 10]
    assert json.loads(scores[0].notes) == {"function/mine/pred": "7", "function/mine/ratio": "nan"}
    assert scores[0].parts["function/mine/acc"] == 1 and "function/mine" not in scores[3].parts


def test_a_group_reward_must_give_one_value_each_but_at_weight_0_it_fails_harmlessly(write):
    file = write("def short(samples): return [1, 1]\ndef broken(samples): return 1")
    spec = prepare(reward_functions=[f"{file}:short", f"{file}:broken"], reward_weights=[1, 0])
    with open_scorer(spec) as scorer:
        pair, triple = score(scorer, prompt(), "a", "b"), score(scorer, prompt(), "a", "b", "c")
    assert rewards(pair) == [10, 10]
    assert reward_metrics(pair)["objective/broken_error_rate"] == 1
    assert {one.error for one in triple} == {"short: ValueError: returned 2 rewards for 3 samples"}


def test_async_calls_overlap_and_each_has_its_own_time_limit(write):
    file = write("""
        import asyncio

        everyone = asyncio.Barrier(3)

        async def reward(sample):
            await everyone.wait()
            await asyncio.sleep(float(sample.response))
            return 1
    """)
    with open_scorer(prepare(reward_functions=[file], reward_function_timeout=0.5)) as scorer:
        assert rewards(score(scorer, prompt(), "0", "3600", "0")) == [10, None, 10]


def test_calls_run_side_by_side_in_as_many_workers_as_asked_for(write, tmp_path):
    file = write(f"""
        import os, pathlib, time

        def reward(sample):
            pathlib.Path("{tmp_path}", f"{{os.getpid()}}.pid").touch()
            while len(list(pathlib.Path("{tmp_path}").glob("*.pid"))) < 3:
                time.sleep(0.01)
            return 1
    """)
    with open_scorer(prepare(reward_functions=[file], num_reward_workers=3)) as scorer:
        assert rewards(score(scorer, prompt(), *"abcdef")) == [10] * 6
    assert len(list(tmp_path.glob("*.pid"))) == 3


@pytest.mark.parametrize("kind", ["def", "async def"])  # a call for each sample, or for each group
def test_the_scorer_counts_the_samples_that_wait_for_a_worker(write, tmp_path, kind):
    file = write(f"""
        import pathlib, time

        {kind} reward(sample):
            while not pathlib.Path("{tmp_path}", "go").exists():
                time.sleep(0.01)
            return 1
    """)

    async def go(scorer):
        groups = asyncio.gather(*(scorer.score(prompt(), [completion("a")] * 3) for _ in range(4)))
        async with asyncio.timeout(20):
            while scorer.waiting_samples != (10 if kind == "def" else 6):
                await asyncio.sleep(0.01)
        (tmp_path / "go").touch()
        await groups
        return scorer.waiting_samples

    with open_scorer(prepare(reward_functions=[file], num_reward_workers=2)) as scorer:
        assert asyncio.run(go(scorer)) == 0


UNRULY = """
    import os, pathlib

    def reward(sample):
        if sample.response == "crash":
            os._exit(9)
        if sample.response == "hang":
            pathlib.Path(__file__).with_name("hanging").touch()
            5**5**5**5  # Holds the GIL.
        return {"reward": 1, "pid": os.getpid()}
"""


def worker_of(scorer):
    (result,) = score(scorer, prompt(), "fine")
    return psutil.Process(int(result.parts["function/mine/pid"]))


def test_a_call_that_hangs_is_killed_and_is_an_error_while_the_event_loop_runs(write, tmp_path):
    async def hang(scorer):
        task = asyncio.create_task(scorer.score(prompt(), [completion("hang"), completion("fine")]))
        while not (tmp_path / "hanging").exists():
            await asyncio.sleep(0.01)
        return await task

    with open_scorer(prepare(reward_functions=[write(UNRULY)], reward_function_timeout=0.5)) as scorer:
        worker = worker_of(scorer)
        scores = asyncio.run(hang(scorer))
        assert has_ended(worker)
    assert rewards(scores) == [None, 10]
    assert scores[0].error == "mine: ran past --reward_function_timeout (0.5 s)"


@pytest.mark.slow
def test_scoring_goes_on_after_a_worker_dies_busy_or_idle_and_close_ends_the_rest(write):
    with open_scorer(prepare(reward_functions=[write(UNRULY)])) as scorer:
        crashed, fine = score(scorer, prompt(), "crash", "fine")
        assert (crashed.reward, fine.reward) == (None, 10)
        assert "its process died" in crashed.error
        killed = worker_of(scorer)
        killed.kill()
        wait_until(lambda: not killed.is_running())
        replacement = worker_of(scorer)
    assert has_ended(replacement)


@pytest.mark.slow
def test_idle_and_hung_workers_exit_when_their_parent_is_killed(write, tmp_path):
    code = f"""
        from support.scoring import *
        spec = prepare(reward_functions=["{write(UNRULY)}"], reward_function_timeout=3, num_reward_workers=2)
        score(Scorer(spec), prompt(), "hang")
    """
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{textwrap.dedent(code)}"]
    with subprocess.Popen(command) as parent:
        wait_until((tmp_path / "hanging").exists)
        children = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)))


def test_absolute_references_work_from_elsewhere_with_the_same_names_and_hashes(write, tmp_path, monkeypatch):
    write("ONE = 1", "team/__init__.py")
    write("from . import ONE\ndef packaged(sample): return ONE", "team/scores.py")
    write("def reward(sample): return 2\ndef named(sample): return 3\ndef flat(sample): return 4", "mine.py")
    monkeypatch.chdir(tmp_path)
    before = prepare(reward_functions=["team.scores:packaged", "mine.py", "./mine.py:named", "mine:flat"])
    pinned = before.config.with_absolute_paths()
    monkeypatch.chdir(tmp_path.parent)

    after = prepare(reward_functions=pinned.reward_functions)

    assert after.hashes == before.hashes
    assert pinned.with_absolute_paths() == pinned
    with open_scorer(after) as scorer:
        assert rewards(score(scorer, prompt(), "")) == [100]
    others = RewardConfig(reward_functions=["operator:truth", "memory://a.py:f", "absent.py", "nonsense"])
    assert others.with_absolute_paths() == others


def test_the_first_timeout_and_the_first_error_of_each_reward_are_given_once(write):
    file = write("""
        import asyncio

        async def moody(sample):
            if sample.response == "hang":
                await asyncio.Event().wait()
            return 1 / int(sample.response)
    """)
    spec = prepare(
        reward_functions=[f"{file}:moody"],
        datasets=["gsm8k"],
        reward_weights=[0],
        reward_function_timeout=0.5,
    )
    row = prompt({"gsm8k": "1"})
    with open_scorer(spec) as scorer:
        score(scorer, row, "1")
        assert scorer.take_warnings() == []
        score(scorer, row, "hang", "0", "x")
        timeout, error = scorer.take_warnings()
        score(scorer, row, "hang", "0")
        assert scorer.take_warnings() == []
    assert "ran past --reward_function_timeout (0.5 s)" in timeout
    assert "moody failed, and at weight 0 that changes no reward: ZeroDivisionError" in error


@pytest.mark.parametrize(
    "code",
    ["def reward(group): return [1 for _ in group]", "async def reward(group): return [1] * len(group)"],
)
def test_a_group_function_with_another_name_for_its_argument_gets_a_hint(write, code):
    with open_scorer(prepare(reward_functions=[write(code)])) as scorer:
        assert "name the argument `samples`" in score(scorer, prompt(), "")[0].error


def test_a_folder_with_no_init_does_not_hide_another_rewards_package_of_that_name(write, tmp_path):
    write("def bare(sample): return 1", "a/crew/scores.py")
    write("ONE = 1", "b/crew/__init__.py")
    write("from . import ONE\ndef packaged(sample): return ONE", "b/crew/scores.py")
    references = [f"{tmp_path}/a/crew.scores:bare", f"{tmp_path}/b/crew.scores:packaged"]
    assert list(prepare(reward_functions=references).hashes) == ["bare", "packaged"]


def test_a_trial_names_each_function_that_fails_on_the_first_row(tmp_path):
    code = (
        "def slip(sample): return sample.row['capitol']\ndef ranks(samples): return [1, samples[1].row['n']]"
    )
    (tmp_path / "tried.py").write_text(code)
    functions = [f"{tmp_path}/tried.py:{name}" for name in ("slip", "ranks")]
    spec = prepare_scoring(RewardConfig(reward_functions=functions), [""], "")

    (failure,) = function_failures(spec, Prompt("id", None, (), (), '{"capital": "Rome", "n": 2}'), 2, 10)

    assert "slip failed" in failure and "KeyError: 'capitol'" in failure and "columns capital, n" in failure
    assert "(tried.py, line 1)" in failure


def test_a_trial_warns_of_a_slow_function_and_does_not_run_the_users_script_again(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef reward(sample): time.sleep(60)")
    script = """
        from grpo_core.config.rewards import RewardConfig
        from grpo_core.rewards.scorer import prepare_scoring
        from grpo_core.rewards.trial import function_failures
        from grpo_core.common.rollouts import Prompt

        with open("starts", "a") as starts:
            starts.write("x")
        config = RewardConfig(reward_functions=["slow.py"], reward_function_timeout=0.2)
        print(function_failures(prepare_scoring(config, [""], ""), Prompt("id", None, (), ()), 2, 10))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))

    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)

    assert "The reward slow took over 0.2 s" in printed
    assert (tmp_path / "starts").read_text() == "x"
