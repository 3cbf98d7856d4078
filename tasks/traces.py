from grpo_core.analysis import traces
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run


@run_task("save_traces", "{batch.step}")
def save_traces(run: Run, batch: Batch) -> None:
    """Bring open-instruct's trace files up to this step."""
    traces.save_traces(run.config, run.setup.folder, batch.step)
