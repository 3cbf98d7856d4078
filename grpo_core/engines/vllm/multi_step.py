"""A vLLM worker that decodes as many steps as `scheduler.py` asks for, and answers once.

Each step is an ordinary one of vLLM's model runner, which takes the last step's tokens from the device. So
the GPU never waits for the scheduler in between. B counts samples and N steps.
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
from grpo_core.engines.vllm.sampler import TwoStageSampler
from grpo_core.engines.vllm.scheduler import DECODE_STEPS


class MultiStep:
    """For mixing into the worker of any device."""

    model_runner: Any
    vllm_config: Any

    def load_model(self, **options: Any) -> None:
        # The GPU reads a step's settings from a ring of host buffers, so each queued step needs its own.
        set_default_max_concurrency(self.vllm_config.max_concurrent_batches * DECODE_STEPS)
        super().load_model(**options)  # type: ignore[misc]
        if is_multi_step(self.vllm_config):
            self.model_runner.sampler = TwoStageSampler(self.model_runner.sampler)

    def compile_or_warm_up_model(self) -> Any:
        """vLLM would compile a kernel for each of its sampler's features, which our requests do not use."""
        with patched(SamplingParams, "for_sampler_warmup", partial(SamplingParams, logprobs=0)):
            return super().compile_or_warm_up_model()  # type: ignore[misc]

    def execute_model(self, scheduler_output: Any) -> Any:
        self._scheduled = scheduler_output
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def sample_tokens(self, grammar_output: Any) -> Any:
        worker: Any = super()
        outputs = [worker.sample_tokens(grammar_output)]
        for step in range(getattr(self._scheduled, "further_steps", 0)):  # vLLM's warm-up has no scheduler
            worker.execute_model(_further(self._scheduled, step))
            outputs.append(worker.sample_tokens(None))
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
    def __init__(self, steps: list[AsyncModelRunnerOutput]) -> None:
        self._steps = steps

    def get_output(self) -> Any:
        first, *further = (step.get_output() for step in self._steps)
        joined = further[-1]
        rows = [first.req_id_to_index[request_id] for request_id in joined.req_ids]  # it put prompts last
        tokens_BN = np.hstack(
            [first.logprobs.logprob_token_ids[rows], *(s.logprobs.logprob_token_ids for s in further)]
        )
        logprobs_BN = np.hstack([first.logprobs.logprobs[rows], *(s.logprobs.logprobs for s in further)])
        joined.sampled_token_ids = tokens_BN.tolist()
        joined.logprobs = LogprobsLists(tokens_BN, logprobs_BN, joined.logprobs.sampled_token_ranks)
        return joined
