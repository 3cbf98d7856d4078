"""One call of each reward function and judge before any model is loaded, so that a mistake shows at once."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Prompt
from grpo_core.common.threads import run_coroutine
from grpo_core.rewards.in_workers import WorkerRewards
from grpo_core.rewards.judges.client import JudgeClient
from grpo_core.rewards.outages import ServiceError
from grpo_core.rewards.sample import TextSample
from grpo_core.rewards.scorer import ScorerSpec
from grpo_core.rewards.trl_signature import TrlCall

RESPONSE = "The answer is 1."


def function_failures(spec: ScorerSpec, prompt: Prompt, group_size: int, max_seconds: float) -> list[str]:
    """For warnings only, since a function may fail on this made-up response and on no real one."""
    if not spec.functions:
        return []
    row = json.loads(prompt.columns)
    sample = TextSample(RESPONSE, prompt.datasets, prompt.ground_truths, row)
    sample = replace(sample, response_tokens=range(6), num_response_tokens=6)
    _check_keywords(spec, sample)
    limit = min(spec.config.reward_function_timeout, max_seconds)
    config = spec.config.model_copy(update={"num_reward_workers": 1, "reward_function_timeout": limit})

    async def attempt() -> list[str]:
        failures = []
        with closing(WorkerRewards(config, (), spec.functions, retries=False)) as workers:
            for function in spec.functions:
                samples = [sample] * (group_size if function.per_group else 1)
                first, *_ = await workers.apply(function, samples)
                if first.verdict.timed_out:
                    failures.append(
                        f"The reward {function.name} took over {limit:g} s on the first row. A call that "
                        "takes longer than --reward_function_timeout leaves its sample with no reward."
                    )
                elif error := first.verdict.error:
                    failures.append(
                        f"The reward {function.name} failed on the first row and the response {RESPONSE!r}: "
                        f"{error}. That row has the columns {', '.join(row)}."
                    )
        return failures

    return run_coroutine(attempt())


def _check_keywords(spec: ScorerSpec, sample: TextSample) -> None:
    """A reward in TRL's signature that asks for what the row lacks would fail on any response."""
    offered = TrlCall([sample]).keywords
    for function in spec.functions:
        if missing := [name for name in function.trl_keywords or () if name not in offered]:
            raise InputError(
                f"The reward {function.name} takes {', '.join(missing)}, which the first row does not have. "
                f"It can take {', '.join(offered)}."
            )


def judge_failures(spec: ScorerSpec, max_seconds: float) -> list[str]:
    """Raises InputError for a request that is refused. A judge that is down may yet come up."""
    if not spec.judges:
        return []
    limit = min(spec.config.llm_judge_timeout, max_seconds)

    async def attempt() -> list[str]:
        failures = []
        for setting, model in {model.name: (name, model) for name, model in spec.judges.items()}.values():
            try:
                spec.trial_costs.append(await asyncio.wait_for(JudgeClient(spec.config).probe(model), limit))
            except TimeoutError:
                failures.append(f"--{setting}: a first request got no reply within {limit:g} s.")
            except ServiceError as error:
                if error.is_refusal:
                    raise InputError(f"--{setting}: a first request was refused. {error}") from None
                failures.append(f"--{setting}: a first request failed. {error}")
        return failures

    return run_coroutine(attempt())
