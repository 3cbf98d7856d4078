"""CPU time for each token of the reasoning workload, in vLLM's scheduler and in ours. Needs no GPU.

python benchmarks/scheduler_time.py
"""

import gc
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

from transformers import LlamaConfig
from vllm import envs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from workloads import WORKLOADS

from grpo_core.engines.vllm.scheduler import DECODE_STEPS, LeanAsyncScheduler

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.scheduling import Driver, vllm_config

WORKLOAD = WORKLOADS["reasoning"]
SAMPLES, BLOCKS = 326, 25_000  # about what an H100's cache holds beside the learner, and room for them
WARM_UP, STEPS = 200, 600


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(max_position_embeddings=4096, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
        config = vllm_config(folder, WORKLOAD.prompt_tokens + WORKLOAD.max_response_tokens)
    drivers = {
        "vllm": Driver(AsyncScheduler, config, BLOCKS),
        "ours": Driver(LeanAsyncScheduler, config, BLOCKS, steps=DECODE_STEPS),
    }
    envs.enable_envs_cache()  # as vLLM's engine process does
    gc.freeze()
    ids = itertools.count()
    settings = {"max_tokens": WORKLOAD.max_response_tokens, "stop_token_ids": [*range(WORKLOAD.stop_tokens)]}
    tokens = dict.fromkeys(drivers, 0)
    for step in range(WARM_UP + STEPS):
        for name, driver in drivers.items():  # in turns, so that both meet the same noise
            while len(driver.scheduler.requests) < SAMPLES:
                prompt = random.choices(range(10_000), k=WORKLOAD.prompt_tokens)
                for request_id in itertools.islice(ids, WORKLOAD.samples):
                    driver.add(str(request_id), prompt, **settings)
            if step == WARM_UP:
                driver.seconds = tokens[name] = 0
            tokens[name] += sum(len(output.new_token_ids) for output in driver.step()[1])
    each = {name: 1e6 * driver.seconds / tokens[name] for name, driver in drivers.items()}
    print(json.dumps({"microseconds_a_token": each, "ratio": each["ours"] / each["vllm"]}))


if __name__ == "__main__":
    main()
