from grpo_core.store.folder import export_name
from grpo_tasks.base import run_task
from grpo_tasks.run import Run, Weights


@run_task("export", "{weights.version}")
def export(run: Run, weights: Weights) -> None:
    """Write a Hugging Face model: to `model/` after the last step, and before that to `exports/`."""
    is_final = run.is_final(weights)
    with run.journal.timed("export"):
        run.team.learners.export(weights.version, "model" if is_final else export_name(weights.version))
    if is_final:
        run.setup.mark(model_steps=weights.version)
