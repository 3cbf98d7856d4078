"""The code verifiers: here, through the real server, and against a server that fails."""

import json
import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
from fastapi.testclient import TestClient
from support.sandboxes import no_bubblewrap  # noqa: F401
from support.scoring import open_scorer, prepare, prompt, rewards, score
from support.scripted_service import DROP, HANG, Reply, serving

from grpo_core.common.errors import InputError
from grpo_core.common.retries import RetryPolicy
from grpo_core.config.loading import load_config
from grpo_core.rewards import code, outages
from grpo_core.sandbox import server

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-tests"
ASSERTIONS = json.dumps([f"assert double({n}) == {2 * n}" for n in range(4)])
PAIRS = json.dumps([{"input": str(n), "output": str(2 * n)} for n in range(4)])
RIGHT = "First ```python\nwrong\n``` but then:\n```python\ndef double(n): return 2 * n\n```\nDone. ```"
HALF = "def double(n): return n * n"
TWO_PASSES = Reply({"results": [1, 0, 1, 0], "runtimes": [0.5, -1, 1.5, -1]})


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setattr(outages, "RETRIES", RetryPolicy((0.0,)))
    monkeypatch.delenv("CODE_API_URL", raising=False)
    monkeypatch.setenv("GRPO_CODE_API_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def service():
    with serving() as service:
        yield service


@pytest.fixture(scope="module")
def real_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "grpo_core.sandbox.server", "--port", str(port)]
    with subprocess.Popen(command, env={**os.environ, "GRPO_CODE_API_TOKEN": TOKEN}) as process:
        try:
            while process.poll() is None:
                with socket.socket() as caller:
                    if caller.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def scores(name, tests, *responses, **settings):
    settings = {"verification_reward": 1, "code_max_execution_time": 5, **settings}
    with open_scorer(prepare([name], **settings)) as scorer:
        return score(scorer, prompt({name: tests}), *responses)


@pytest.mark.parametrize("remote", [False, True])
def test_the_score_is_the_share_of_tests_passed(remote, real_server):
    where = {"code_api_url": f"{real_server}/test_program"} if remote else {}
    assert rewards(scores("code", ASSERTIONS, RIGHT, HALF, "No idea.", **where)) == [1, 0.5, 0]
    scripts = ["```\nprint(2 * int(input()))\n```", "print(0)"]
    assert rewards(scores("code_stdio", PAIRS, *scripts, **where)) == [1, 0.25]


def test_a_pass_rate_below_the_threshold_scores_zero():
    assert rewards(scores("code", ASSERTIONS, HALF, code_pass_rate_reward_threshold=0.5)) == [0.5]
    assert rewards(scores("code", ASSERTIONS, RIGHT, HALF, code_pass_rate_reward_threshold=0.99)) == [1, 0]


def test_the_request_is_open_instructs_and_slow_passes_count_less(service, monkeypatch):
    monkeypatch.setenv("CODE_API_URL", f"{service.url}/prod/")
    service.script(TWO_PASSES)
    (one,) = scores("code", ASSERTIONS, HALF, code_apply_perf_penalty=True, code_max_execution_time=2)
    assert one.reward == (0.75 + 0.25) / 4
    (request,) = service.requests
    assert request.path == "/prod/test_program"
    assert request.body == {"program": HALF, "tests": json.loads(ASSERTIONS), "max_execution_time": 2}


FAILURES = {
    "rate limit": (Reply({}, 429, {"Retry-After": "0"}), outages.RATE_LIMITED_ATTEMPTS),
    "crash": (Reply({"detail": "oops"}, 500), 3),
    "dropped": (DROP, 3),
    "empty": (Reply(b""), 3),
    "a page": (Reply(b"<html>"), 3),
    "no results": (Reply({"results": [], "runtimes": []}), 3),
    "odd results": (Reply({"results": [1, 1, 1, 7], "runtimes": [0, 0, 0, 0]}), 3),
    "refused": (Reply({"detail": f"bad token {TOKEN}"}, 401), 1),
}


