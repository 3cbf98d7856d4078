"""Every built-in verifier, by the name that a row's `dataset` gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_core.rewards.judges.kinds import KINDS
from grpo_core.rewards.judges.rubrics import read_rubrics
from grpo_core.rewards.tags import after_thinking
from grpo_core.rewards.verifiers import gsm8k, ifeval, maths, prose, symbolic, text
from grpo_core.rewards.verifiers.stated import Reply, accepted_forms
from grpo_core.sandbox.cases import read_runnable_tests


@dataclass(frozen=True)
class Verifier:
    score: Callable[..., float] | None
    """Takes a `Reply` and the parsed ground truth. None if the scorer runs code or asks a judge."""
    read_truth: Callable[[str], Any] = str
    """Raises ValueError for a ground truth that can never be scored. Cheap: it runs on every row at load."""
    warm_up: Callable[[], object] | None = None
    """Loads slow libraries, so that no response is timed out for the wait."""
    counts_tokens: bool = False
    """`score` takes the token count in place of the reply, and the length scale last."""


_read_texts = partial(accepted_forms, lists_numbers=False)  # A puzzle's `[3, 1, 2]` is one answer.
CODE_VERIFIERS = ("code", "code_stdio")
VERIFIERS = {
    "gsm8k": Verifier(gsm8k.gsm8k, gsm8k.read_numbers),
    "math": Verifier(maths.math, maths.read_answers, symbolic.warm_up),
    "strict_math": Verifier(maths.strict_math, maths.read_answers, symbolic.warm_up),
    "ifeval": Verifier(ifeval.share_met, ifeval.read_constraints, prose.warm_up),
    "ifeval_old": Verifier(ifeval.share_met, ifeval.read_old_constraint, prose.warm_up),
    "flan": Verifier(text.flan, _read_texts),
    "string_matcher": Verifier(text.string_matcher, _read_texts),
    "string_f1": Verifier(text.string_f1, accepted_forms),
    "puzzle": Verifier(text.puzzle, _read_texts),
    "re_search": Verifier(text.re_search, accepted_forms),
    "re_search_f1": Verifier(text.re_search_f1, accepted_forms),
    "max_length": Verifier(text.max_length, text.read_target, counts_tokens=True),
    "up_to_max_length": Verifier(text.up_to_max_length, text.read_target, counts_tokens=True),
    "passthrough": Verifier(lambda reply, truth: 0.0),
    **{name: Verifier(None, partial(read_runnable_tests, name)) for name in CODE_VERIFIERS},
    **{name: Verifier(None, kind.read_truth) for name, kind in KINDS.items()},
    "rubric": Verifier(None, read_rubrics),
}


def verify(
    name: str, response: str, ground_truth: str, num_tokens: int, length_scale: int, is_cut_off: bool = False
) -> float:
    """One verifier's score, before scaling. `Scorer` adds the time limit."""
    verifier = VERIFIERS[name]
    assert verifier.score, f"{name} does not run in a worker"
    truth = verifier.read_truth(ground_truth)
    if verifier.counts_tokens:
        return verifier.score(num_tokens, truth, length_scale)
    return verifier.score(Reply(after_thinking(response), is_cut_off), truth)
