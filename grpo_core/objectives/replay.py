"""Replay: GRPO's update on the steps that another run has stored, with no engine."""

from collections.abc import Mapping
from statistics import fmean

from tokenizers import Tokenizer

from grpo_core.algorithm.custom import check_custom_code
from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.objectives.base import Metrics, Workers
from grpo_core.objectives.grpo import Grpo
from grpo_core.objectives.inputs import Inputs, open_model, tokenizer_files, unscored_inputs
from grpo_core.store.folder import MODEL_CONFIGS, RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.origin import copy_replayed_step
from grpo_core.store.record import Origin
from grpo_core.tracking.warnings import GAP


class Replay(Grpo):
    generates = reads_data = False

    def __init__(self, config: RunConfig, inputs: Inputs, folder: RunFolder, origin: Origin | None) -> None:
        super().__init__(config, inputs, folder, origin)
        self.needs_engines = False

    @classmethod
    def load_inputs(cls, config: RunConfig, earlier: RunFolder | None, has_begun: bool) -> Inputs:
        """It needs no data, tools or rewards: only a model to which the stored ids mean the same."""
        assert earlier
        custom_code = check_custom_code(config)
        source, tokenizer, _ = open_model(config, trains=True)
        storage = earlier.storage
        names = [name for name in storage.names("tokenizer") if name not in MODEL_CONFIGS and name[0] != "."]
        # These have the template that was used.
        files = {name: storage.read(f"tokenizer/{name}") for name in names}
        if "tokenizer.json" not in files:  # imported traces may have none
            files = tokenizer_files(tokenizer, source, config.data)
        elif Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab() != tokenizer.get_vocab():
            raise InputError(
                f"--model_name_or_path {source.name} has another tokenizer than {earlier.url}, so the stored "
                "tokens would mean something else to it."
            )
        return unscored_inputs(config, source, tokenizer, files, custom_code)

    def load_batch(self, step: int, workers: Workers) -> Metrics:
        assert self.origin
        copy_replayed_step(self.origin, self.folder, self.config, step)
        return {}

    def summary(self, metrics: Mapping[str, float]) -> str:
        return f"{super().summary(metrics)}, logprob gap {metrics.get(GAP, 0):.3f}"

    def conclusion(self) -> str:
        """How far the policy was from the one that sampled the rollouts."""
        assert self.origin
        table = MetricsTable(self.folder.storage)
        rows = [
            row for step in range(self.origin.kept_steps, self.total_steps) if GAP in (row := table.row(step))
        ]
        if not rows:
            return "No replayed step had a sample to train on."
        text = (
            f"The policy's logprobs were {fmean(row[GAP] for row in rows):.4f} a token from the stored ones, "
            f"and {rows[-1][GAP]:.4f} in the last step."
        )
        if corrected := [row for row in rows if "val/rho_weight" in row]:
            clamped, dropped = (
                fmean(row[f"val/rho_{name}"] for row in corrected) for name in ("clipfrac", "drop_frac")
            )
            text += f" The rho correction clamped {clamped:.1%} of tokens, and dropped {dropped:.1%}."
        return text
