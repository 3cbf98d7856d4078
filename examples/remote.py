"""Hands each episode to a server in another Python environment, which calls the policy itself."""

import os

import httpx
from openai import AsyncOpenAI

SERVER = httpx.AsyncClient(
    base_url=os.environ.get("EXAMPLE_SERVER", "http://127.0.0.1:8765"),
    limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    timeout=None,
    trust_env=False,
)


async def rollout(row: dict, client: AsyncOpenAI) -> dict[str, float]:
    episode = {"index": int(row["index"]), "base_url": str(client.base_url), "api_key": client.api_key}
    response = await SERVER.post("/episode", json=episode)
    if response.is_error:
        raise RuntimeError(response.text)
    return response.json()
