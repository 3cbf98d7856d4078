"""One round of evaluation: every held-out prompt, under one policy version."""

import asyncio
from collections.abc import Sequence

from grpo_core.algorithm.filters import check_error_share, filter_group
from grpo_core.algorithm.metrics import evaluation_metrics
from grpo_core.common.rollouts import Prompt, Slot
from grpo_core.config import RunConfig
from grpo_core.config.algorithm import FilterConfig
from grpo_core.data.prompt_set import PromptSet
from grpo_core.engines.interface import Request
from grpo_core.rewards.metrics import check_budget
from grpo_core.sampling.producer import GroupProducer
from grpo_core.store.log import Footer, StepLog
from grpo_core.store.schema import to_table


async def evaluate(
    producer: GroupProducer,
    prompts: PromptSet | Sequence[Prompt],
    version: int,
    stop_token_ids: tuple[int, ...],
    config: RunConfig,
    log: StepLog,
) -> dict[str, float]:
    """The caller holds back the next weight update until this returns. A stored round is not run again."""
    if await asyncio.to_thread(log.__contains__, version):
        return (await asyncio.to_thread(log.footer, version)).metrics

    def request(position: int, prompt: Prompt) -> Request:
        return Request(
            prompt.tokens_P,
            samples=config.evaluation.eval_pass_at_k,
            max_tokens=config.sizes.eval_response_length,
            temperature=config.sampling.temperature,
            top_p=config.evaluation.eval_top_p,
            stop_token_ids=stop_token_ids,
            stop_strings=tuple(config.sampling.stop_strings),
            seed=(config.run.seed, version, position, 1),  # the 1 sets it apart from a training seed
            urgent=True,
            with_routing=False,
        )

    check_budget(producer.dollars, config.rewards)
    pending = [producer.start(Slot(0, i), prompt, request(i, prompt)) for i, prompt in enumerate(prompts)]
    try:
        for scored in asyncio.as_completed([group.scored for group in pending]):
            await scored
            if not all(group.scored.done() for group in pending):
                check_budget(producer.dollars, config.rewards)
    finally:
        for group in pending:  # so that no more is spent on a round that will not be stored
            group.scored.cancel()
    groups = [group.scored.result() for group in pending]
    check_error_share(groups, f"the evaluation of policy version {version}", config.filters)
    metrics = evaluation_metrics(groups, config.rewards.full_score)
    unfiltered = [filter_group(group, FilterConfig(filter_zero_std_samples=False)) for group in groups]
    footer = Footer(config.model_dump(mode="json"), metrics)
    await asyncio.to_thread(lambda: log.commit(version, to_table(version, unfiltered, len(prompts)), footer))
    return metrics


def cost_of_evaluations(log: StepLog) -> float:
    """What the judges were paid for the stored rounds, in dollars."""
    return sum(log.footer(version).metrics.get("eval/cost/total", 0.0) for version in log.steps())
