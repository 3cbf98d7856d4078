"""Plays the tasks of a `verifiers` environment against the policy. Run it in an environment of its own:

uv run --no-project --with verifiers examples/verifiers_server.py reverse_words
grpo train examples/verifiers.yaml
"""

import argparse
import os
import uuid

import verifiers.v1 as vf
from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("taskset")
parser.add_argument("--port", type=int, default=8765)
arguments = parser.parse_args()
# Its default runtime is a hosted sandbox. For a harness that runs the model's code, choose `docker`.
config = vf.resolve_env_config(
    {"taskset": {"id": arguments.taskset}, "agent": {"runtime": {"type": "subprocess"}}}
)
tasks = list(vf.load_taskset(config.taskset))


async def episode(request: web.Request) -> web.Response:
    asked = await request.json()
    variable = f"API_KEY_{uuid.uuid4().hex}"  # verifiers reads keys from the environment only
    os.environ[variable] = asked["api_key"]
    client = vf.EvalClientConfig(base_url=asked["base_url"], api_key_var=variable)
    env = vf.load_environment(config)  # It keeps a connection for each key until it stops serving.
    try:
        async with env.serving():
            played = await env.run_episode(tasks[asked["index"]], vf.ModelContext("policy", client))
    finally:
        del os.environ[variable]
    if not played.ok:
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        return web.Response(status=500, text="; ".join(error.message for error in errors))
    (trace,) = played.traces
    return web.json_response({name: reward.value for name, reward in trace.rewards.items()})


app = web.Application()
app.router.add_post("/episode", episode)
web.run_app(app, host="127.0.0.1", port=arguments.port, backlog=1024)
