"""Scores groups of completions. `prepare_scoring` runs on the driver; a `Scorer` can live anywhere."""

import asyncio
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Completion, Prompt, Score
from grpo_core.config.lookups import unknown_verifier
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.code import CodeRewards, with_code_ready
from grpo_core.rewards.composition import agent_check, compose, is_rewarded, with_failures_last
from grpo_core.rewards.decoding import Decoder
from grpo_core.rewards.functions import RewardFunction, find_function
from grpo_core.rewards.in_workers import WorkerRewards
from grpo_core.rewards.judges.grading import Judges, find_judges
from grpo_core.rewards.judges.library import JudgeModel
from grpo_core.rewards.sample import Check, TextSample, Verdict
from grpo_core.rewards.verifiers.catalogue import CODE_VERIFIERS, VERIFIERS


@dataclass(frozen=True)
class ScorerSpec:
    """All that a scorer on another machine needs."""

    config: RewardConfig = field(repr=False)
    verifiers: frozenset[str]
    functions: tuple[RewardFunction, ...]
    tokenizer_json: str = field(repr=False)
    judges: Mapping[str, JudgeModel] = field(default_factory=dict)
    trial_costs: list[float] = field(default_factory=list)
    """Dollars for trying each judge at the start. They are stored with the first sample that is scored."""

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each reward function's code, by its name, so that moving a file changes nothing."""
        return {function.name: function.code.sha256 for function in self.functions}


def prepare_scoring(
    config: RewardConfig, datasets: Collection[str], tokenizer_json: str, environment_rewards: bool = False
) -> ScorerSpec:
    """Checks that rows of these `datasets` can be scored.

    The name "" stands for rows with no verifier, which need a reward function or `environment_rewards`.
    """
    problems = []
    verifiers = {config.verifier_for(name) for name in datasets} if config.apply_verifiable_reward else set()
    if unknown := sorted(verifiers - {"", *VERIFIERS}):
        problems += [unknown_verifier(name) for name in unknown]
        problems.append(f"To score such rows another way, pass --remap_verifier {unknown[0]}=VERIFIER")

    functions: dict[str, RewardFunction] = {}
    weights = config.reward_weights or [1.0] * len(config.reward_functions)
    for reference, weight in zip(config.reward_functions, weights, strict=True):
        try:
            function = find_function(reference, weight)
        except InputError as error:
            problems.append(str(error))
            continue
        if function.name in {"verifiable", *verifiers, *functions}:
            problems.append(f"--reward_functions {reference}: a reward is already named {function.name!r}")
        functions[function.name] = function
    if "" in verifiers and not any(weights) and not environment_rewards:
        problems.append(
            "Some rows have no reward: give them a `dataset` column, or pass --verifier NAME, "
            "or --reward_functions with a weight other than 0"
        )
    try:
        config = with_code_ready(config) if verifiers.intersection(CODE_VERIFIERS) else config
        judges = find_judges(config, verifiers)
    except InputError as error:
        problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return ScorerSpec(config, frozenset(verifiers - {""}), tuple(functions.values()), tokenizer_json, judges)


def check_ground_truth(config: RewardConfig, dataset: str, ground_truth: str) -> None:
    """Raises ValueError if its verifier could never match this ground truth."""
    if config.apply_verifiable_reward and (verifier := VERIFIERS.get(config.verifier_for(dataset))):
        verifier.read_truth(ground_truth)


