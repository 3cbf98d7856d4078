"""The judges of a run: which model serves which verifier, and the verdicts that they give."""

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from grpo_core.common.errors import InputError
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.judges import rubrics
from grpo_core.rewards.judges.client import Answer, JudgeClient
from grpo_core.rewards.judges.kinds import KINDS, conversation
from grpo_core.rewards.judges.library import JudgeModel, find_model
from grpo_core.rewards.judges.question import read_score
from grpo_core.rewards.sample import TextSample, Verdict
from grpo_core.rewards.tags import without_answer_tags

_GENERAL, _GRADER, _WRITER = "llm_judge_model", "rubric_judge_model", "rubric_generation_model"
_LEAST_PROMPT_TOKENS = 512
_UNKNOWN_CONTEXT = 2**20
"""A model that LiteLLM does not list is sent the whole text, which is cut only if it refuses that."""


def find_judges(config: RewardConfig, verifiers: Collection[str]) -> dict[str, JudgeModel]:
    """The models that these verifiers need, by their setting. Raises InputError if one cannot be called."""
    needed = {
        _GENERAL: any(name in KINDS for name in verifiers),
        _GRADER: "rubric" in verifiers,
        _WRITER: "rubric" in verifiers and config.apply_evolving_rubric_reward,
    }
    return {setting: _find(config, setting) for setting in needed if needed[setting]}


def _find(config: RewardConfig, setting: str) -> JudgeModel:
    name = getattr(config, setting) or os.environ.get(setting.upper()) or "gpt-4.1"
    model = find_model(setting, name, config.llm_judge_max_context_length or _UNKNOWN_CONTEXT)
    if setting == _GENERAL and config.llm_judge_max_context_length:
        model = replace(model, context_length=config.llm_judge_max_context_length)
    if config.llm_judge_prices and name == config.llm_judge_model:
        model = replace(model, prices=(config.llm_judge_prices[0] / 1e6, config.llm_judge_prices[1] / 1e6))
    if config.llm_judge_budget and not model.prices:
        raise InputError(
            f"--llm_judge_budget cannot be kept, as LiteLLM has no price for {name}. "
            f"Pass --llm_judge_model {name} --llm_judge_prices INPUT OUTPUT"
        )
    if model.context_length - config.llm_judge_max_tokens < _LEAST_PROMPT_TOKENS:
        raise InputError(
            f"--llm_judge_max_tokens leaves {name} under {_LEAST_PROMPT_TOKENS} of its "
            f"{model.context_length} tokens for the prompt. Lower it, or raise --llm_judge_max_context_length"
        )
    return model


class Judges:
    def __init__(self, config: RewardConfig, models: Mapping[str, JudgeModel]) -> None:
        self._config = config
        self._models = models
        self._client = JudgeClient(config)
        self.slots = self._client.slots

    async def verdict(self, name: str, sample: TextSample, ground_truth: str, memory: str | None) -> Verdict:
        if not without_answer_tags(sample.answer):  # A judge of safety or refusal might well pay for silence.
            return Verdict(0.0)
        if kind := KINDS.get(name):
            question = kind.question(sample, ground_truth)
            answer = await self._client.ask(self._models[_GENERAL], question, kind.read)
            return Verdict(answer.value or 0.0, error=answer.error, cost=answer.cost)

        query, own = rubrics.read_rubrics(ground_truth)
        query = query or conversation(sample)
        in_force = [rubric for rubric in (*own, *self._active(memory)) if rubric.weight]
        questions = [rubrics.grading_question(query, sample.answer, rubric) for rubric in in_force]
        model, read = self._models[_GRADER], partial(read_score, top=2)
        answers = await asyncio.gather(*(self._client.ask(model, question, read) for question in questions))
        return Verdict(
            rubrics.weighted_score(in_force, [answer.value or 0.0 for answer in answers]),
            error=next((answer.error for answer in answers if answer.error), None),
            cost=sum(answer.cost or 0.0 for answer in answers) if model.prices else None,
        )

    async def evolve(self, samples: Sequence[TextSample], memory: str | None) -> Answer[str] | None:
        """The prompt's next memory: its old one, if the model fails. None if its rubrics do not evolve."""
        if _WRITER not in self._models or not samples:
            return None
        first, most = samples[0], self._config.max_active_rubrics
        truths = dict(zip(map(self._config.verifier_for, first.datasets), first.ground_truths, strict=True))
        if "rubric" not in truths:
            return None
        (query, own), active = rubrics.read_rubrics(truths["rubric"]), self._active(memory)
        query, responses = query or conversation(first), [sample.answer for sample in samples]
        question = rubrics.writing_question(query, responses, [*own, *active], most)
        answer = await self._client.ask(self._models[_WRITER], question, rubrics.read_new_rubrics)
        kept = rubrics.evolved(own, [*(answer.value or []), *active], most)
        return Answer(rubrics.remember(kept), answer.cost, answer.error)

    def _active(self, memory: str | None) -> list[rubrics.Rubric]:
        if not self._config.apply_evolving_rubric_reward:
            return []
        return rubrics.recall(memory)[: self._config.max_active_rubrics]
