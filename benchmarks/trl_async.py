"""One workload through TRL's AsyncGRPOTrainer. speed.py runs this in a process of its own.

The trainer is made for a vLLM server on other GPUs, so two of its parts are replaced:

- NCCL refuses two ranks on one card, so the weights go by vLLM's own transfer over CUDA IPC. The server then
  unpickles what any user of this machine sends it, so run this only on a machine of your own.
- It downloads FlashAttention-3 from the Hub. PyTorch's FlashAttention-2 stands in, which runs offline.

It is slow to put more samples in flight, so give it a --warm-up of 10 on long-prompt, and of 6 on the
others. `concurrency_caps` shows whether their number had settled.
"""

import base64
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import requests
import torch
from datasets import Dataset
from prometheus_client.parser import text_string_to_metric_families
from torch.multiprocessing.reductions import reduce_tensor
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.generation.weight_transfer import WeightTransferClient
from trl.trainer import async_grpo_trainer
from vllm.utils.network_utils import get_open_port
from workloads import WORKLOADS, Workload, reward

from grpo_core.common.janitor import Janitor
from grpo_core.config.algorithm import SamplingConfig

ROW_TOKENS = 6144  # longer than its default, and about what fits without checkpointing
GAUGES = ("sample/staleness_mean", "batch/samples_per_step", "rollout/vllm_running_requests")
GAUGES += ("perf/fwd_bwd_s", "perf/rollout_wait_s", "perf/weight_sync_s", "rollout/vllm_kv_cache_usage_frac")


