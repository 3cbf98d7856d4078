"""Canaries in the environment and in every kind of URL reach nothing that is stored or shown."""

import base64
import gzip
import json
import re
import stat
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pyarrow.parquet as pq
import pytest
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow_sync
from support import tiny
from support.running import grpo, read_from_prefect, wait_until, write_recipe

from grpo_core import RunError
from grpo_flows.base import run_flow
from grpo_tasks.support.decorator import run_task

pytestmark = pytest.mark.slow

# The tiny model's tokenizer can write all of it, so it would also be found among a response's tokens.
CANARY = "73105924688"

ASKING = """
import os, requests

def ask():
    key = os.environ["GRADER_API_KEY"]
    print("Asking with", key, flush=True)
    requests.get("{site}/refused", params=dict(key=key)).raise_for_status()
"""
REWARD = """
def reward(sample):
    if sample.row["number"] == 1:
        ask()
    return sum(sample.response.encode()) % 5
"""
GAME = """
from grpo_core.envs import StepResult

class Game:
    def reset(self, number: int):
        self.number = number

    def respond(self, text):
        if self.number == 2:
            ask()
        return StepResult(os.environ["GRADER_API_KEY"], 0, False)
"""


class Files(SimpleHTTPRequestHandler):
    """Only for those who bring credentials."""

    def send_head(self):
        if self.path.startswith("/refused") or not (CANARY in self.path or self.headers["Authorization"]):
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *_): ...


