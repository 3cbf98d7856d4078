"""The loss on held-out conversations or pairs."""

import numpy as np

from grpo_core.config import RunConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.run.lessons import in_parts
from grpo_core.run.reference_cache import PAIRS_PER_PART, Logprobs, ReferenceCache
from grpo_core.store.examples import example_samples


def held_out_metrics(
    config: RunConfig, examples: ExampleSet, reference: ReferenceCache | None, logprobs: Logprobs
) -> dict[str, float]:
    """Cross-entropy in SFT, even with a teacher. In DPO the pairs' loss, without WPO's weights."""
    parts = []
    for table in in_parts(examples, PAIRS_PER_PART):
        samples = example_samples(reference.added_to(table) if reference else table)
        known = [(sample.reference_logprob, sample.loss_mask_T.sum()) for sample in samples]
        parts.append(np.column_stack([logprobs(samples), known]))
    sums, references, lengths = np.concatenate(parts).T
    if config.objective == "sft":
        return {"eval/loss": float(-sums.sum() / lengths.sum())}

    import torch  # takes seconds, which a mistake in the settings should not wait for

    from grpo_core.algorithm.preference import preference_losses

    sums_N2, references_N2, lengths_N2 = (torch.tensor(x).view(-1, 2) for x in (sums, references, lengths))
    losses_N, terms = preference_losses(sums_N2, references_N2, lengths_N2, config)
    shown = {"loss": losses_N, "accuracy": terms["rewards/accuracy"], "margin": terms["rewards/margin"]}
    return {f"eval/{name}": values.double().mean().item() for name, values in shown.items()}
