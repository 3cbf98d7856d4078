"""The run folder on S3 when requests fail, through a proxy that answers some with S3's own errors."""

import http.client
import os
import threading
import uuid
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import s3fs
import torch
from support.stored import small_run

from grpo_core import RunError, RunReader
from grpo_core.common.errors import StorageError
from grpo_core.learner.shards import load_shards, save_shards
from grpo_core.store.folder import RunFolder
from grpo_core.store.lease import hold_lease
from grpo_core.store.storage import Storage

pytestmark = pytest.mark.slow

DENIED, BROKEN = (403, "AccessDenied"), (500, "InternalError")


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.fault(self.command, self.path):
            status, content = fault[0], f"<Error><Code>{fault[1]}</Code></Error>".encode()
            headers = {"Content-Length": str(len(content))}
        else:
            store = http.client.HTTPConnection(self.server.store, timeout=30)
            passed = {k: v for k, v in self.headers.items() if k not in self.server.dropped_headers}
            store.request(self.command, self.path, body, passed)
            reply = store.getresponse()
            status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
            store.close()
        self.server.sent += len(content)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class Server(ThreadingHTTPServer):
    sent, dropped_headers = 0, ("Expect",)

    def fault(self, method, path):
        return None

    def fail(self, fault, method, part, times=1, after=0):
        """Of the requests with `part` in their path. Returns the list of answers that are still to come."""
        waiting = [None] * after + [fault] * times
        self.fault = lambda verb, path: verb == method and part in path and waiting and waiting.pop(0)
        return waiting


@pytest.fixture
def proxy(s3, monkeypatch):
    with Server(("127.0.0.1", 0), Proxy) as server:
        server.store, server.url = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc, f"{s3}/{uuid.uuid4().hex}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own retries would hide a short outage
        monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
        yield server
        server.shutdown()


def test_a_write_needs_no_right_over_the_bucket_itself(proxy):
    prefix = proxy.url.rpartition("/")[2]
    proxy.fault = lambda method, path: prefix not in path and DENIED
    storage = Storage(proxy.url)

    storage.write("run.json", b"{}")
    storage.create("rollouts/file", b"step")

    assert storage.files("") == ["rollouts/file", "run.json"]


def test_a_store_that_ignores_conditions_is_noticed(proxy, caplog):
    with hold_lease(proxy.url, 60, 1):
        assert not caplog.messages
    proxy.dropped_headers += ("If-None-Match",)
    with hold_lease(proxy.url, 60, 1):
        assert "cannot keep two drivers apart" in caplog.text


def test_a_mistyped_bucket_is_named_and_not_made(proxy):
    with pytest.raises(StorageError, match=r"write s3://rnus/run/run.json: .*bucket does not exist"):
        Storage("s3://rnus/run").write("run.json", b"{}")
    assert "rnus" not in s3fs.S3FileSystem().ls("")


@pytest.mark.parametrize("fault", [BROKEN, (409, "ConditionalRequestConflict"), (400, "RequestTimeout")])
def test_a_file_is_created_after_a_passing_error(proxy, fault):
    storage, waiting = Storage(proxy.url), proxy.fail(fault, "PUT", "file")
    storage.create("file", b"step")
    assert (storage.read("file"), waiting) == (b"step", [])


def test_a_file_sent_in_parts_starts_over_if_the_store_forgets_them(proxy):
    storage, waiting = Storage(proxy.url), proxy.fail((404, "NoSuchUpload"), "PUT", "partNumber=2")
    storage._fs.pipe_file = partial(storage._fs.pipe_file, chunksize=5 * 2**20)  # the least that S3 allows
    data = os.urandom(10 * 2**20)

    storage.create("file", data)
    with pytest.raises(FileExistsError):
        storage.create("file", data[::-1])

    assert not waiting and storage.read("file") == data
    assert not s3fs.S3FileSystem().list_multipart_uploads("runs")


@pytest.mark.parametrize("fault", [DENIED, (501, "NotImplemented"), (400, "EntityTooLarge")])
def test_a_refusal_is_not_tried_again(proxy, fault):
    waiting = proxy.fail(fault, "PUT", "file", times=2)
    with pytest.raises(StorageError, match=fault[1]):
        Storage(proxy.url).create("file", b"step")
    assert len(waiting) == 1


def test_removing_takes_the_name_as_it_is_and_reports_a_refusal(proxy):
    ours, other = Storage(f"{proxy.url}/lr[1]"), Storage(f"{proxy.url}/lr1")
    for storage in (ours, other):
        storage.write("checkpoints/000001/shard", b"weights")

    ours.remove("checkpoints/000001")

    assert (ours.files(""), other.files("")) == ([], ["checkpoints/000001/shard"])
    proxy.fail(DENIED, "DELETE", "shard")
    with pytest.raises(StorageError, match="AccessDenied"):
        other.remove("checkpoints/000001")


def test_a_footer_is_read_again_after_a_passing_error(proxy):
    log, waiting = small_run(proxy.url).folder.rollouts, proxy.fail(BROKEN, "GET", "000001.parquet")
    assert log.footer(1).settings["run"]["run_name"] == "run"
    assert not waiting


def test_a_query_outlasts_a_passing_error(proxy):
    reader = RunReader(small_run(proxy.url).url)
    waiting = proxy.fail(BROKEN, "GET", "000001.parquet")
    assert reader.query("SELECT max(reward) AS best FROM rollouts").to_pylist() == [{"best": 10}]
    assert not waiting


@pytest.fixture
def checkpoint(proxy, tmp_path):
    """Its URL, and the tensors in it."""
    state = {f"block{i}": torch.randn(2**14 + i) for i in range(12)}
    save_shards(state, str(tmp_path))
    checkpoints = RunFolder(proxy.url).checkpoints
    checkpoints.take_shards(1, tmp_path)
    return checkpoints.url(1), state


@pytest.mark.parametrize(("file", "after"), [(".metadata", 0), (".distcp", 0), (".distcp", 1)])
def test_a_checkpoint_is_loaded_through_a_passing_error_and_fetched_once(proxy, checkpoint, file, after):
    url, saved = checkpoint
    state = {name: torch.empty_like(tensor) for name, tensor in saved.items()}
    waiting, proxy.sent = proxy.fail(BROKEN, "GET", file, after=after), 0

    load_shards(state, url, alone=True)

    assert not waiting and all(torch.equal(state[name], saved[name]) for name in saved)
    assert proxy.sent < 1.1 * sum(tensor.nbytes for tensor in saved.values())


def test_a_checkpoint_that_cannot_be_loaded_says_why_at_once(proxy, checkpoint):
    url, state = checkpoint
    waiting = proxy.fail(DENIED, "GET", "/.metadata", times=2)
    with pytest.raises(RunError, match="AccessDenied"):
        load_shards(state, url, alone=True)
    assert len(waiting) == 1

    proxy.fail(BROKEN, "GET", ".distcp")
    with pytest.raises(RunError, match=r"distcp, after trying for"):
        load_shards(state, url, alone=True, patience=0)
    with pytest.raises(RunError, match=r"Could not load .*absent"):
        load_shards({"absent": torch.empty(1)}, url, alone=True)
