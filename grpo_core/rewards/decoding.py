"""From the tokens of a group to the text that rewards see."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from grpo_core.common.rollouts import Completion, Prompt
from grpo_core.rewards.sample import TextSample
from grpo_core.rewards.tags import keeping_tags, left_open

_CUE_TOKENS = 32


class Decoder:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = keeping_tags(Tokenizer.from_str(tokenizer_json))

    def samples(self, prompt: Prompt, completions: Sequence[Completion]) -> list[TextSample]:
        blank = TextSample("", prompt.datasets, prompt.ground_truths, json.loads(prompt.columns))
        return [
            replace(
                blank,
                response=(response := self._tokenizer.decode(completion.tokens_T.tolist())),
                own_text=self._left_open(
                    completion.follows(prompt), "" if completion.agent else blank.prefill
                )
                + (response if completion.sampled_T.all() else self._own_turns(completion)),
                num_response_tokens=sum(len(segment.tokens_T) for segment in completion.segments),
                response_tokens=[token for one in completion.segments for token in one.tokens_T.tolist()],
                finish_reason=completion.finish_reason,
            )
            for completion in completions
        ]

    def _own_turns(self, completion: Completion) -> str:
        """An answer or a tag in a tool's output is not the policy's."""
        starts = np.flatnonzero(np.diff(completion.sampled_T)) + 1
        are_own = itertools.cycle([bool(completion.sampled_T[0]), not completion.sampled_T[0]])
        return "".join(
            self._tokenizer.decode(tokens_T.tolist()) if is_own else "\n" + self._left_open(tokens_T)
            for tokens_T, is_own in zip(np.split(completion.tokens_T, starts), are_own, strict=False)
        )

    def _left_open(self, tokens_T: np.ndarray, prefill: str = "") -> str:
        cue = self._tokenizer.decode(tokens_T[-_CUE_TOKENS:].tolist(), skip_special_tokens=False)
        return left_open(cue, prefill)
