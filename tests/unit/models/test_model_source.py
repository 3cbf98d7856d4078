"""Opening a model: from a Hub that is busy or away, and with a head that is not as its config says."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from transformers import AutoModelForCausalLM

from grpo_core import InputError
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import check_round_trip, hf_parameters
from grpo_core.models.families import check_supported
from grpo_core.models.source import ModelSource

COMMIT = "c" * 40


def test_a_failed_download_is_not_hidden_by_the_files_that_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot := tmp_path / "models--team--partial/snapshots" / COMMIT).mkdir(parents=True)
    source = ModelSource("team/partial", COMMIT)

    for weights, file in ((False, "config.json"), (True, "model.safetensors")):
        with pytest.raises(InputError, match=r"could not be fetched from the Hugging Face Hub: .*offline"):
            source.folder(weights)
        (snapshot / file).write_text('{"tie_word_embeddings": false}')
        assert source.folder(weights) == snapshot


class BusyHub(BaseHTTPRequestHandler):
    """Answers 429 once, and then has a model of two files."""

    FILES = ("config.json", "model.safetensors")

    def do_GET(self):
        if not self.server.was_busy:
            self.server.was_busy = True
            return self.reply(429, {}, {"Retry-After": "7"})
        if "/tree/" in self.path:
            body = [{"type": "file", "path": name, "size": 2, "oid": name} for name in self.FILES]
        else:
            info = {"id": "team/busy", "sha": COMMIT, "siblings": [{"rfilename": n} for n in self.FILES]}
            body = {} if "/resolve/" in self.path else info
        self.reply(200, body, {"ETag": f'"{Path(self.path).name}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data := json.dumps(body).encode())}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))


def test_a_fresh_node_waits_out_the_hubs_rate_limit(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.was_busy = False
        monkeypatch.setattr(
            "huggingface_hub.constants.ENDPOINT", hub := f"http://127.0.0.1:{server.server_port}"
        )
        files = hub + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert ModelSource("team/busy", COMMIT).folder(weights=False).joinpath("config.json").exists()
        finally:
            server.shutdown()
    assert pauses == [7]


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_that_differs_from_the_embedding_is_not_tied_anywhere(tmp_path, differs):
    model = tiny.model("llama")
    with torch.no_grad():
        model.lm_head.weight.copy_(model.model.embed_tokens.weight)
        model.lm_head.weight[-1, -1] += differs
    source, config = ModelSource(tiny.save(model, tmp_path)), tmp_path / "config.json"
    config.write_text(text := json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))

    check_round_trip(source)

    engines, learners = AutoModelForCausalLM.from_pretrained(source.folder()), OlmoPolicy(source.hf_config())
    assert engines.config.tie_word_embeddings != differs
    assert torch.equal(engines.lm_head.weight, model.lm_head.weight)
    assert ("lm_head.weight" in hf_parameters(learners)) == differs
    assert source.read_json("config.json", weights=True)["tie_word_embeddings"] != differs
    assert config.read_text() == text


def test_a_config_that_transformers_cannot_build_is_named(tmp_path):
    model = tiny.model("llama")
    model.config.pad_token_id = model.config.vocab_size
    source = ModelSource(tiny.save(model, tmp_path))

    with pytest.raises(InputError, match=r"config\.json of .* Padding_idx must be within"):
        check_round_trip(source)


@pytest.mark.parametrize(
    "config_json",
    [
        {"model_type": "llama", "is_causal": False},
        {"model_type": "mistral", "is_causal": False},
        {"model_type": "llama", "is_causal": None},
        {"model_type": "qwen3_5", "text_config": {"is_causal": False}},
        {"model_type": "qwen3_5", "is_causal": False, "text_config": {"hidden_size": 8}},
    ],
)
def test_a_model_whose_tokens_see_later_ones_is_refused(config_json):
    with pytest.raises(InputError, match=r"config\.json of encoder turns is_causal off"):
        check_supported("encoder", config_json)
    check_supported(
        "decoder", json.loads(json.dumps(config_json).replace("false", "true").replace("null", "true"))
    )
