"""What some losses need of the head besides the targets' logprobs, again without holding all logits.

T counts tokens, D the model's width, V the vocabulary and K a teacher's tokens at one position.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

from grpo_core.learner.head import own_words, token_logprobs
from grpo_core.learner.packing import PackedRow

Extra = Callable[[Tensor, Tensor, PackedRow, Tensor], Tensor]
"""From the hidden states, the head's weight, the row and the targets' logprobs, to a value a token."""


@torch.no_grad()
def log_sum_of_squares(hidden_TD: Tensor, weight_VD: Tensor, row: PackedRow, logprobs_T: Tensor) -> Tensor:
    """log(sum of p²). At temperature 1/2 a token's probability is its p² over that sum."""
    return 2 * logprobs_T - token_logprobs(hidden_TD, weight_VD, row.targets_T, 0.5)[0]


def teacher_lead(hidden_TD: Tensor, weight_VD: Tensor, row: PackedRow, logprobs_T: Tensor) -> Tensor:
    """The teacher's mean of our logprobs, less the target's logprob.

    Logprobs differ as logits do, and logits are linear in the head's rows, so this takes one dot product.
    """
    words_TK = torch.cat((row.teacher_tokens_TK, row.targets_T[:, None]), dim=1)
    shares_TK = torch.cat((row.teacher_probs_TK, -row.teacher_probs_TK.sum(dim=1, keepdim=True)), dim=1)
    weight_VD, first, group = own_words(weight_VD)
    own_TK = (words_TK - first).clamp(0, len(weight_VD) - 1)
    shares_TK = (shares_TK * (own_TK == words_TK - first)).to(weight_VD.dtype)
    direction_TD = embedding_bag(own_TK, weight_VD, mode="sum", per_sample_weights=shares_TK)
    lead_T = (hidden_TD.float() * direction_TD.float()).sum(dim=1)
    if group is None:
        return lead_T
    whole_T = lead_T.detach().clone()
    dist.all_reduce(whole_T, group=group)
    return lead_T + (whole_T - lead_T.detach())
