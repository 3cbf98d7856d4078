"""One of vLLM's schedulers, driven as its engine would, with made-up samples in place of a model."""

import random
import time
import zlib
from collections import deque

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec, SlidingWindowSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, VOCABULARY = 16, 100_000


def vllm_config(model_folder, max_length):
    limits = {"max_num_seqs": 512, "max_num_batched_tokens": 8192, "is_encoder_decoder": False}
    config = VllmConfig(
        model_config=ModelConfig(model_folder, max_model_len=max_length, skip_tokenizer_init=True),
        scheduler_config=SchedulerConfig(max_model_len=max_length, **limits),
        device_config=DeviceConfig("cpu"),
    )
    config.cache_config.block_size, config.cache_config.enable_prefix_caching = BLOCK, True
    register_all_kvcache_specs(config)
    init_none_hash(sha256)
    return config


def token_at(request_id, position):
    return zlib.crc32(f"{request_id} {position}".encode()) % VOCABULARY


class Driver:
    """A token's logprob is minus its id. `seconds` counts the scheduler's and the encoder's CPU time."""

    def __init__(self, kind, config, blocks, window=None, step_tokens=8192, steps=None):
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
        specs = [FullAttentionSpec(**shape)]
        if window:
            specs.append(SlidingWindowSpec(**shape, sliding_window=window))
        config.cache_config.num_gpu_blocks = blocks
        config.scheduler_config.max_num_scheduled_tokens = step_tokens
        config.scheduler_config.async_scheduling = self._ahead = issubclass(kind, AsyncScheduler)
        self.scheduler = kind(
            *([steps] if steps else []),
            vllm_config=config,
            kv_cache_config=KVCacheConfig(blocks, [], [KVCacheGroupSpec([""], spec) for spec in specs]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            hash_block_size=BLOCK,
        )
        self.seconds = 0.0
        self._encoder, self._on_the_gpu, self._rng = MsgpackEncoder(), deque(), random.Random(0)

    def add(self, request_id, prompt, **settings):
        parameters = SamplingParams(logprobs=0, ignore_eos=True, **settings)
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.scheduler.add_request(Request(request_id, prompt, parameters, None, block_hasher=hasher))

    def step(self):
        """What was scheduled, and the outputs that were sent."""
        started = time.thread_time()
        scheduled = self.scheduler.schedule()
        self.seconds += time.thread_time() - started
        self._on_the_gpu.append(
            (
                scheduled,
                self._sample(
                    list(scheduled.num_scheduled_tokens), 1 + getattr(scheduled, "further_steps", 0)
                ),
            )
        )
        if len(self._on_the_gpu) <= self._ahead:
            return scheduled, []
        started = time.thread_time()
        replies = self.scheduler.update_from_output(*self._on_the_gpu.popleft()).values()
        for reply in replies:
            self._encoder.encode(reply)
        self.seconds += time.thread_time() - started
        return scheduled, [output for reply in replies for output in reply.outputs]

    def _sample(self, ids, steps):
        self._rng.shuffle(ids)  # a model runner orders its rows as it likes
        requests = [self.scheduler.requests[request_id] for request_id in ids]
        tokens = [
            token_at(r.request_id, r.num_computed_tokens + n) for r in requests for n in range(1 - steps, 1)
        ]
        tokens = np.array(tokens, np.int64).reshape(len(ids), steps)
        return ModelRunnerOutput(
            req_ids=ids,
            req_id_to_index={request_id: row for row, request_id in enumerate(ids)},
            sampled_token_ids=[
                [] if request.is_prefill_chunk else own
                for request, own in zip(requests, tokens.tolist(), strict=True)
            ],
            logprobs=LogprobsLists(tokens, -tokens.astype(np.float32), tokens[:, 0]),
            prompt_logprobs_dict={},
        )
