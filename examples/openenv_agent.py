"""Plays an OpenEnv server whose actions and observations have a `message`, such as openenv_server.py."""

import json
import os

from openai import AsyncOpenAI
from websockets.asyncio.client import connect

SERVER = os.environ.get("EXAMPLE_SERVER", "http://127.0.0.1:8765").replace("http", "ws", 1)


async def rollout(row: dict, client: AsyncOpenAI) -> float:
    async with connect(f"{SERVER}/ws", proxy=None, open_timeout=60) as session:

        async def send(kind: str, **data: object) -> dict:
            await session.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(await session.recv())
            if answer["type"] == "error":
                raise RuntimeError(answer["data"]["message"])
            return answer["data"]

        step, messages, total = await send("reset", seed=int(row["index"])), [], 0.0
        while not step["done"]:
            messages.append({"role": "user", "content": step["observation"]["message"]})
            reply = await client.chat.completions.create(model="policy", messages=messages)
            messages.append(message := reply.choices[0].message)
            step = await send("step", message=message.content)
            total += step["reward"] or 0.0
        return total
