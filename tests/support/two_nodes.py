"""A Ray cluster of two nodes, each in a network namespace, and a run on it that loses the second.

Run it in a network namespace of its own, which becomes the first node: python -m support.two_nodes
FOLDER MODEL
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.audit import Audit
from support.running import Command, grpo, s3_bucket, write_recipe

HEAD, OTHER, LINK, RAY_PORT = "10.77.0.1", "10.77.0.2", "link0", 6379
STEPS, PROMPTS = 14, 40


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


def second_namespace(stack):
    """The words that run a command in it. A cable joins it to ours, and neither has a route elsewhere."""
    hold = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    holder.stdout.readline()
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    ip(f"link add {LINK} type veth peer name {LINK} netns {holder.pid}")
    for address, where in ((HEAD, ()), (OTHER, inside)):
        for words in (f"address add {address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
            ip(words, where)
    return inside


def start_node(stack, address, *flags, inside=()):
    words = [
        "support.two_nodes",
        "ray",
        "start",
        "--block",
        "--num-cpus",
        1,
        "--node-ip-address",
        address,
        *flags,
    ]
    node = Command(*words, inside=inside)
    stack.callback(node.kill_all)
    node.wait_until(lambda: node.find("raylet/raylet"))
    return node


def main(scratch, model):
    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # the actors must find the cable by themselves
    os.environ.update(RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with ExitStack() as stack:
        inside = second_namespace(stack)
        bucket, environment = stack.enter_context(s3_bucket(HEAD))
        os.environ.update(environment)
        start_node(stack, HEAD, "--head", "--port", RAY_PORT, "--include-dashboard", "false")
        other = start_node(stack, OTHER, "--address", f"{HEAD}:{RAY_PORT}", inside=inside)

        audit = Audit(f"{bucket}/run", scratch)
        settings = {"output_dir": bucket, "total_episodes": STEPS * 32, "async_steps": 1, "verifier": None}
        settings |= {"vllm_num_engines": 2, "num_learners_per_node": [1, 1]}
        settings |= {"reward_functions": [str(audit.reward_file)], "num_reward_workers": 1}
        settings |= {"heartbeat_timeout": 15, "checkpoint_state_freq": 3, "learning_rate": 1e-4}
        run = grpo(
            "train", write_recipe(scratch, model, PROMPTS, **settings), "--ray_address", f"{HEAD}:{RAY_PORT}"
        )
        stack.callback(run.kill_all)
        run.wait_until(lambda: audit.look() >= 6)
        lost = {role: len(other.find(f"ray::{role}Actor")) for role in ("Engine", "Learner")}
        other.kill_all()
        run.wait_until(lambda: audit.look() == STEPS)
        said = run.finish().stderr
        problems = audit.problems(STEPS, PROMPTS, group_size=8, horizon=3)
    (scratch / "result.json").write_text(json.dumps({"lost": lost, "said": said, "problems": problems}))


def ray_command():
    """`ray`, less the process that asks cloud metadata addresses where it is."""
    from ray._private.node import Node
    from ray.scripts.scripts import cli

    Node.start_api_server = lambda *_, **__: None
    cli(sys.argv[2:])


if __name__ == "__main__":
    ray_command() if sys.argv[1] == "ray" else main(Path(sys.argv[1]), sys.argv[2])
