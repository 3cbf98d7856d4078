from grpo_core.store.folder import export_name, set_model_aside
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run, Weights


@run_task("export", "{weights.version}")
def export(run: Run, weights: Weights) -> None:
    """Write a Hugging Face model: to `model/` after the last step, and before that to `exports/`."""
    is_final, folder = run.is_final(weights), run.setup.folder
    name = "model" if is_final else export_name(weights.version)
    with run.metrics.timed("export"):
        if is_final:
            set_model_aside(folder, weights.version)
        if is_final or not folder.storage.exists(f"{name}/config.json"):
            run.workers.learners.export(weights.version, name)
    if is_final:
        folder.update_record(model_steps=weights.version, solved=run.solved)