class Scorer:
    """Serves any number of concurrent calls, and never blocks the event loop."""

    def __init__(self, spec: ScorerSpec) -> None:
        self._spec = spec
        self._config = spec.config
        self._workers = WorkerRewards(spec.config, spec.verifiers, spec.functions)
        self._code = CodeRewards(spec.config)
        self._judges = Judges(spec.config, spec.judges)
        self._unscored = 0  # samples
        self._warned: set[tuple[str, str]] = set()
        self._warnings = [
            f"No price is known for the judge {name}, so its cost is not recorded. See --llm_judge_prices."
            for name in sorted({model.name for model in spec.judges.values() if not model.prices})
        ]

    def start_workers(self) -> None:
        """If it needs any, so that they load while the model does."""
        if self._spec.functions or any(VERIFIERS[name].score for name in self._spec.verifiers):
            self._workers.start()

    async def score(
        self,
        prompt: Prompt,
        completions: Sequence[Completion],
        memory: str | None = None,
        evolve: bool = True,
    ) -> list[Score]:
        """The scores of one group. `memory` is what the last scoring of this prompt left.

        Without `evolve`, no model is paid to write rubrics for a memory that will be dropped.
        """
        samples = await asyncio.to_thread(lambda: self._decoder.samples(prompt, completions))
        failed = [bool(one.agent and one.agent.failure) for one in completions]
        wanted = {
            index: samples[index]
            for index, one in enumerate(completions)
            if not (one.error or failed[index]) and is_rewarded(self._config, one.tool_info)
        }
        self._unscored += len(samples)
        try:
            found, evolved = await asyncio.gather(
                self.check([*wanted.values()], memory),
                self._judges.evolve([*wanted.values()] if evolve else [], memory),
            )
        finally:
            self._unscored -= len(samples)
        checks = dict(zip(wanted, found, strict=True))
        for index, one in enumerate(completions):
            if one.agent and (index in wanted or failed[index]):
                checks[index] = [*checks.get(index, []), agent_check(one.agent)]
        pays = any(reward > 0 for one in completions for reward in one.turn_rewards)
        scores = [
            Score(None, error=one.error)
            if one.error
            else compose(self._config, sample, checks.get(index, []), one.turn_rewards, one.tool_info, pays)
            for index, (sample, one) in enumerate(zip(samples, completions, strict=True))
        ]
        scores = with_failures_last(scores, failed)
        if evolved:
            if evolved.error:
                text = f"No new rubrics were written for a prompt, so it keeps its old ones: {evolved.error}"
                self._warn_once("rubric_generation", "error", text)
            cost = {} if evolved.cost is None else {"cost/rubric_generation": evolved.cost}
            scores[0] = replace(scores[0], parts={**scores[0].parts, **cost}, memory=evolved.value)
        if trial_cost := sum(self._spec.trial_costs):
            self._spec.trial_costs.clear()
            scores[0] = replace(scores[0], parts={**scores[0].parts, "cost/first_request": trial_cost})
        return scores

    async def check(self, samples: Sequence[TextSample], memory: str | None = None) -> list[list[Check]]:
        """What every verifier and reward function makes of each sample of one group."""
        if not samples:
            return []
        by_sample, by_function = await asyncio.gather(
            asyncio.gather(*(self._verify(sample, memory) for sample in samples)),
            asyncio.gather(*(self._workers.apply(one, list(samples)) for one in self._spec.functions)),
        )
        checks = [[*verified, *applied] for verified, *applied in zip(by_sample, *by_function, strict=True)]
        for check in itertools.chain(*checks):
            self._warn_of_failure(check)
        return checks

    @property
    def waiting_samples(self) -> int:
        """About how many wait for a free worker, sandbox or judge. A sample may have several calls."""
        backlogs = (self._workers.backlog, self._code.slots, self._judges.slots)
        return max(min(one.waiting, round(self._unscored * one.waiting_share)) for one in backlogs)

    def take_warnings(self) -> list[str]:
        """The first timeout and the first error of each reward. Each is returned only once."""
        warnings, self._warnings = self._warnings, []
        return warnings

    def close(self) -> None:
        self._workers.close()

    def _warn_of_failure(self, check: Check) -> None:
        if check.verdict.error:
            effect = "a sample has no reward" if check.weight else "at weight 0 that changes no reward"
            kind = "timeout" if check.verdict.timed_out else "error"
            text = f"failed, and {effect}: {check.verdict.error}"
        elif check.verdict.timed_out:
            limit = f"--verifier_timeout ({self._config.verifier_timeout:g} s)"
            kind, text = "timeout", f"ran past {limit}, so a sample scored 0"
        else:
            return
        self._warn_once(check.name, kind, f"The reward {check.name} {text}")

    def _warn_once(self, name: str, kind: str, text: str) -> None:
        if (name, kind) not in self._warned:
            self._warned.add((name, kind))
            self._warnings.append(f"{text}. Only its first {kind} is shown.")

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._spec.tokenizer_json)

    async def _verify(self, sample: TextSample, memory: str | None) -> list[Check]:
        if not self._config.apply_verifiable_reward or not sample.datasets:
            return []
        pairs = zip(map(self._config.verifier_for, sample.datasets), sample.ground_truths, strict=True)
        return [Check(name, await self._verdict(name, sample, truth, memory)) for name, truth in pairs]

    async def _verdict(self, name: str, sample: TextSample, truth: str, memory: str | None) -> Verdict:
        try:
            if name in CODE_VERIFIERS:
                return await self._code.verdict(name, sample, truth)
            if name in VERIFIERS and not VERIFIERS[name].score:
                return await self._judges.verdict(name, sample, truth, memory)
        except ValueError as error:  # A ground truth that was not checked at the start.
            return Verdict(error=str(error))
        return await self._workers.verdict(name, sample, truth)
