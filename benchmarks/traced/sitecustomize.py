"""Records the kernels of each process that holds GPU memory, for as long as a file exists.

kernel_trace.py puts this folder on a run's PYTHONPATH, so Python imports it in every process of the run.
"""

import os
import sys
import threading
import time
from pathlib import Path


def record(folder: Path) -> None:
    while not (folder / "recording").exists():
        time.sleep(0.2)
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized() and torch.cuda.memory_reserved()):
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    role = "learner" if "grpo_core.learner.learner" in sys.modules else "engine"
    unfinished = folder / f"{role}-{os.getpid()}.part"
    unfinished.touch()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        while (folder / "recording").exists():
            time.sleep(0.2)
    # `profiler.events()` would take minutes to build its tree.
    events = profiler.profiler.kineto_results.events()
    events = [event for event in events if event.device_type() == torch.profiler.DeviceType.CUDA]
    columns = {
        "name": [event.name() for event in events],
        "start": [event.start_ns() for event in events],
        "end": [event.end_ns() for event in events],
    }
    pq.write_table(pa.table(columns), unfinished)
    unfinished.rename(unfinished.with_suffix(".parquet"))


if folder := os.environ.get("KERNEL_TRACE_FOLDER"):
    threading.Thread(target=record, args=(Path(folder),), daemon=True).start()
