"""A small `verifiers` environment for verifiers_server.py: write a word backwards."""

import difflib
import random
import string
from typing import Any

import httpx
import verifiers.v1 as vf

__all__ = ["OneReply", "ReverseWords"]

HTTP = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None), trust_env=False)


class Word(vf.TaskData):
    word: str


class Reverse(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return difflib.SequenceMatcher(None, trace.last_reply, self.data.word[::-1]).ratio()


class ReverseWords(vf.Taskset[Reverse, vf.TasksetConfig]):
    def load(self) -> list[Reverse]:
        words = ["".join(random.Random(seed).sample(string.ascii_lowercase, 5)) for seed in range(64)]
        return [
            Reverse(Word(prompt=f"Write {word} backwards.", word=word), self.config.task) for word in words
        ]


class OneReply(vf.Harness[vf.HarnessConfig]):
    """The harnesses that come with verifiers start a program for each episode, which one reply can spare."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict, data: Word
    ) -> vf.ProgramResult:
        body = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        headers = {"Authorization": f"Bearer {secret}"}
        response = await HTTP.post(f"{endpoint}/chat/completions", json=body, headers=headers)
        return vf.ProgramResult(exit_code=int(response.is_error), stdout="", stderr=response.text)
