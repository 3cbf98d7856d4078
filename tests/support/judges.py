"""A judge on loopback that speaks OpenAI's protocol."""

import json

import pytest

from grpo_core.common.retries import RetryPolicy
from grpo_core.rewards import outages
from support.scripted_service import Reply, serving

KEY = "sk-a-key-for-tests"
MODEL = "openai/gpt-4.1"
CALL_DOLLARS = 1000 * 2 / 1e6 + 100 * 8 / 1e6  # OpenAI lists gpt-4.1 at $2 and $8 a million tokens.


def says(content, finish_reason="stop"):
    content = json.dumps(content) if isinstance(content, dict) else content
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "gpt-4.1"}
    return Reply({**head, "choices": [choice], "usage": usage})


SEVEN = says({"REASONING": "Fine.", "SCORE": 7})


@pytest.fixture(autouse=True)
def judge(monkeypatch):
    """Every provider that these tests name has its address set to this server."""
    monkeypatch.setattr(outages, "RETRIES", RetryPolicy((0.0,)))
    with serving() as service:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "HOSTED_VLLM_API_BASE", "AZURE_API_BASE"):
            monkeypatch.setenv(name, service.url)
        for name in ("OPENAI_API_KEY", "AZURE_API_KEY"):
            monkeypatch.setenv(name, KEY)
        for name in ("RUBRIC_JUDGE_MODEL", "RUBRIC_GENERATION_MODEL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield service
