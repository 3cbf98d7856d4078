"""Running the real `grpo` command and real servers, and watching the processes that they start."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress

import httpx
import psutil
import yaml

PROMPTS = 40

# Once the step `after` is stored, scoring makes the file `waiting` and waits for the file `go`.
HOLDING_REWARD = """
import pathlib, time
HERE = pathlib.Path({folder!r})

def reward(samples):
    while any(HERE.glob("*/rollouts/{after:06d}.parquet")) and not (HERE / "go").exists():
        (HERE / "waiting").touch()
        time.sleep(0.05)
    return [sum(sample.response.encode()) % 5 for sample in samples]
"""


def write_recipe(folder, model, prompts=PROMPTS, **settings):
    """Numbered prompts whose answer is always 7, which a tiny model can learn in a few steps."""
    rows = [{"prompt": f"say {i}" + " now" * (i % 4), "answer": 7, "number": i} for i in range(prompts)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model_name_or_path": model,
        "dataset_mixer_list": ["prompts.jsonl", 1.0],
        "verifier": "gsm8k",
        "max_prompt_token_length": 32,
        "response_length": 4,
        "stop_strings": ["7"],  # a response that is cut off earns nothing
        "num_unique_prompts_rollout": 4,
        "num_samples_per_prompt_rollout": 8,
        "learning_rate": 1e-3,
        "output_dir": str(folder),
        "run_name": "run",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | settings))
    return str(folder / "recipe.yaml")


class Command:
    """A process and all that it starts, found by a mark in their environment even once orphaned."""

    def __init__(self, *words, env=None, cwd=None, quiet=False, inside=()):
        self._mark = uuid.uuid4().hex
        self._seen = set()
        self.listening = set()
        environment = os.environ | (env or {}) | {"GRPO_TEST_MARK": self._mark}
        output = subprocess.DEVNULL if quiet else subprocess.PIPE
        command = [*inside, sys.executable, "-m", *map(str, words)]
        self.process = subprocess.Popen(
            command, env=environment, cwd=cwd, text=True, stdout=output, stderr=output, process_group=0
        )

    def processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("GRPO_TEST_MARK") == self._mark:
                    self._seen |= {
                        process,
                        *process.children(recursive=True),
                    }  # some overwrite their environment
        alive = []
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
                    self.listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        return alive

    def find(self, title):
        """The processes whose command line holds `title`, oldest first. Ids wrap around."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] * (title in " ".join(process.cmdline()))
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def wait_until(self, condition):
        def met():
            assert self.process.poll() is None, self.process.communicate()
            return condition()

        wait_until(met)
        self.processes()

    def finish(self, status=0):
        while True:
            with suppress(subprocess.TimeoutExpired):
                self.stdout, self.stderr = self.process.communicate(timeout=2)
                assert self.process.returncode == status, self.stderr
                return self
            self.processes()

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.communicate()


def grpo(*words, head_start=False, **options):
    return Command("support.with_head_start" if head_start else "grpo_flows.cli", *words, **options)


class Serve(Command):
    """`grpo serve`. `url` is its API, with the password, and `env` points a command at it."""

    def __init__(self, home):
        self.home, self._port = home, free_port()
        self.site = f"http://127.0.0.1:{self._port}"
        self.env = {"PREFECT_API_URL": f"{self.site}/api", "PREFECT_HOME": str(home)}

    def start(self):
        env = {"PREFECT_HOME": str(self.home)}
        super().__init__("grpo_flows.cli", "serve", "--port", self._port, env=env, cwd=self.home, quiet=True)
        self.wait_until(lambda: time.sleep(0.5) or self.find("worker start"))
        self.password = (self.home / "grpo-password").read_text().strip()
        self.url = f"http://{self.password}@127.0.0.1:{self._port}/api"

    def connected(self):
        """For this process's own Prefect clients."""
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        return temporary_settings(
            {PREFECT_API_URL: f"{self.site}/api", PREFECT_API_AUTH_STRING: self.password}
        )


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return answer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_from_prefect(api, kind, **filters):
    return httpx.post(f"{api}/{kind}/filter", json=filters, timeout=60).raise_for_status().json()


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextmanager
def server(health_url, *words, env=None):
    command = Command(*words, env=env, quiet=True)
    try:
        command.wait_until(lambda: answers(health_url))
        yield command
    finally:
        command.kill_all()


@contextmanager
def s3_bucket(host="127.0.0.1"):
    """A bucket on a local S3 server: its URL, and the environment that points at it."""
    port = free_port()
    endpoint = f"http://{host}:{port}"
    with server(endpoint, "moto.server", "--host", host, "--port", port):
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/runs", method="PUT")).close()
        yield (
            "s3://runs",
            {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"},
        )
