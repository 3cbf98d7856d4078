"""Asks judges: a bounded number at once, trying again where that may help, and counting the cost."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from grpo_core.common.slots import Slots
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.judges.library import JudgeModel, count_tokens, load_litellm
from grpo_core.rewards.judges.question import Messages, Question
from grpo_core.rewards.outages import ServiceError, with_back_off

T = TypeVar("T")


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T | None
    cost: float | None
    """Dollars for all attempts, unusable replies included. None if the price is unknown."""
    error: str | None = None


class _NoReply(ServiceError):
    """A request timed out."""


class JudgeClient:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self.slots = Slots(config.llm_judge_max_concurrency)

    async def ask(self, model: JudgeModel, question: Question, read: Callable[[str], T]) -> Answer[T]:
        """`read` gets the reply less its thinking, and raises ValueError if that is unusable."""
        room, cost = model.context_length - self._config.llm_judge_max_tokens, 0.0
        count = functools.partial(count_tokens, model.name)

        async def attempt() -> T:
            nonlocal room, cost
            while (messages := await asyncio.to_thread(question.fitted, room, count)) is not None:
                try:
                    reply = await self._send(model, messages)
                except _NoReply:
                    if model.prices:  # The provider may finish it and bill it, so the most is counted.
                        cost += model.prices[0] * await asyncio.to_thread(count, messages)
                        cost += model.prices[1] * self._config.llm_judge_max_tokens
                    raise
                if reply is not None:
                    cost += _price(model, reply)
                    return _read(model, reply, read)
                room = await asyncio.to_thread(count, messages) * 3 // 4  # Its own tokenizer counted more.
            raise ServiceError(f"the prompt for {model.name} cannot be cut to fit its context", 400)

        # The slot is kept during a pause, so a rate limit slows every request.
        async with self.slots.take():
            try:
                value, error = await with_back_off(attempt), None
            except ServiceError as failure:
                value, error = None, str(failure)
        return Answer(value, cost if model.prices else None, error)

    async def probe(self, model: JudgeModel) -> float:
        """The cost of one request, whose reply is not read. Raises ServiceError."""
        if (reply := await self._send(model, [{"role": "user", "content": "Say OK."}])) is None:
            raise ServiceError(f"--llm_judge_max_tokens leaves {model.name} no room for a prompt", 400)
        return _price(model, reply)

    async def _send(self, model: JudgeModel, messages: Messages) -> Any:
        """None if the model finds the prompt too long."""
        config, litellm = self._config, load_litellm()
        try:
            async with asyncio.timeout(config.llm_judge_timeout):
                return await litellm.acompletion(
                    model=model.name,
                    messages=messages,
                    max_tokens=config.llm_judge_max_tokens,
                    temperature=config.llm_judge_temperature,
                    timeout=config.llm_judge_timeout + 1,
                    max_retries=0,
                    drop_params=True,  # Reasoning models refuse a temperature.
                )
        except litellm.ContextWindowExceededError:
            return None
        except TimeoutError:
            limit = f"--llm_judge_timeout ({config.llm_judge_timeout:g} s)"
            raise _NoReply(f"{model.name} did not answer within {limit}") from None
        except Exception as error:  # LiteLLM's errors share no base class.
            headers = getattr(error, "litellm_response_headers", None)
            raise ServiceError(f"{model.name}: {error}", _status(error), headers) from None


def _status(error: Exception) -> int | None:
    body = getattr(error, "body", None)
    # OpenAI gives an account with no credit a 429 too, which no pause will cure.
    is_unpaid = isinstance(body, dict) and body.get("code") == "insufficient_quota"
    return 402 if is_unpaid else getattr(error, "status_code", None)


def _price(model: JudgeModel, reply: Any) -> float:
    if not model.prices or not (usage := getattr(reply, "usage", None)):
        return 0.0
    return model.prices[0] * (usage.prompt_tokens or 0) + model.prices[1] * (usage.completion_tokens or 0)


def _read(model: JudgeModel, reply: Any, read: Callable[[str], T]) -> T:
    choice = reply.choices[0] if reply.choices else None
    if choice and choice.finish_reason == "length":  # A grade in unfinished thoughts is not the verdict.
        raise ServiceError(f"{model.name} was cut off: raise --llm_judge_max_tokens")
    text = (choice.message.content or "") if choice else ""
    try:
        return read(text.rpartition("</think>")[2])
    except ValueError as error:
        raise ServiceError(f"{model.name} gave {error}: {text[-150:]!r}") from None
