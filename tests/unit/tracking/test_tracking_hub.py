"""Pushing a model, against a local server that speaks the Hub's commit API and Git LFS."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from huggingface_hub import ModelCard, constants

from grpo_core.common.errors import InputError, RunError
from grpo_core.config.loading import load_config
from grpo_core.tracking.hub import check_token, model_card, push_model
from grpo_core.tracking.trackers import check_tracking
from grpo_tasks.prepare import prepare

TOKEN = "hf_for_the_local_server"
MODEL = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 9, "templates/tool.jinja": b"x"}


class Hub(ThreadingHTTPServer):
    role = "write"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.visibility, self.blobs = {}, {}, {}
        self.troubles = {}
        """The status of the next request whose path has this word."""
        self.answering = threading.Event()
        self.answering.set()

    def answer(self, path, body):
        if word := next((word for word in self.troubles if word in path), None):
            return self.troubles.pop(word), {"error": "Try again later"}
        if path == "/api/whoami-v2":
            return 200, {"type": "user", "name": "me", "auth": {"accessToken": {"role": self.role}}}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            status = 409 if repo in self.branches else 200
            self.branches.setdefault(repo, {"main": {}})
            self.visibility.setdefault(repo, request["visibility"])
            return status, {"url": f"{self.url}/{repo}"}
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [
                {**o, "actions": {"upload": {"href": f"{self.url}/blobs/{o['oid']}"}}} for o in objects
            ]
            return 200, {"transfer": "basic", "objects": uploads}
        if path.startswith("/blobs/"):
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        repo, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/([^/]+)", path).groups()
        return getattr(self, action)(repo, unquote(branch), body)

    def branch(self, repo, name, _):
        status = 409 if name in self.branches[repo] else 200
        self.branches[repo].setdefault(name, dict(self.branches[repo]["main"]))
        return status, {}

    def tree(self, repo, branch, _):
        return 200, [
            {"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.branches[repo][branch]
        ]

    def preupload(self, repo, branch, body):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        return 200, {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}

    def commit(self, repo, branch, body):
        files = self.branches[repo][branch]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'a' * 40}", "commitOid": "a" * 40}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answering.wait()
        path = urlsplit(self.path).path
        allowed = path.startswith("/blobs/") or self.headers["Authorization"] == f"Bearer {TOKEN}"
        status, reply = self.server.answer(path, body) if allowed else (401, {"error": "Invalid credentials"})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("RateLimit", f'"api";r={0 if status == 429 else 9};t=55')
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PUT = respond


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        # The client reads its environment once, on import.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.answering.set()
        server.shutdown()


def export(url, files=MODEL):
    for name, content in files.items():
        with fsspec.open(f"{url}/{name}", "wb") as file:
            file.write(content)
    return str(url)


def pushing(**settings):
    return load_config(overrides={"push_to_hub": True, "model_name_or_path": "org/base", **settings})


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_model_arrives_whole_and_private_with_its_card(hub, tmp_path, protocol):
    address = push_model(pushing(hf_repo_id="maths"), export(f"{protocol}{tmp_path}/model"), {"scores": 7.5})
    files = hub.branches["me/maths"]["main"]
    card = ModelCard(files.pop("README.md").decode())
    assert (address, files, hub.visibility) == (f"{hub.url}/me/maths", MODEL, {"me/maths": "private"})
    assert card.data.base_model == "org/base"
    assert '"scores": 7.5' in card.text


def test_a_second_push_to_a_branch_replaces_the_old_weights_only(hub, tmp_path):
    config = pushing(hf_repo_id="maths", hf_entity="lab", hf_repo_revision="runs/a", hf_private=False)
    push_model(config, export(tmp_path / "one"), {})
    sharded = {"config.json": b"{}", "model-00001-of-00001.safetensors": b"new"}
    address = push_model(config, export(tmp_path / "two", sharded), {})
    assert (address, hub.visibility) == (f"{hub.url}/lab/maths/tree/runs%2Fa", {"lab/maths": "public"})
    assert hub.branches["lab/maths"]["main"] == {}
    assert hub.branches["lab/maths"]["runs/a"].keys() == {*sharded, "README.md", "templates/tool.jinja"}


def test_a_push_outlasts_a_rate_limit_and_a_failed_commit(hub, tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    hub.troubles = {"/create": 429, "/commit/": 502}
    push_model(pushing(hf_repo_id="maths"), export(tmp_path / "model"), {})
    assert hub.branches["me/maths"]["main"].items() >= MODEL.items()
    assert pauses == [55, 10]


def test_a_refused_push_says_where_the_model_is_and_not_the_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(RunError, match=r"(?s)Could not push to lab/maths.*401.*still at .*model") as caught:
        push_model(pushing(hf_repo_id="lab/maths"), export(tmp_path / "model"), {})
    assert "hf_wrong" not in str(caught.value)


def test_a_hub_that_hangs_is_given_up(hub, tmp_path):
    hub.answering.clear()
    with pytest.raises(RunError, match="longer than task_timeout"):
        push_model(pushing(hf_repo_id="maths", task_timeout=0.2), export(tmp_path / "model"), {})
    # Let the abandoned upload end while the client still points at this server.
    hub.answering.set()
    for thread in threading.enumerate():
        if thread.name == "push-to-hub":
            thread.join()


def test_a_folder_that_is_no_model_creates_no_repository(hub, tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        push_model(pushing(hf_repo_id="maths"), str(tmp_path), {})
    assert hub.branches == {}


def test_start_up_names_what_a_push_would_lack(hub, monkeypatch):
    check_tracking(pushing(hf_repo_id="lab/maths", hf_entity="lab").tracking)
    with pytest.raises(InputError, match="not under --hf_entity"):
        check_tracking(pushing(hf_repo_id="lab/maths", hf_entity="other").tracking)
    with pytest.raises(InputError, match="--hf_repo_id"):
        check_tracking(pushing(hf_repo_id="a--b").tracking)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match=r"(?s)needs --hf_repo_id.*HF_TOKEN"):
        check_tracking(pushing().tracking)


def test_start_up_tries_the_token_but_does_not_need_the_hub_to_answer(hub, monkeypatch):
    hub.role, hub.troubles = "read", {"whoami": 429}
    check_token()
    with pytest.raises(InputError, match="may only read"):
        prepare.fn(pushing(hf_repo_id="maths"))
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(InputError, match=r"--push_to_hub: Invalid user token.*HF_TOKEN"):
        check_token()


def test_text_from_users_stays_text_in_the_card():
    text = "x\n```\n---\n<script>alert(1)</script> [link](page) | #"
    card = ModelCard(model_card(pushing(model_name_or_path=text, stop_strings=[text]), {text: 1.0}))
    before, settings, between, metrics, after = re.split(r"^```(?:json)?$", card.text, flags=re.MULTILINE)
    assert json.loads(settings)["stop_strings"] == [text]
    assert json.loads(metrics) == {text: 1.0}
    assert "script" not in before + between + after
    assert card.data.base_model is None


def test_the_card_keeps_folders_and_credentials_private():
    sources = [
        "/home/ann/a.jsonl",
        "1.0",
        "https://ann:pw@files.invalid/x/b.jsonl?sig=s/3",
        "2",
        "org/data",
        "3",
    ]
    card = model_card(pushing(model_name_or_path="/home/ann/start/", dataset_mixer_list=sources), {})
    assert '["a.jsonl", "1.0", "b.jsonl", "2", "org/data", "3"]' in card
    assert '"model_name_or_path": "start"' in card
    assert "ann" not in card
