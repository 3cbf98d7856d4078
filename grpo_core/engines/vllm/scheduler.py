"""vLLM's scheduler, with less Python for each token.

It runs on one core, once for every sample at every step. With hundreds of samples and a small model that
takes longer than the GPU's work, and the GPU waits.
"""

import math
from collections import deque
from time import monotonic
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request

from grpo_core.common.patching import patched
from grpo_core.engines.vllm.engine import is_multi_step

# The most in a round. A sample that ends is decoded for 1.5 rounds more, on average, before the worker hears
# of it, so a round has as few as a quarter of these if they take long enough to hide the scheduler's Python.
DECODE_STEPS = 16
ROUND_SECONDS, SAMPLE_SECONDS = 0.02, 1.5e-4  # at least, and for each sample: over twice that Python
LONGEST_GAP = 0.25  # seconds between rounds that count towards their pace, as the rest may be a pause
# A step that reads prompts has no CUDA graph, and costs as much Python as a round. So where Python is the
# limit, new samples join a batch that is so full only once in so many steps.
NEARLY_FULL, STEPS_BETWEEN_PROMPTS = 7 / 8, 32
# An array of 256 bytes travels as a frame of its own, and vLLM 0.26 may overwrite a message of several frames
# while it is being sent. Unpacking whole samples would also block the other process's event loop for seconds.
HELD_TOKENS = 32


def build(vllm_config: Any, **options: Any) -> Scheduler:
    """vLLM takes this for a class. Only by now has it decided whether to schedule ahead of the GPU."""
    kind = LeanAsyncScheduler if vllm_config.scheduler_config.async_scheduling else LeanScheduler
    return kind(DECODE_STEPS if is_multi_step(vllm_config) else 1, vllm_config=vllm_config, **options)


class LeanScheduler(Scheduler):
    """Schedules several decode steps at once, and sends a sample's logprobs many at a time.

    `multi_step.py` is the worker's half. Its logprobs have a row for each sample and a column for each
    step.
    """

    def __init__(self, most_steps: int, **options: Any) -> None:
        super().__init__(**options)
        self._most_steps = most_steps
        self._last_began, self._last_steps, self._steps_since_prompts = -math.inf, 1, 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=4)  # rounds: their seconds and steps
        self._held: dict[str, tuple[Request, list[float]]] = {}
        self._streamed: set[str] = set()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        parameters = request.sampling_params
        assert parameters is not None
        # Stop strings are found in the other process, which then ends the sample with what it has been sent.
        if parameters.logprobs == 0 and not parameters.stop:
            self._held[request.request_id] = (request, [])
        elif parameters.logprobs is not None:
            self._streamed.add(request.request_id)

    def schedule(self, *args: Any, **options: Any) -> Any:
        """The first step is vLLM's own, and may read prompts. The `further_steps` only decode."""
        steps = self._steps_of_a_round()
        self.num_lookahead_tokens = steps - 1  # the cache keeps room for these beyond each sample's end
        state = PauseState.PAUSED_NEW if self._prompts_wait(steps) else self.pause_state
        with patched(self, "_pause_state", state):
            scheduled = super().schedule(*args, **options)
        requests = [self.requests[request_id] for request_id in scheduled.num_scheduled_tokens]
        scheduled.further_steps = further = self._further_steps(requests)
        self._last_steps = 1 + further
        if scheduled.scheduled_new_reqs:
            self._steps_since_prompts = 0
        self._steps_since_prompts += self._last_steps
        if further:
            scheduled.computed_tokens = [request.num_computed_tokens for request in requests]
            is_ahead = isinstance(self, AsyncScheduler)
            for request in requests:
                request.num_computed_tokens += further
                request.num_in_flight_tokens += further
                request.num_output_placeholders += further * is_ahead
        return scheduled

    def _steps_of_a_round(self) -> int:
        """From the pace of several rounds, since the GPU runs one behind."""
        began, self._last_began = self._last_began, monotonic()
        self._recent.append((min(self._last_began - began, LONGEST_GAP), self._last_steps))
        seconds, steps = map(sum, zip(*self._recent, strict=True))
        step_seconds = max(seconds, 1e-6) / steps
        enough = max(ROUND_SECONDS, SAMPLE_SECONDS * len(self.running)) / step_seconds
        return min(math.ceil(max(enough, self._most_steps / 4)), self._most_steps)

    def _prompts_wait(self, steps: int) -> bool:
        return (
            self.pause_state == PauseState.UNPAUSED
            and min(steps, self._last_steps) > math.ceil(self._most_steps / 2)
            and len(self.running) > NEARLY_FULL * self.max_num_running_reqs
            and self._steps_since_prompts < STEPS_BETWEEN_PROMPTS
        )

    def _further_steps(self, requests: list[Request]) -> int:
        """None unless every sample has read its prompt, and can stop only at a token or at its length."""
        further = self.num_lookahead_tokens if requests else 0
        for request in requests:
            if request.is_prefill_chunk or request.request_id not in self._held:
                return 0
            longest = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
            further = min(further, longest - request.num_computed_tokens - 1)
        return max(further, 0)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, Any]:
        if further := scheduler_output.further_steps:
            counts = scheduler_output.num_scheduled_tokens
            scheduler_output.num_scheduled_tokens = {name: count + further for name, count in counts.items()}
        logprobs, model_runner_output.logprobs = model_runner_output.logprobs, None
        replies = super().update_from_output(scheduler_output, model_runner_output)
        if logprobs is not None:
            for reply in replies.values():
                self._add_logprobs(reply.outputs, logprobs, model_runner_output.req_id_to_index)
        for request_id in scheduler_output.finished_req_ids:  # aborted ones too
            self._held.pop(request_id, None)
            self._streamed.discard(request_id)
        return replies

    def _update_request_with_output(
        self, request: Request, tokens: list[int], *args: Any, **options: Any
    ) -> Any:
        """vLLM would look for a stop after each token. A round never passes a sample's length."""
        if len(tokens) == 1 or not request.sampling_params.all_stop_token_ids.isdisjoint(tokens):
            return super()._update_request_with_output(request, tokens, *args, **options)
        request.append_output_token_ids(tokens[:-1])
        return tokens, super()._update_request_with_output(request, tokens[-1:], *args, **options)[1]

    def _add_logprobs(self, outputs: list[Any], logprobs: LogprobsLists, rows: dict[str, int]) -> None:
        sampled = logprobs.logprobs.tolist()
        for output in outputs:
            if not output.new_token_ids:
                continue
            request_id = output.request_id
            if held := self._held.get(request_id):
                request, values = held
                values += sampled[rows[request_id]][: len(output.new_token_ids)]
                if len(values) >= HELD_TOKENS or output.finish_reason is not None:
                    tokens_T1 = np.array(request.output_token_ids[-len(values) :], np.int32)[:, None]
                    values_T1 = np.array(values, np.float32)[:, None]
                    ranks_T = np.zeros(len(values), np.int32)  # nothing reads them
                    output.new_logprobs = LogprobsLists(tokens_T1, values_T1, ranks_T)
                    values.clear()
            elif request_id in self._streamed:
                output.new_logprobs = logprobs.slice_request(rows[request_id], 1)


class LeanAsyncScheduler(AsyncScheduler, LeanScheduler):
    pass
