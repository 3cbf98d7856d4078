"""A vLLM worker that decodes as many steps as `scheduler.py` asks for, and answers once.

Each step takes the last step's tokens from the device, so the GPU never waits for the scheduler in between.
They are ordinary steps of vLLM's model runner, until one can be repeated. B counts samples and N steps.
"""

from functools import partial
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists
from vllm.v1.worker.gpu.buffer_utils import set_default_max_concurrency
from vllm.v1.worker.gpu_worker import Worker

from grpo_core.common.patching import patched
from grpo_core.engines.vllm.engine import is_multi_step
from grpo_core.engines.vllm.repeated_steps import Draws, Repeater
from grpo_core.engines.vllm.sampler import TwoStageSampler
from grpo_core.engines.vllm.scheduler import DECODE_STEPS


class MultiStep:
    """For mixing into the worker of any device."""

    model_runner: Any
    vllm_config: Any
    _repeater: Repeater | None = None

    def load_model(self, **options: Any) -> None:
        # The GPU reads a step's settings from a ring of host buffers, so each queued step needs its own.
        set_default_max_concurrency(self.vllm_config.max_concurrent_batches * DECODE_STEPS)
        super().load_model(**options)  # type: ignore[misc]
        if is_multi_step(self.vllm_config):
            self.model_runner.sampler = TwoStageSampler(self.model_runner.sampler)

    def compile_or_warm_up_model(self) -> Any:
        """vLLM would compile a kernel for each of its sampler's features, which our requests do not use."""
        with patched(SamplingParams, "for_sampler_warmup", partial(SamplingParams, logprobs=0)):
            times = super().compile_or_warm_up_model()  # type: ignore[misc]
        if is_multi_step(self.vllm_config):
            self._repeater = Repeater(self.model_runner)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._scheduled = scheduler_output
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def sample_tokens(self, grammar_output: Any) -> Any:
        worker: Any = super()
        if self._repeater is None:
            return worker.sample_tokens(grammar_output)
        outputs, left = [], self._scheduled.further_steps
        while True:
            step = self._repeater.repeatable()
            outputs.append(worker.sample_tokens(grammar_output))
            if step or not left:
                break
            worker.execute_model(_further(self._scheduled, len(outputs) - 1))
            left -= 1
        if step and left:
            return _Joined(outputs, self._repeater.repeat(step, left))
        return _Joined(outputs) if len(outputs) > 1 else outputs[0]


class MultiStepWorker(MultiStep, Worker):
    pass


def _further(scheduled: Any, step: int) -> Any:
    """One more token for each of the same samples. They have their blocks already."""
    ids, further = list(scheduled.num_scheduled_tokens), scheduled.make_empty()
    further.num_scheduled_tokens, further.total_num_scheduled_tokens = dict.fromkeys(ids, 1), len(ids)
    running = further.scheduled_cached_reqs
    running.req_ids, running.new_block_ids = ids, [None] * len(ids)
    running.num_computed_tokens = [count + step for count in scheduled.computed_tokens]
    running.num_output_tokens = [step + 1] * len(ids)  # at least; it only tells decoding from prefill
    return further


class _Joined(AsyncModelRunnerOutput):
    def __init__(self, steps: list[AsyncModelRunnerOutput], repeats: Draws | None = None) -> None:
        self._steps, self._repeats = steps, repeats

    def get_output(self) -> Any:
        first, *further = outputs = [step.get_output() for step in self._steps]
        joined = outputs[-1]
        rows = [first.req_id_to_index[request_id] for request_id in joined.req_ids]  # it put prompts last
        draws = [(first.logprobs.logprob_token_ids[rows], first.logprobs.logprobs[rows])]
        draws += [(step.logprobs.logprob_token_ids, step.logprobs.logprobs) for step in further]
        draws += [self._repeats.wait()] if self._repeats else []
        tokens_BN, logprobs_BN = map(np.hstack, zip(*draws, strict=True))
        joined.sampled_token_ids = tokens_BN.tolist()
        joined.logprobs = LogprobsLists(tokens_BN, logprobs_BN, joined.logprobs.sampled_token_ranks)
        return joined
