"""Kills or freezes random processes of its own runs, and then audits what they stored.

    python benchmarks/chaos.py --faults 100 --seed 0

It helps a run only by giving the same command again. A frozen driver is woken once its successor has
stored a step; no other process is ever woken. The seed fixes the choices, but not the runs' timing.
"""

import argparse
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.audit import Audit
from support.running import s3_bucket, write_recipe

PROMPTS, GROUP_SIZE, HORIZON = 200, 8, 6
STALL_SECONDS = 600
LIMITS = {"heartbeat_timeout": 15, "task_timeout": 180, "resource_timeout": 120}
LAYOUTS: list[dict[str, Any]] = [
    {"async_steps": 2, "vllm_num_engines": 2, "num_learners_per_node": [2]},
    {"async_steps": 2, "vllm_num_engines": 2, "active_sampling": True, "on_s3": True},
    {"async_steps": 0, "active_sampling": True},
    {"async_steps": 1, "inflight_updates": False, "num_learners_per_node": [2], "on_s3": True},
]
ROLES = {
    "grpo_flows.cli": "driver",
    "grpo_flows.server.app": "Prefect server",
    "output_filter.py": "output filter",
    "janitor.py": "janitor",
    "LearnerActor": "learner",
    "EngineActor": "engine",
    "SamplerActor": "sampler",
    "ScorerActor": "scorer",
    "resource_tracker": "resource tracker",
    "multiprocessing": "reward worker",
    "gcs_server": "Ray head",
    "raylet/raylet": "raylet",
}


def role_of(process: psutil.Process) -> str:
    title = " ".join(process.cmdline()[:4])
    return next((role for sign, role in ROLES.items() if sign in title), "other part of Ray")


class Trial:
    """One run, from its first start to its finished model."""

    def __init__(self, recipe: str, audit: Audit, log: Path, bystanders: set[psutil.Process]) -> None:
        self._command = [sys.executable, "-m", "grpo_flows.cli", "train", recipe]
        self.audit, self._log, self._bystanders = audit, log, bystanders
        self.starts, self._drivers = 0, list[subprocess.Popen]()
        self._frozen: list[tuple[subprocess.Popen, int]] = []  # drivers, and the step that will wake each
        self._start()

    @property
    def is_finished(self) -> bool:
        return self._drivers[-1].poll() == 0

    def processes(self) -> list[psutil.Process]:
        alive = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process not in self._bystanders and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def strike(self, rng: random.Random) -> tuple[str, str] | None:
        with suppress(psutil.Error, IndexError):
            victim = rng.choice([one for one in self.processes() if one.status() != psutil.STATUS_STOPPED])
            role, fault = role_of(victim), rng.choice([signal.SIGKILL, signal.SIGSTOP])
            victim.send_signal(fault)
            self.note(f"{fault.name} to the {role} ({victim.pid})")
            if fault == signal.SIGSTOP and (driver := {d.pid: d for d in self._drivers}.get(victim.pid)):
                self._frozen.append((driver, self.audit.look() + HORIZON))
                if driver is self._drivers[-1]:
                    self._start()
            return role, fault.name
        return None

    def run_until(self, condition: Callable[[], bool]) -> None:
        stored, deadline = self.audit.look(), time.monotonic() + STALL_SECONDS
        while not (condition() or self.is_finished):
            if self._drivers[-1].poll() is not None:
                self._start()
            if self.audit.look() > stored:
                stored, deadline = self.audit.look(), time.monotonic() + STALL_SECONDS
            if time.monotonic() > deadline:
                raise TimeoutError(f"no step was stored for {STALL_SECONDS} s")
            self._wake(stored)
            time.sleep(0.1)

    def leftovers(self) -> list[str]:
        self._wake(sys.maxsize)
        deadline = time.monotonic() + 90  # for a woken driver to find that it has lost the run
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.5)
        return [f"{process.pid} ({' '.join(process.cmdline())[:80]}) is left" for process in self.processes()]

    def note(self, event: str) -> None:
        with self._log.open("a") as log:
            print(f"### {time.strftime('%X')} after {len(self.audit.seen)} steps: {event}", file=log)

    def _wake(self, stored: int) -> None:
        for driver in [driver for driver, step in self._frozen if step <= stored]:
            self.note(f"waking the driver {driver.pid}")
            driver.send_signal(signal.SIGCONT)
        self._frozen = [(driver, step) for driver, step in self._frozen if step > stored]

    def _start(self) -> None:
        self.starts += 1
        self.note(f"start {self.starts}")
        with self._log.open("a") as log:
            self._drivers.append(subprocess.Popen(self._command, stdout=log, stderr=log))


def run_trial(trial: Trial, rng: random.Random, most: int) -> list[tuple[str, str]]:
    faults: list[tuple[str, str]] = []
    while len(faults) < most:
        if rng.random() < 0.8:  # or else it lands in whatever recovery is under way
            goal = trial.audit.look() + rng.randint(3, 8)
            trial.run_until(lambda goal=goal: trial.audit.look() >= goal)
            moment = time.monotonic() + rng.uniform(0, 1)
        else:
            moment = time.monotonic() + rng.uniform(0, 20)
        trial.run_until(lambda moment=moment: time.monotonic() > moment)
        if trial.is_finished:
            break
        faults += filter(None, [trial.strike(rng)])
    trial.run_until(lambda: False)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--steps", type=int, default=200, help="in each run; runs follow until all faults land"
    )
    parser.add_argument("--scratch", type=Path, help="keeps the runs and their logs here")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: orphans stay our descendants
    scratch = options.scratch or Path(tempfile.mkdtemp(prefix="chaos-"))
    model = tiny.save(tiny.model("llama", head_scale=0.3), scratch / "model")
    rng, faults, problems = random.Random(options.seed), Counter[tuple[str, str]](), list[str]()
    runs = starts = on_s3 = 0
    with s3_bucket() as (bucket, environment):
        os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
        bystanders = set(psutil.Process().children(recursive=True))
        while faults.total() < options.faults and not problems:
            layout = dict(LAYOUTS[(options.seed + runs) % len(LAYOUTS)])
            (folder := scratch / str(runs)).mkdir()
            place = f"{bucket}/{runs}" if layout.pop("on_s3", False) else str(folder)
            audit = Audit(f"{place}/run", folder)
            settings = LIMITS | layout | {"output_dir": place, "total_episodes": options.steps * 32}
            settings |= {
                "reward_functions": [str(audit.reward_file)],
                "verifier": None,
                "learning_rate": 1e-4,
            }
            settings |= {"checkpoint_state_freq": 5, "save_freq": 50, "num_reward_workers": 1}
            trial = Trial(write_recipe(folder, model, PROMPTS, **settings), audit, folder / "log", bystanders)
            try:
                landed = run_trial(trial, rng, options.faults - faults.total())
                problems += trial.leftovers() + audit.problems(options.steps, PROMPTS, GROUP_SIZE, HORIZON)
            finally:
                for process in trial.processes():
                    with suppress(psutil.Error):
                        process.kill()
            faults.update(landed)
            runs, starts, on_s3 = runs + 1, starts + trial.starts, on_s3 + len(landed) * ("://" in place)
            print(f"{place}/run: {len(landed)} faults, {trial.starts} starts", file=sys.stderr, flush=True)
    summary = {"faults": faults.total(), "on S3": on_s3, "runs": runs, "starts": starts, "problems": problems}
    print(json.dumps(summary | {f"{role}, {how}": n for (role, how), n in sorted(faults.items())}, indent=2))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
