"""What counts as a secret, and what does not."""

import json
import os
import subprocess
import threading
from urllib.parse import urlencode

import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.running import wait_until

from grpo_core.common.redaction import in_strings, redact, without_credentials, without_secrets
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_flows.cli.output_filter import redacting_into

S3 = "X-Amz-Algorithm=AWS4&X-Amz-Credential=AK%2F1&X-Amz-Date=20300101&X-Amz-Expires=60&X-Amz-Signature=abc"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:pw@host/a.csv", "https://host/a.csv"),
        ("https://me:p@ss@host:8/a@b.csv", "https://host:8/a@b.csv"),
        ("https://me:1234@host/a.csv", "https://host/a.csv"),
        ("https://ghp_token@host/a.csv", "https://host/a.csv"),
        ("sftp://me:pa/ss@host/a.csv", "sftp://me@host/a.csv"),
        ("redis://:pw@host", "redis://host"),
        ("zip://a.csv::https://me:pw@host/a.zip", "zip://a.csv::https://host/a.zip"),
        (f"https://host/a.csv?versionId=3&{S3}", "https://host/a.csv?versionId=3"),
        ("https://host/a.csv?AWSAccessKeyId=A&Signature=b%3D&Expires=1", "https://host/a.csv"),
        ("https://host/a.csv?sv=2&se=2030-01-01T00:00:00Z&sr=b&sp=r&sig=a%2B", "https://host/a.csv"),
        ("https://host/get?id=7&api_key=abc#top", "https://host/get?id=7#top"),
        ("https://host/reward.py?token=abc:score", "https://host/reward.py:score"),
    ],
)
def test_a_url_loses_its_credentials_alone_or_in_a_message(url, public):
    assert without_credentials(url) == public
    for message in ("{}: no such file.", "403, url='{}'", "503 for url: {} (Caused by x)", '["{}", "a@b"]'):
        assert redact(message.format(url)) == message.format(public)


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/owner/name@main/a.csv",
        "abfs://container@account.dfs.core.windows.net/a.csv",
        "https://host:8000/@me/a.csv",
        "http://[::1]:80/a@b",
        "https://host/export?format=csv&gid=1&se=2",
        "data/part-?.csv",
        "Is the key=value? Ask me@host.",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_a_query_is_redacted_where_a_client_leaves_out_the_host():
    assert redact("retries exceeded with url: /grade?key=abc (x)") == "retries exceeded with url: /grade (x)"


@given(st.text('abcXYZ019/+= &"é', min_size=8, max_size=40).map(lambda text: f"k{text}k"))
def test_a_secret_of_the_environment_is_found_however_it_is_escaped(secret):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADER_API_KEY", f"{secret}\n")
        assert redact(f"bad {secret}!") == "bad $GRADER_API_KEY!"
        assert redact(urlencode({"q": secret})) == "q=$GRADER_API_KEY"
        assert redact(json.dumps(secret)) == '"$GRADER_API_KEY"'


def test_only_secret_variables_count(monkeypatch, tmp_path):
    plain = {"TOKENIZER": "some/tokenizer", "MAX_TOKENS": "100000000", "HF_TOKEN_PATH": str(tmp_path)}
    for name, value in (plain | {"A_KEY": "short", "DB_URL": "pg://me:long-password@db"}).items():
        monkeypatch.setenv(name, value)
    text = " ".join([*plain.values(), "short", "https://host/?key=1"])
    assert without_secrets(f"{text} long-password") == f"{text} $DB_URL"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PROMPT_KEY", "question"),
        ("TRUTH_KEY", "ground_truth"),
        ("EOS_TOKEN", "<|im_end|>"),
        ("TOKEN_BUDGET", "10000000"),
        ("GIT_CONFIG_KEY_0", "safe.directory"),
        ("AUTH_METHOD", "password"),
        ("DATABASE_URL", "pg://postgres:postgres@db"),
    ],
)
def test_an_ordinary_value_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    text = f"A {value.rpartition(':')[2].removesuffix('@db')} in a tool's output."
    assert redact(text) == without_secrets(text) == text


def test_a_word_for_a_password_is_taken_out_of_messages_but_not_data(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert (redact("postgres"), without_secrets("postgres")) == ("$DB_PASSWORD", "postgres")


def test_a_step_keeps_a_tools_output_and_the_models_text_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "k3y-k3y-k3y")
    text = "Call https://me:pw@host/list?page_token=2&key=YOUR_KEY"
    settings = {"data": {"template_kwargs": {"system": text}}, "stop_strings": [text], "path": "a?key=1.csv"}
    table = pa.table({"tool_info": [json.dumps([text]), json.dumps([text, "k3y-k3y-k3y"])]})
    (log := RunFolder(str(tmp_path)).rollouts).commit(0, table, Footer(settings, {}))

    stored, footer = log.read(0)
    assert list(map(json.loads, stored["tool_info"].to_pylist())) == [[text], [text, "$GRADER_API_KEY"]]
    assert footer.settings == settings


def test_settings_are_cleaned_at_any_depth():
    assert in_strings({"a": [{"b": "https://me:pw@host"}, 1.0]}) == {"a": [{"b": "https://host"}, 1.0]}


@pytest.mark.slow
def test_output_is_redacted_to_its_last_byte_though_the_filter_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "0123456789")
    log, others = tmp_path / "log", set(psutil.Process().children())
    with log.open("ab") as file, redacting_into(file.fileno()) as output:
        os.write(output, b"one 01234")
        os.write(output, b"56789 \xff\n")
        wait_until(log.read_bytes, 30)
        (first,) = set(psutil.Process().children()) - others
        first.kill()
        wait_until(lambda: not first.is_running(), 30)
        os.write(output, b"two 0123456789")
    assert log.read_bytes() == b"one $GRADER_API_KEY \xff\ntwo $GRADER_API_KEY"


def test_the_filter_outlives_a_jobs_sigterm_and_keeps_up_with_a_progress_bar(tmp_path):
    log, others = tmp_path / "log", set(psutil.Process().children())
    with log.open("ab") as file, redacting_into(file.fileno()) as output:
        os.write(output, b"\r1%\r2%")
        wait_until(lambda: log.read_bytes() == b"\r1%\r", 30)
        (process,) = set(psutil.Process().children()) - others
        process.terminate()
        os.write(output, b" last words")
    assert log.read_bytes() == b"\r1%\r2% last words"


@pytest.mark.slow
def test_nothing_is_lost_to_a_failed_start_or_a_terminal_that_does_not_block(monkeypatch):
    def fail_once(*_, **__):
        monkeypatch.undo()
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(subprocess.Popen, "_execute_child", fail_once)
    (reading, writing), line, shown = os.pipe(), b"x" * 300_000 + b"\n", []
    os.set_blocking(writing, False)
    with open(reading, "rb") as terminal:
        (reader := threading.Thread(target=lambda: shown.append(terminal.read()), daemon=True)).start()
        with redacting_into(writing) as output:
            os.write(output, line)
        os.close(writing)
        reader.join(30)
    assert shown == [line]
