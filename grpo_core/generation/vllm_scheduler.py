"""vLLM's scheduler, with less Python for each token.

It runs on one core, once for every sample at every step. With hundreds of samples and a small model that
takes longer than the GPU's work, and the GPU waits.
"""

import math
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

# An array of 256 bytes travels as a frame of its own, and vLLM 0.26 may overwrite a message of several frames
# while it is being sent. Unpacking whole samples would also block the other process's event loop for seconds.
HELD_TOKENS = 32


def build(vllm_config: Any, **options: Any) -> Scheduler:
    """vLLM takes this for a class. Only by now has it decided whether to schedule ahead of the GPU."""
    kind = LeanAsyncScheduler if vllm_config.scheduler_config.async_scheduling else LeanScheduler
    return kind(vllm_config=vllm_config, **options)


class LeanScheduler(Scheduler):
    """Sends a sample's logprobs many at a time, in place of three arrays for each token."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._held: dict[str, tuple[Request, list[float]]] = {}
        self._streamed: set[str] = set()
        specs = [group.kv_cache_spec for group in self.kv_cache_config.kv_cache_groups]
        if all(isinstance(spec, AttentionSpec) for spec in specs):
            _work_only_between_blocks(self.kv_cache_manager, math.gcd(*(spec.block_size for spec in specs)))

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        parameters = request.sampling_params
        assert parameters is not None
        # Stop strings are found in the other process, which then ends the sample with what it has been sent.
        if parameters.logprobs == 0 and not parameters.stop:
            self._held[request.request_id] = (request, [])
        elif parameters.logprobs is not None:
            self._streamed.add(request.request_id)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, Any]:
        logprobs, model_runner_output.logprobs = model_runner_output.logprobs, None
        replies = super().update_from_output(scheduler_output, model_runner_output)
        if logprobs is not None:
            for reply in replies.values():
                self._add_logprobs(reply.outputs, logprobs, model_runner_output.req_id_to_index)
        for request_id in scheduler_output.finished_req_ids:  # aborted ones too
            self._held.pop(request_id, None)
            self._streamed.discard(request_id)
        return replies

    def _add_logprobs(self, outputs: list[Any], logprobs: LogprobsLists, rows: dict[str, int]) -> None:
        """Without speculative decoding, a step has one row of logprobs for each sample."""
        sampled = logprobs.logprobs[:, 0].tolist()
        for output in outputs:
            if not output.new_token_ids:
                continue
            request_id = output.request_id
            if held := self._held.get(request_id):
                request, values = held
                values.append(sampled[rows[request_id]])
                if len(values) == HELD_TOKENS or output.finish_reason is not None:
                    tokens_T1 = np.array(request.output_token_ids[-len(values) :], np.int32)[:, None]
                    values_T1 = np.array(values, np.float32)[:, None]
                    ranks_T = np.zeros(len(values), np.int32)  # nothing reads them
                    output.new_logprobs = LogprobsLists(tokens_T1, values_T1, ranks_T)
                    values.clear()
            elif request_id in self._streamed:
                output.new_logprobs = logprobs.slice_request(rows[request_id], 1)


class LeanAsyncScheduler(LeanScheduler, AsyncScheduler):
    pass


def _work_only_between_blocks(cache: Any, block_tokens: int) -> None:
    """A token inside a block needs no new block, and completes none that another request could reuse."""
    allocate, publish, nothing = cache.allocate_slots, cache.cache_blocks, cache.empty_kv_cache_blocks
    running = RequestStatus.RUNNING

    def allocate_slots(request: Request, tokens: int, **options: Any) -> Any:
        if tokens == 1 and request.num_computed_tokens % block_tokens and request.status == running:
            return nothing
        return allocate(request, tokens, **options)

    def cache_blocks(request: Request, computed_tokens: int) -> None:
        if not computed_tokens % block_tokens:
            publish(request, computed_tokens)

    cache.allocate_slots, cache.cache_blocks = allocate_slots, cache_blocks
