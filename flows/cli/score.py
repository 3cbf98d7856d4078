"""`grpo score`: try verifiers and reward functions on a file of responses, with no GPU."""

import asyncio
import itertools
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from grpo_core.common.errors import InputError, RunError
from grpo_core.config import RunConfig
from grpo_core.rewards.composition import compose, describe_errors, total_score
from grpo_core.rewards.metrics import check_budget, cost_of
from grpo_core.rewards.response_file import read_groups
from grpo_core.rewards.sample import TextSample
from grpo_core.rewards.scorer import Scorer, prepare_scoring

_GROUPS_IN_FLIGHT = 64

log = logging.getLogger("grpo")


def run(file: str, config: RunConfig) -> None:
    """Prints one JSON line for each row, in order. The whole file is checked before any of it is scored."""
    groups = read_groups(file, config)
    if not groups:
        raise InputError(f"{file} has no rows to score.")
    datasets = {name for group in groups for name in group[0].datasets or [""]}
    with closing(Scorer(prepare_scoring(config.rewards, datasets, tokenizer_json=""))) as scorer:
        scores = asyncio.run(_print_scores(scorer, groups, config))
    if failed := scores.count(None):
        raise RunError(f"{failed} of {len(scores)} rows could not be scored: see `error` in their lines.")
    log.info(f"Mean score {fmean(scores):.4f}; {scores.count(1)} of {len(scores)} rows scored 1.")


async def _print_scores(scorer: Scorer, groups: Sequence[list[TextSample]], config: RunConfig) -> list[Any]:
    scores, spent = [], 0.0
    # A file holds no record of tool calls.
    rewards = config.rewards.model_copy(update={"only_reward_good_outputs": False})
    for start in range(0, len(groups), _GROUPS_IN_FLIGHT):
        check_budget(spent, config.rewards)
        batch = groups[start : start + _GROUPS_IN_FLIGHT]
        verdicts = await asyncio.gather(*map(scorer.check, batch))
        for sample, checks in zip(itertools.chain(*batch), itertools.chain(*verdicts), strict=True):
            result = compose(rewards, sample, checks)
            spent += cost_of([result])
            line = {
                "dataset": sample.datasets[0] if len(sample.datasets) == 1 else sample.datasets,
                "score": None if result.error else total_score(checks),
                "reward": result.reward,
                "parts": result.parts,
            }
            if result.notes:
                line["notes"] = json.loads(result.notes)
            if errors := describe_errors(checks) or result.error:
                line["error"] = errors
            print(json.dumps(line))
            scores.append(line["score"])
        sys.stdout.flush()
        for warning in scorer.take_warnings():
            log.warning(warning)
    if spent:
        log.info(f"The judges cost ${spent:,.4f}.")
    return scores
