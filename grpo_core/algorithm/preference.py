"""The preference losses: -log sigmoid(beta h), where h is how far the chosen side is ahead.

N counts pairs. The last axis of size 2 is chosen, then rejected.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from grpo_core.config.objectives import SupervisedConfig


def preference_losses(
    logprobs_N2: Tensor, reference_N2: Tensor, lengths_N2: Tensor, config: SupervisedConfig, beta: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """From each side's summed logprobs: each pair's loss, before WPO's weight, and its metrics."""
    kind = config.loss_type
    gains_N2 = logprobs_N2 if kind == "simpo" else logprobs_N2 - reference_N2
    rewards_N2 = beta * (gains_N2 / lengths_N2 if kind in ("dpo_norm", "simpo") else gains_N2)
    margins_N = rewards_N2[:, 0] - rewards_N2[:, 1]
    wanted = beta * config.gamma_beta_ratio if kind == "simpo" else 0.0
    terms = {
        "rewards/chosen": rewards_N2[:, 0],
        "rewards/rejected": rewards_N2[:, 1],
        "rewards/margin": margins_N,
        "rewards/accuracy": margins_N > 0,
        "logps/chosen": (logprobs_N2 / lengths_N2)[:, 0],
        "logps/rejected": (logprobs_N2 / lengths_N2)[:, 1],
    }
    return -logsigmoid(margins_N - wanted), {name: term.detach() for name, term in terms.items()}


def wpo_weights(logprobs_N2: Tensor, log_squares_N2: Tensor, lengths_N2: Tensor) -> Tensor:
    """How likely the policy is to write each pair (arXiv:2406.11827).

    `log_squares_N2` sums log(sum of p²) over a side's tokens: what a token that it samples would get.
    """
    return ((logprobs_N2 - log_squares_N2) / lengths_N2).sum(dim=1).exp().detach()