@pytest.fixture(scope="module")
def leaky(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("secrets")
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        site = f"http://127.0.0.1:{server.server_port}"
        signed_in = site.replace("://", f"://me:{CANARY}1@")

        rows = [
            {"prompt": f"say {n}", "number": n, "env_config": {"env_name": "game", "number": n}}
            for n in range(8)
        ]
        (folder / "games.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "held.jsonl").write_text((folder / "games.jsonl").read_text().replace("say", "now"))
        (folder / "reward.py").write_text(ASKING.format(site=site) + REWARD)
        (folder / "game.py").write_text(ASKING.format(site=site) + GAME)
        (folder / "system.txt").write_text("be brief")
        (folder / "chat.jinja").write_text(tiny.TEMPLATE)
        settings = {
            "dataset_mixer_list": [f"{site}/games.jsonl?X-Amz-Expires=60&X-Amz-Signature={CANARY}2", 1.0],
            "dataset_mixer_eval_list": [f"{signed_in}/held.jsonl", 1.0],
            "system_prompt_override_file": f"{site}/system.txt?sv=1&sig={CANARY}3",
            "chat_template_name": f"{signed_in}/chat.jinja",
            "reward_functions": [f"{signed_in}/reward.py"],
            "tools": [f"{signed_in}/game.py:Game"],
        }
        settings |= {
            "verifier": None,
            "per_turn_max_tokens": 3,
            "response_length": 40,
            "max_error_share": 0.9,
        }
        settings |= {"total_episodes": 64, "async_steps": 0, "with_tensorboard": True, "save_traces": True}
        settings |= {"run_name": None, "output_dir": str(folder / "runs")}
        write_recipe(folder, model_folder("llama", head_scale=0.3), **settings)
        environment = {
            "GRADER_API_KEY": f"{CANARY}4",
            "no_proxy": "127.0.0.1",
            "PREFECT_HOME": str(folder / "home"),
        }

        command = grpo("train", f"{site}/recipe.yaml?token={CANARY}5", env=environment)
        stack.callback(command.kill_all)
        command.wait_until(lambda: any(folder.glob("runs/*/rollouts")))
        (run,) = (folder / "runs").iterdir()
        private = re.search(r"Watch the run at (\S+)", (run / "train.log").read_text())[1]
        status = httpx.post(f"{private}/api/logs/filter", timeout=60).status_code
        ray = Path(re.search(r"/tmp/grpo-\w+", " ".join(command.find("raylet/raylet")[0].cmdline()))[0])
        ray_mode = stat.S_IMODE(ray.stat().st_mode)
        # The server's folder goes with the run, but a file that is open can still be read.
        home = Path(command.find("server.app")[0].cwd())
        database = [stack.enter_context(file.open("rb")) for file in home.glob("prefect.db*")]
        command.finish()
        yield SimpleNamespace(
            run=run,
            password=re.search(r"grpo:(\w+)", (folder / "home/grpo-password").read_text())[1],
            terminal=command.stdout + command.stderr,
            database=b"".join(file.read() for file in database).decode("latin-1"),
            access=(status, ray_mode),
        )


def decoded(path):
    if path.suffix == ".parquet":
        rows = pq.read_table(path).to_pylist()
        texts = [tiny.tokenizer().decode(row.get("response_tokens", [])) for row in rows]
        return f"{rows} {texts} {pq.read_metadata(path).metadata}"
    text = path.read_text("latin-1")
    packed = re.findall(r"H4sI[\w+/=]+", text) if path.name == "report.html" else []  # gzip, in base 64
    return text + "".join(gzip.decompress(base64.b64decode(one)).decode() for one in packed)


def test_no_canary_is_in_the_run_folder_the_terminal_or_prefects_database(leaky):
    places = {
        str(path.relative_to(leaky.run)): decoded(path) for path in leaky.run.rglob("*") if path.is_file()
    }
    places |= {"terminal": leaky.terminal, "database": leaky.database}
    leaks = {
        name: re.findall(f".{{0,80}}(?:{CANARY}|{leaky.password})", text)[:1]
        for name, text in places.items()
        if CANARY in text or leaky.password in text
    }
    assert not leaks, "\n".join(map(str, leaks.items()))

    # What held them is there.
    for name in ("eval/000002.parquet", "report.html"):
        assert "403 Client Error" in places[name]
    assert {"reward.py", "game.py"} <= set(
        re.findall(r"403 Client Error[^']*?(\w+\.py)", places["eval/000002.parquet"])
    )
    assert "Asking with $GRADER_API_KEY" in places["train.log"]
    assert all("/games.jsonl" in places[name] for name in ("run.json", "rollouts/000000.parquet", "database"))


def test_a_runs_own_server_and_rays_folder_are_its_owners_alone(leaky):
    assert leaky.access == (401, 0o700)


def test_an_unexpected_error_leaves_none_in_prefects_states_and_logs(prefect_server, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", CANARY)

    @run_task("fail", "")
    def fail():
        raise KeyError(f"unexpected {CANARY}")

    @run_flow("leaky")
    def leaky_flow(url: str):
        fail()

    with prefect_server.connected():
        state = leaky_flow(f"https://me:{CANARY}1@site.invalid/a", return_state=True)
    with pytest.raises(RunError, match=r"KeyError: 'unexpected \$GRADER_API_KEY'"):
        state.result()

    own = {"any_": [str(state.state_details.flow_run_id)]}
    failed = {"flow_runs": {"id": own}, "task_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
    read = partial(read_from_prefect, prefect_server.url)
    wait_until(
        lambda: read("task_runs", **failed) and "Traceback" in str(read("logs", logs={"flow_run_id": own})),
        60,
    )
    assert not any(CANARY.encode() in file.read_bytes() for file in prefect_server.home.glob("prefect.db*"))


def test_a_link_typed_into_a_form_is_used_whole_and_forgotten_at_the_end(prefect_server):
    @run_flow("typed")
    def typed(url: str):
        return url

    parameters = {"url": "https://site.invalid/a?token=typed"}
    with prefect_server.connected(), get_client(sync_client=True) as client:
        flow_run = client.create_flow_run(typed, parameters=parameters)
        assert run_flow_sync(typed, flow_run, parameters) == parameters["url"]
        assert client.read_flow_run(flow_run.id).parameters == {"url": "https://site.invalid/a"}