@pytest.mark.parametrize(("failure", "attempts"), FAILURES.values(), ids=FAILURES)
def test_an_outage_is_retried_and_then_an_error_not_a_zero(service, failure, attempts):
    service.script(failure)
    (one,) = scores("code", ASSERTIONS, HALF, code_api_url=service.url)
    assert one.reward is None and "code server" in one.error and TOKEN not in one.error
    assert len(service.requests) == attempts
    service.script(*[failure] * (attempts - 1), TWO_PASSES)
    assert rewards(scores("code", ASSERTIONS, HALF, code_api_url=service.url)) == [0.5]


def test_a_server_that_hangs_is_an_error(service, monkeypatch):
    monkeypatch.setattr(code, "SPARE_SECONDS", 0.05)
    service.script(HANG)
    (one,) = scores("code", ASSERTIONS, HALF, code_api_url=service.url, code_max_execution_time=0.001)
    assert one.reward is None and "did not answer" in one.error


def test_a_password_in_an_address_is_never_stored(service, monkeypatch):
    with_password = service.url.replace("//", "//me:hunter2@")
    for flag, url in [("code_api_url", with_password), ("code_api_url", f"{service.url}?key=hunter2")]:
        with pytest.raises(InputError, match="no password or query") as caught:
            load_config(flags=[f"--{flag}", url])
        assert "hunter2" not in str(caught.value)
    with pytest.raises(InputError, match="no password or query"):
        load_config(flags=["--llm_judge_model", f"huggingface/{with_password}"])

    monkeypatch.setenv("CODE_API_URL", with_password)
    service.script(Reply(f"no route for {with_password}/x?key=hunter2", 404))
    assert "hunter2" not in repr([load_config().flat(), prepare(["code"]), scores("code", ASSERTIONS, HALF)])


@pytest.mark.usefixtures("no_bubblewrap")
def test_with_no_sandbox_a_run_does_not_start_unless_allowed():
    with pytest.raises(InputError, match="--allow_unsandboxed_code"):
        prepare(["code"])
    assert rewards(scores("code", ASSERTIONS, RIGHT, allow_unsandboxed_code=True)) == [1]


def test_the_server_speaks_the_api(real_server):
    def post(route, **body):
        return httpx.post(
            real_server + route, json=body, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
        )

    assert httpx.get(f"{real_server}/health").json() == {"status": "healthy"}
    reply = post("/test_program", program=HALF, tests=ASSERTIONS, max_execution_time=5).json()
    assert reply["results"] == [1, 0, 1, 0] == [int(took > 0) for took in reply["runtimes"]]
    assert reply["runtimes"][1] == -1
    assert post("/execute", code="print(2)").json() == {"output": "2\n", "error": None, "success": True}
    failed = post("/execute", code="print(2); 1 / 0").json()
    assert failed["output"] == "2\n" and "ZeroDivisionError" in failed["error"] and not failed["success"]
    assert "Timed out" in post("/execute", code="import time; time.sleep(20)", timeout=0.2).json()["error"]
    assert "Pickled" in post("/test_program", program="", tests="eJwrSS0uAQAEXQHB").text
    for bad in (
        {"tests": []},
        {"program": "", "tests": [3]},
        {"program": "", "tests": [], "max_execution_time": 0},
    ):
        assert post("/test_program", **bad).status_code == 422
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx.post(f"{real_server}/execute", json={"code": ""}, headers=headers).status_code == 401


def test_the_server_refuses_what_it_should(monkeypatch):
    for host in ("0.0.0.0", "::", "", "a-name"):
        with pytest.raises(InputError, match="GRPO_CODE_API_TOKEN"):
            server.check_address(host, None)
        server.check_address(host, TOKEN)
    server.check_address("::1", None)

    monkeypatch.setattr(server, "MAX_BODY_BYTES", 100)
    monkeypatch.setattr(server, "QUEUE_SECONDS", 0.01)
    with TestClient(server.create_app(workers=0, token=None)) as client:
        assert client.post("/execute", json={"code": ""}, headers={"Origin": "null"}).status_code == 403
        assert client.post("/execute", json={"code": "#" * 100}).status_code == 413
        assert client.post("/execute", json={"code": ""}).status_code == 429
