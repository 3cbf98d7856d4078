"""Sources that the `datasets` library loads: folders, and a Hub served from this process."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from grpo_core.common.errors import InputError
from grpo_core.config.mixer import Source
from grpo_core.data.sources import open_source

pytestmark = pytest.mark.slow

CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: easy-train.jsonl}, {split: test, path: easy-test.jsonl}]
- config_name: hard
  data_files: [{split: train, path: hard-train.jsonl}]
---
"""


def repository(version):
    names = ("easy-train", "easy-test", "hard-train")
    return {
        "README.md": CARD,
        **{f"{n}.jsonl": json.dumps({"prompt": f"{n} {version}"}) + "\n" for n in names},
    }


REFS = {"main": "a" * 40, "v1": "b" * 40}
COMMITS = {REFS["main"]: repository("new"), REFS["v1"]: repository("old")}


class Hub(BaseHTTPRequestHandler):
    """The read-only routes of the Hub's API, for the one data set `owner/sums`."""

    def do_GET(self):
        route = r"(?:/api)?/datasets/owner/sums(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, unquote(urlsplit(self.path).path))):
            return self.reply("", 404, **{"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        if self.server.refusals:
            self.server.refusals -= 1
            return self.reply("", 429)
        commit = REFS.get(revision or "main", revision)
        files = COMMITS[commit]
        oids = {path: hashlib.sha1(text.encode()).hexdigest() for path, text in files.items()}
        listing = [
            {"type": "file", "path": path, "size": len(files[path]), "oid": oids[path]} for path in files
        ]
        if name and (name not in files or action == "tree"):
            self.reply("", 404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif action == "resolve":
            self.reply(files[name], ETag=f'"{oids[name]}"', **{"X-Repo-Commit": commit})
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(json.dumps([entry for entry in listing if entry["path"] in asked]))
        elif action == "tree":
            self.reply(json.dumps(listing))
        else:
            siblings = [{"rfilename": path} for path in files]
            self.reply(json.dumps({"id": "owner/sums", "sha": commit, "siblings": siblings}))

    do_HEAD = do_POST = do_GET

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())


# In a process of its own, since the libraries read the Hub's address when they are imported.
CLIENT = """
import sys, datasets
from grpo_core.config.mixer import Source
from grpo_core.data.sources import at_commits, hub_commits, open_source
from grpo_core.common.errors import InputError

datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second host, which the test does not serve.
for name, split in zip(sys.argv[1::2], sys.argv[2::2]):
    if split == "offline":
        datasets.config.HF_HUB_OFFLINE, split = True, "train"
    try:
        if split.startswith("pinned"):
            first_read = {name: split[7:]} if split[7:] else {}
            [name], split = at_commits([name], hub_commits([Source(name, "1", "train")], first_read)), "train"
            print(name, end=" ")
        print(*(row.get("prompt") for row in open_source(Source(name, "1.0", split)).rows()))
    except InputError as error:
        print(" ".join(str(error).split()))
"""


def test_hub_ids_take_a_subset_a_revision_and_a_split(tmp_path):
    expected = {
        ("owner/sums:easy", "train"): "^easy-train new$",
        ("owner/sums:easy", "test[:1]"): "^easy-test new$",
        ("owner/sums@v1:hard", "train"): "^hard-train old$",
        ("owner/sums", "train"): "Name a subset as owner/sums:SUBSET.*easy.*hard",
        ("owner/sums:hard", "test"): 'Unknown split "test"',
        ("owner/absent", "train"): "is not a local path, nor loadable from the Hub",
        ("owner/sums:hard", f"pinned {REFS['v1']}"): "^owner/sums@b{40}:hard hard-train old$",
        ("owner/sums@v1:hard", "pinned"): "^owner/sums@b{40}:hard hard-train old$",
        ("owner/sums:hard", "pinned"): "^owner/sums@a{40}:hard hard-train new$",
        ("owner/sums@v1:hard", "offline"): "^hard-train old$",
        ("owner/sums@main:hard", "offline"): "^hard-train new$",
        ("owner/sums@v1:easy", "offline"): "revision v1 is not in the cache",
        (f"owner/sums@{REFS['v1']}:hard", "offline"): "^hard-train old$",
        ("owner/sums:easy", "offline"): "^easy-train new$",
        ("owner/sums:easy", "pinned"): "^owner/sums@a{40}:easy easy-train new$",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refusals = 1
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            command = [sys.executable, "-c", CLIENT, *(word for source in expected for word in source)]
            lines = subprocess.check_output(command, env=environment, text=True).splitlines()
        finally:
            server.shutdown()
    for line, pattern in zip(lines, expected.values(), strict=True):
        assert re.search(pattern, line)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def read(folder, split):
    table = open_source(Source(str(folder), "1.0", split))
    return [row.get("prompt") for row in table.rows()], table.digest


def test_a_folder_of_files_has_splits_and_is_read_again_when_it_changes(tmp_path, datasets):
    folder = tmp_path / "sums"
    folder.mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"prompt": split}))
    prompts, digest = read(folder, "test")
    assert (prompts, digest) == read(folder, "test") and prompts == ["test"]
    (folder / "test.jsonl").write_text(json.dumps({"prompt": "edited"}))
    prompts, new_digest = read(folder, "test")
    assert prompts == ["edited"] and new_digest != digest


def test_folders_from_save_to_disk_are_read(tmp_path, datasets):
    dataset = datasets.Dataset.from_dict({"prompt": ["a", "b", "c"]})
    dataset.select([2, 0]).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "several")
    assert read(tmp_path / "one", "train")[0] == ["c", "a"]
    assert read(tmp_path / "several", "train")[0] == ["a", "b", "c"]
    with pytest.raises(InputError, match="its splits are train"):
        read(tmp_path / "several", "test")
