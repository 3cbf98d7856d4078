"""A 4-bit base, and an adapter that goes on training, give two ranks the gradient of one."""

import pickle
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from support import adapting, architectures, learning

from grpo_core.learner.conversion import gather_adapters
from grpo_core.learner.learner import join_ranks
from grpo_core.weights.process_groups import host_store

pytestmark = [pytest.mark.slow, pytest.mark.long]

TIMEOUT = timedelta(minutes=2)
# What is learnt, and how it is laid out.
CASES = [
    ({"load_in_4bit": True}, {}),
    ({"load_in_4bit": True, "learner_backend": "transformers"}, {}),
    ({"load_in_4bit": True}, {"sequence_parallel_size": 2}),
    ({}, {"tensor_parallel_size": 2}),
]


def outcome(folder, rank, **settings):
    state = adapting.learner(f"{folder}/adapter", f"{folder}/run-{rank}", steps=1, **settings).state
    sent = dict(gather_adapters(state.policy, torch.float32))
    return learning.weights(state.policy), sent, learning.gradient(state, adapting.SAMPLES)[0]


def rank_main(rank, address, folder):
    torch.set_num_threads(1)
    join_ranks(address, rank, 2, learning.CPU, TIMEOUT)
    results = [
        outcome(folder, rank, num_learners_per_node=[2], **learnt, **layout) for learnt, layout in CASES
    ]
    Path(folder, f"results-{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def test_two_ranks_give_the_weights_adapters_and_gradient_of_one(model_folder, one_rank, tmp_path):
    lora = LoraConfig(r=3, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(architectures.load(model_folder("qwen3")), lora).save_pretrained(tmp_path / "adapter")
    _store, address = host_store("127.0.0.1", TIMEOUT)

    torch.multiprocessing.spawn(rank_main, (address, str(tmp_path)), 2)

    for (learnt, _), results in zip(CASES, pickle.loads((tmp_path / "results-0").read_bytes()), strict=True):
        for got, expected in zip(results, outcome(tmp_path, 0, **learnt), strict=True):
            assert learning.relative_error(got, expected) < 1e-3
