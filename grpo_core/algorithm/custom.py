"""A user's own loss and advantage: loading them, and a trial on made-up numbers before a GPU is taken."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from grpo_core.algorithm.advantages import GroupRewards, custom_advantages
from grpo_core.common.errors import InputError, RunError
from grpo_core.common.user_code import CodeReference, UserCode, find_code, loading
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_url
from grpo_core.store.code import read_copy


def load_custom(setting: str, reference: str, run_url: str | None = None) -> tuple[Callable, UserCode]:
    """A bare file's function is `loss` for `custom_loss`, and `advantage` for `custom_advantage`."""
    parsed = CodeReference.parse(reference, default=setting.removeprefix("custom_"))
    with loading(setting, reference):
        code = read_copy(parsed, run_url) or find_code(parsed)
        return code.load(), code


@cache
def custom_function(setting: str, reference: str, run_url: str | None = None) -> Callable:
    """Imported once in a process."""
    return load_custom(setting, reference, run_url)[0]


def check_custom_code(config: RunConfig) -> dict[str, UserCode]:
    """The code that each setting names. Raises InputError."""
    trials = {
        "custom_advantage": partial(_try_advantage, size=config.sampling.num_samples_per_prompt_rollout),
        "custom_loss": partial(_try_loss, has_reference=config.keeps_reference),
    }
    found, settings = {}, config.flat()
    for setting, trial in trials.items():
        if reference := settings[setting]:
            function, found[setting] = load_custom(setting, reference, run_url(config))
            try:
                trial(function)
            except RunError as error:
                raise InputError(f"In a trial of {reference}: {error}") from error
    return found


def _try_advantage(function: Callable, size: int) -> None:
    custom_advantages(function, GroupRewards(np.linspace(0, 1, size), np.arange(size) + 1))


def _try_loss(function: Callable, has_reference: bool) -> None:
    import torch

    from grpo_core.algorithm.loss import LossInputs, custom_objective

    # Two samples. The second has one token, as a response that ends at once does.
    new_T = torch.tensor([-0.5, -2.0, -1.0, -0.7], requires_grad=True)
    old_T = new_T.detach()
    ref_T = old_T - 0.02 if has_reference else None
    advantages_T, sample_T = torch.tensor([1.0, 1.0, 1.0, -1.0]), torch.tensor([0, 0, 0, 1])
    inputs = LossInputs(new_T, old_T, old_T + 0.01, ref_T, advantages_T, sample_T)
    loss = custom_objective(function, inputs, old_T).sum()
    (gradient_T,) = torch.autograd.grad(loss, new_T)
    if not (loss.isfinite() and gradient_T.isfinite().all()):
        raise RunError("--custom_loss gave a loss or a gradient that is not finite.")
    if not gradient_T.any():
        raise RunError("--custom_loss has no gradient: compute it from sample.new_logprobs, with torch.")
