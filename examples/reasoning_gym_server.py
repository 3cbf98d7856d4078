"""Plays the puzzles of a reasoning-gym data set against the policy. Run it in an environment of its own:

uv run --no-project --with reasoning-gym,aiohttp,openai examples/reasoning_gym_server.py letter_counting
grpo train examples/reasoning_gym.yaml
"""

import argparse

import reasoning_gym
from aiohttp import web
from openai import AsyncOpenAI, OpenAIError

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("--port", type=int, default=8765)
arguments = parser.parse_args()
puzzles = reasoning_gym.create_dataset(arguments.dataset, seed=0, size=2**31)
shared = AsyncOpenAI(api_key="unset", timeout=None, max_retries=0)


async def episode(request: web.Request) -> web.Response:
    asked = await request.json()
    puzzle = puzzles[asked["index"]]
    client = shared.with_options(base_url=asked["base_url"], api_key=asked["api_key"])
    messages = [{"role": "user", "content": f"{puzzle['question']}\nGive only the answer."}]
    try:
        reply = await client.chat.completions.create(model="policy", messages=messages)
    except OpenAIError as error:
        return web.Response(status=500, text=str(error))
    answer = reply.choices[0].message.content.strip()
    return web.json_response({"reward": puzzles.score_answer(answer, puzzle)})


app = web.Application()
app.router.add_post("/episode", episode)
web.run_app(app, host="127.0.0.1", port=arguments.port, backlog=1024)
