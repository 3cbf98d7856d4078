"""DPO and its variants: a chosen answer gains on a rejected one, relative to the starting model."""

from typing import TYPE_CHECKING

from grpo_core.config import RunConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.objectives.base import Metrics, Workers
from grpo_core.objectives.inputs import Inputs
from grpo_core.objectives.reference_cache import ReferenceCache
from grpo_core.objectives.supervised import Supervised
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import Origin

if TYPE_CHECKING:
    from grpo_core.learner.learner import Update


class Dpo(Supervised):
    def __init__(self, config: RunConfig, inputs: Inputs, folder: RunFolder, origin: Origin | None) -> None:
        super().__init__(config, inputs, folder, origin)
        if config.supervised.loss_type != "simpo":
            model, seed = inputs.source.fingerprint(), config.run.seed
            trained = self.total_steps * config.sizes.samples_per_step
            self.references["train"] = ReferenceCache(folder.storage, inputs.examples, model, seed, trained)
            if held_out := inputs.eval_examples:
                self.references["eval"] = ReferenceCache(folder.storage, held_out, model, seed, len(held_out))

    @classmethod
    def warnings(cls, config: RunConfig, examples: ExampleSet, ends_with_new_token: bool) -> list[str]:
        found, loss_type = (
            super().warnings(config, examples, ends_with_new_token),
            config.supervised.loss_type,
        )
        if loss_type in ("dpo", "wpo") and config.beta > 1:
            found.append(f"beta is {config.beta:g}, but about 0.1 is usual with --loss_type {loss_type}.")
        return found

    @staticmethod
    def update() -> "Update":
        from grpo_core.objectives.dpo_update import UPDATE

        return UPDATE

    def evaluate(self, version: int, workers: Workers) -> Metrics:
        """The pairs' loss, without WPO's weights."""
        import torch

        from grpo_core.algorithm.preference import preference_losses

        logprobs_N2, references_N2, lengths_N2 = (
            torch.tensor(row).view(-1, 2) for row in self._held_out_logprobs(workers)
        )
        losses_N, terms = preference_losses(
            logprobs_N2, references_N2, lengths_N2, self.config.supervised, self.config.beta
        )
        shown = {"loss": losses_N, "accuracy": terms["rewards/accuracy"], "margin": terms["rewards/margin"]}
        return {f"eval/{name}": values.double().mean().item() for name, values in shown.items()}
