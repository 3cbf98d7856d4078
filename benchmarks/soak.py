"""Whether a long run slows down or grows: a tiny model, with every process watched.

    python benchmarks/soak.py --steps 2000

It compares the run's last tenth with its third, by when caches and allocators have filled.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import pyarrow.dataset as ds
from chaos import role_of
from support.audit import Audit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.running import grpo, write_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        scratch = Path(name)
        audit = Audit(f"{scratch}/run", scratch)
        settings = {"total_episodes": steps * 32, "async_steps": 2, "learning_rate": 1e-6, "verifier": None}
        settings |= {"reward_functions": [str(audit.reward_file)], "checkpoint_state_freq": 50}
        model = tiny.save(tiny.model("llama", head_scale=0.3), scratch / "model")
        command = grpo("train", write_recipe(scratch, model, 200, **settings), quiet=True)
        readings: list[tuple[int, Counter[str]]] = []  # steps stored, and bytes resident by role
        while command.process.poll() is None:
            resident = Counter[str]()
            for process in command.processes():
                with suppress(psutil.Error):
                    resident[role_of(process)] += process.memory_info().rss
            readings.append((audit.look(), resident))
            time.sleep(3)
        if command.process.returncode:
            sys.exit((scratch / "run/train.log").read_text()[-3000:])
        seconds = ds.dataset(scratch / "run/metrics").to_table()["time/total"].to_pylist()

    tenths = [range(steps * n // 10, steps * (n + 1) // 10) for n in range(10)]
    table = {"seconds a step": [median(seconds[step] for step in tenth) for tenth in tenths]}
    for role in readings[len(readings) // 2][1]:
        table[f"{role}, MiB"] = [
            median([rss[role] / 2**20 for step, rss in readings if step and step in tenth] or [0])
            for tenth in tenths
        ]
    for name, values in table.items():
        print(json.dumps({name: [round(v, 3) for v in values], "ratio": round(values[9] / values[2], 3)}))


if __name__ == "__main__":
    main()
