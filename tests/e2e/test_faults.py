"""One fault of each kind, in one asynchronous run on S3 with two ranks and two engines."""

import signal
from types import SimpleNamespace

import pytest
from support.audit import Audit
from support.running import grpo, wait_until, write_recipe

from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PROMPTS, AHEAD = 60, 3


@pytest.fixture(scope="module")
def battered(tmp_path_factory, model_folder, s3, prefect_server):
    scratch, folder = tmp_path_factory.mktemp("faults"), RunFolder(f"{s3}/faults")
    audit = Audit(folder.url, scratch)
    settings = {
        "async_steps": 2,
        "vllm_num_engines": 2,
        "num_learners_per_node": [2],
        "active_sampling": True,
    }
    settings |= {"heartbeat_timeout": 10, "checkpoint_state_freq": 6}
    settings |= {"reward_functions": [str(audit.reward_file)], "verifier": None, "num_reward_workers": 1}
    settings |= {"output_dir": s3, "run_name": "faults", "total_episodes": 10**6, "learning_rate": 1e-4}
    recipe = write_recipe(scratch, model_folder("qwen3", head_scale=0.3), PROMPTS, **settings)
    first, seen = grpo("train", recipe, env=prefect_server.env), SimpleNamespace(engines={})

    def go_on():
        """Further than what was generated before the fault could take it."""
        goal = audit.look() + AHEAD + 2
        first.wait_until(lambda: audit.look() >= goal)

    try:
        rival = None
        for title, fault in [
            ("ScorerActor", signal.SIGKILL),
            ("SamplerActor", signal.SIGKILL),
            ("LearnerActor", signal.SIGSTOP),
            ("EngineActor", signal.SIGSTOP),
            ("EngineActor", signal.SIGKILL),
        ]:
            go_on()
            rival = rival or grpo("train", recipe, env=prefect_server.env)
            seen.engines[title, fault] = first.find("EngineActor")
            first.find(title)[0 if fault == signal.SIGKILL else -1].send_signal(fault)
        seen.rival = rival.finish(status=1)

        (server,) = prefect_server.find("server.app")
        server.suspend()  # `grpo serve` replaces it, and the run goes on meanwhile
        go_on()

        first.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not first.find("Actor"))
        seen.steps = audit.look() + 5
        flags = ["--total_episodes", seen.steps * 32, "--vllm_num_engines", 1]
        seen.second = grpo("resume", folder.url, *flags, env=prefect_server.env)
        seen.second.wait_until(lambda: audit.look() == seen.steps)
        seen.second.finish()

        def contents():
            return {(name, folder.storage.read(name)) for name in folder.storage.files("")}

        before = contents()
        first.process.send_signal(signal.SIGCONT)
        seen.first = first.finish(status=1)
        seen.changed_on_waking = {name for name, _ in contents() ^ before}
        yield folder, audit, seen
    finally:
        first.kill_all()


def test_no_prompt_is_lost_or_doubled_and_no_file_is_damaged(battered):
    _, audit, seen = battered
    assert audit.problems(seen.steps, PROMPTS, group_size=8, horizon=AHEAD + 1) == []


def test_each_loss_is_reported_and_mended_within_the_run(battered):
    said = battered[2].first.stderr.rpartition("tokens/s")[0]  # once woken, it finds all its actors gone
    for part, times in {"the scorer": 1, "the sampler": 1, "the learner": 1}.items():
        assert said.count(f"lost {part}") == said.count(f"Replaced {part}") == times, said
    assert "lost engine" in said
    assert "did not answer for 10 s" in said


def test_the_engines_stay_up_while_anything_else_is_replaced(battered):
    engines = battered[2].engines
    assert engines["ScorerActor", signal.SIGKILL] == engines["EngineActor", signal.SIGSTOP]


def test_a_second_driver_is_refused_and_a_frozen_one_writes_nothing_when_it_wakes(battered):
    seen = battered[2]
    assert f"is being run by process {seen.first.process.pid}" in seen.rival.stderr
    assert "Another driver has taken over" in seen.first.stderr
    # On S3 a request already on its way may land, and the old lease is renewed every second or so.
    assert seen.changed_on_waking <= {"leases/000001.json"}
    assert "vllm_num_engines: 2 -> 1" in seen.second.stderr
    assert seen.first.processes() == seen.second.processes() == seen.rival.processes() == []


def test_no_token_is_older_than_allowed(battered):
    folder, _, seen = battered
    for step in range(seen.steps):
        versions = folder.rollouts.read(step, ["policy_versions"])[0]["policy_versions"].to_pylist()
        assert {step - version for row in versions for version in row} <= {0, 1, 2}


@pytest.mark.long
def test_it_ends_bit_identical_to_a_replay_of_its_log(battered, prefect_server, tmp_path):
    folder = battered[0]

    command = grpo("replay", folder.url, "--output_dir", tmp_path, env=prefect_server.env).finish()

    (weights,) = tmp_path.glob("*/model/model.safetensors")
    assert weights.read_bytes() == folder.storage.read("model/model.safetensors")
    assert "Started the learner" in command.stderr and "Started engine" not in command.stderr
