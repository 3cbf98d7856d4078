"""What counts as a secret, and what does not."""

import json
import os
from urllib.parse import urlencode

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import wait_until

from grpo_core.redaction import in_strings, redact, without_credentials, without_secrets
from grpo_flows.output_filter import redacting_into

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


def test_settings_are_cleaned_at_any_depth():
    assert in_strings({"a": [{"b": "https://me:pw@host"}, 1.0]}) == {"a": [{"b": "https://host"}, 1.0]}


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
