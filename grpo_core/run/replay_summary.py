"""How far a replay's policy was from the one that sampled its rollouts."""

from statistics import fmean

from grpo_core.run.setup import RunSetup
from grpo_core.run.symptoms import GAP
from grpo_core.store.metrics import MetricsTable


def describe_drift(setup: RunSetup) -> str:
    assert setup.origin
    table = MetricsTable(setup.folder.storage)
    rows = [
        row for step in range(setup.origin.kept_steps, setup.total_steps) if GAP in (row := table.row(step))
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
