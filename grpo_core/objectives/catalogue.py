"""Which objective a run has."""

from grpo_core.config import RunConfig
from grpo_core.objectives.base import Objective
from grpo_core.objectives.distill import Distill
from grpo_core.objectives.dpo import Dpo
from grpo_core.objectives.grpo import Evaluation, Grpo
from grpo_core.objectives.replay import Replay
from grpo_core.objectives.sft import Sft
from grpo_core.store.record import Origin

_BY_NAME: dict[str, type[Objective]] = {
    "grpo": Grpo,
    "sft": Sft,
    "dpo": Dpo,
    "distill": Distill,
    "eval": Evaluation,
}


def objective_class(config: RunConfig, origin: Origin | None = None) -> type[Objective]:
    return Replay if origin and origin.replay else _BY_NAME[config.objective.name]
