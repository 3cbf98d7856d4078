"""Episodes through the `grpo` command, on both engines, with a kill in the middle of one."""

import json
from collections import Counter

import pyarrow.dataset as ds
import pytest
from support import tiny
from support.running import grpo, wait_until, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]

GAME = """
import pathlib, time
from grpo_core.envs import StepResult

HERE = pathlib.Path(__file__).parent

class Game:
    def reset(self, number: int):
        self.number, self.turn = number, 0
        with open(HERE / "played", "a") as file:
            print(number, file=file)

    def respond(self, text):
        self.turn += 1
        if self.turn == 2 and (HERE / "hold").exists() and (HERE / "run/rollouts/000001.parquet").exists():
            (HERE / "held").touch()
            time.sleep(600)
        return StepResult(str(self.number), sum(text.encode()) % 5, self.turn == 3, {"turns": self.turn})
"""


def test_a_run_killed_in_mid_episode_resumes_and_plays_no_stored_episode_again(
    tmp_path, model_folder, vllm_environment, prefect_server
):
    rows = [{"prompt": f"say {n}", "env_config": {"env_name": "game", "number": n}} for n in range(16)]
    (tmp_path / "games.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "hold").touch()
    settings = {"dataset_mixer_list": ["games.jsonl", 1.0], "verifier": None, "reward_aggregator": "sum"}
    settings |= {"per_turn_max_tokens": 3, "response_length": 32, "total_episodes": 4 * 32, "async_steps": 0}
    recipe = write_recipe(tmp_path, model_folder("llama", head_scale=0.3), **settings)
    run = tmp_path / "run"

    first = grpo(
        "train",
        recipe,
        "--engine",
        "builtin",
        "--tools",
        "game.py:Game",
        cwd=tmp_path,
        env=prefect_server.env,
    )
    first.wait_until((tmp_path / "held").exists)
    first.process.kill()
    wait_until(lambda: not first.processes(), seconds=120)
    stored = {path: path.read_bytes() for path in (run / "rollouts").glob("*.parquet")}
    for name in ("hold", "played"):
        (tmp_path / name).unlink()
    grpo(
        "resume", run, "--engine", "vllm", "--vllm_enforce_eager", env=vllm_environment | prefect_server.env
    ).finish()

    assert len(stored) == 2 and all(path.read_bytes() == content for path, content in stored.items())
    samples = ds.dataset(run / "rollouts").to_table().to_pylist()
    numbers = [json.loads(sample["columns"])["env_config"]["number"] for sample in samples]
    assert Counter(numbers) == dict.fromkeys(range(16), 8)
    played = map(int, (tmp_path / "played").read_text().split())
    assert Counter(played) == Counter(n for n, s in zip(numbers, samples, strict=True) if s["step"] >= 2)
    tokenizer = tiny.tokenizer()
    for number, sample in zip(numbers, samples, strict=True):
        info = json.loads(sample["tool_info"])
        shown = [
            t for t, keep in zip(sample["response_tokens"], sample["loss_mask"], strict=True) if not keep
        ]
        assert tokenizer.decode(shown) == f"\n{number}\n:" * 3
        assert sample["reward"] == sum(info["turn_rewards"]) and set(sample["policy_versions"]) == {
            sample["step"]
        }
    metrics = ds.dataset(run / "metrics").to_table().to_pylist()
    assert [row["step"] for row in metrics] == [0, 1, 2, 3]
    for row in metrics:
        trained = [s for s in samples if s["step"] == row["step"] and s["status"] == "trained"]
        assert row["learner_loss_tokens"] == sum(sum(sample["loss_mask"]) for sample in trained)
        assert row["debug/vllm_vs_local_logprob_diff_max"] < 1e-3
        assert row["env/game/turns"] == row["tools/aggregate/avg_calls_per_rollout"] == 3