class IpcWeightTransfer(WeightTransferClient):
    def init_weight_transfer(self) -> None:
        self.vllm.init_weight_transfer_engine({})

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        card = str(torch.cuda.get_device_properties(0).uuid)
        handles = [{card: reduce_tensor(weight)[1]} for _, weight in iterator]
        update = {name: self._weight_update_info[name] for name in ("names", "dtype_names", "shapes")}
        update["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(handles)).decode()
        torch.cuda.synchronize()  # or the server could read them during the optimiser's step
        self.vllm.start_weight_update()
        self.vllm.update_weights(update)
        self.vllm.finish_weight_update()


def flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **layout: Any
) -> torch.Tensor:
    """Each is [tokens, heads, head size]. As TRL expects, a segment's last query sees its last key."""
    if layout["window_size"] != (-1, -1):
        raise SystemExit("trl-async cannot run a model with a sliding window.")
    bounds = (layout[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
    forward = torch.ops.aten._flash_attention_forward
    return forward(query, key, value, *bounds, **options, scale=layout["softmax_scale"])[0]


@contextmanager
def vllm_server(model: Path, workload: Workload, memory_share: float) -> Iterator[str]:
    """Yields its address once it is up, as it would count a trainer's memory against its own cache."""
    port = get_open_port()
    flags = {
        "model": model,
        "host": "127.0.0.1",
        "port": port,
        "gpu-memory-utilization": memory_share,
        # TRL starts with as many samples as the cache holds at this length, so it is no longer than needed.
        "max-model-len": workload.prompt_tokens + workload.max_response_tokens,
        "weight-transfer-config": json.dumps({"backend": "ipc"}),
    }
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--disable-uvicorn-access-log"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with closing(Janitor("grpo-trl-")) as janitor:
        server = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
        janitor.adopt(server.pid)
        while not _is_listening(url := f"http://127.0.0.1:{port}"):
            if server.poll() is not None:
                raise SystemExit("vLLM's server failed, as it says above.")
            time.sleep(0.5)
        yield url


def _is_listening(url: str) -> bool:
    try:
        return requests.get(f"{url}/health", timeout=1).ok
    except requests.RequestException:
        return False


def sampled_tokens(url: str) -> float:
    families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
    return next(family.samples[0].value for family in families if family.name == "vllm:generation_tokens")


def random_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return reward(completion_ids)


def rows_per_step(workload: Workload, row_tokens: int) -> int:
    """Its step is a number of rows, each closed when a sample does not fit. This many hold one of ours."""
    steps, ending = 100, workload.stop_tokens / workload.vocabulary
    groups = np.random.default_rng(0).geometric(ending, (steps * workload.prompts, workload.samples))
    rows, room = 0, 0
    for group in groups.clip(max=workload.max_response_tokens):
        room -= workload.prompt_tokens
        for response in group:
            if response > room:
                rows, room = rows + 1, row_tokens - workload.prompt_tokens
            room -= response
    return max(round(rows / steps), 1)


def settings_like_ours(workload: Workload, row_tokens: int) -> dict[str, Any]:
    return {
        "num_generations": workload.samples,
        "max_completion_length": workload.max_response_tokens,
        "token_budget": row_tokens,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": rows_per_step(workload, row_tokens),
        "max_staleness": SamplingConfig().async_steps,
        "learning_rate": 1e-7,
        "score_centering": False,  # which we do not compute, and which costs 8 more logprobs a token
        "gradient_checkpointing": False,
        "tf32": True,
        "vllm_server_timeout": 300,
        "report_to": "none",
        "save_strategy": "no",
    }


def summarise(logs: list[dict[str, float]], ends: list[float], sampled: list[float]) -> dict[str, Any]:
    """`ends` and `sampled` are read after each step of `logs`, and after the one before them."""
    seconds = ends[-1] - ends[0]
    speeds = {
        "trained_per_second": sum(log["batch/trained_tokens_per_step"] for log in logs) / seconds,
        "sampled_per_second": (sampled[-1] - sampled[0]) / seconds,
    }
    gauges = {name: [log[name] for log in logs if log.get(name) is not None] for name in GAUGES}
    dropped = sum(log.get("sample/dropped_stale_count", 0) for log in logs)
    return {
        # Its queue may fill or drain in the window. The doubt goes in its favour, unless it wasted samples.
        "tokens_per_second": speeds["trained_per_second"] if dropped else max(speeds.values()),
        **speeds,
        "step_seconds": [round(later - earlier, 2) for earlier, later in pairwise(ends)],
        "dropped_samples": dropped,
        "sampled_tokens": [int(later - earlier) for earlier, later in pairwise(sampled)],
        "concurrency_caps": [log.get("rollout/concurrency_cap") for log in logs],
        **{name: fmean(values) for name, values in gauges.items() if values},
    }


def main(name: str, scratch: Path, result: Path, options: dict[str, Any], window: range) -> None:
    async_grpo_trainer.WeightTransferClient = IpcWeightTransfer
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=flash_attention)
    workload, model = WORKLOADS[name], scratch / "model"
    ends: list[float] = []
    sampled: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            sampled.append(sampled_tokens(url))
            ends.append(time.monotonic())

    prompts = (json.loads(line)["prompt"] for line in (scratch / "prompts.jsonl").read_text().splitlines())
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]
    memory_share = options.pop("vllm_gpu_memory_utilization", workload.trl_async_engine_share)
    with vllm_server(model, workload, memory_share) as url:
        # The server cannot flush this process's cached blocks when it needs memory late.
        torch.cuda.set_per_process_memory_fraction(0.96 - memory_share)
        settings = settings_like_ours(workload, options.get("token_budget", ROW_TOKENS))
        settings |= {"max_steps": window.stop, "vllm_server_base_url": url}
        trainer = AsyncGRPOTrainer(
            str(model),
            reward_funcs=random_reward,
            args=AsyncGRPOConfig(str(scratch / "trl"), **settings | options),
            train_dataset=Dataset.from_list(rows),
            callbacks=[Clock()],
        )
        trainer.train()
        logs = trainer.state.log_history[window.start : window.stop]
        figures = summarise(logs, ends[window.start - 1 :], sampled[window.start - 1 :])
        result.write_text(json.dumps(figures))


if __name__ == "__main__":
    timed = range(int(sys.argv[5]), int(sys.argv[6]))
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]), timed)
