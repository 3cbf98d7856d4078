"""A machine that has no bubblewrap."""

import pytest

from grpo_core.sandbox import run


@pytest.fixture
def no_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    run._why_no_sandbox.cache_clear()
    yield
    run._why_no_sandbox.cache_clear()
