"""Checks a run folder from outside, with no code of grpo-flow: what a crash might have lost or harmed."""

import hashlib
import io
import json
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
from safetensors.numpy import load

# Every seventh prompt ties, so that some groups are rejected. The log says when each was scored.
REWARD = """
import time

def reward(samples):
    number = samples[0].row["number"]
    with open({log!r}, "a") as log:
        log.write(f"{{number}} {{time.time()}}\\n")
    if number % 7 == 0:
        return [0] * len(samples)
    return [sample.response.count("7") / 4 + index / 100 for index, sample in enumerate(samples)]
"""


class Audit:
    """Call `look` often while the run goes on, and `problems` once it has finished."""

    def __init__(self, url: str, scratch: Path, **storage_options: str) -> None:
        self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False, **storage_options)
        self._log = scratch / "scored.log"
        self.reward_file = scratch / "logged.py"
        self.reward_file.write_text(REWARD.format(log=str(self._log)))
        self.seen: dict[int, tuple[float, bytes]] = {}
        """By step: when its file was first seen, and its hash."""

    def look(self) -> int:
        """How many steps are stored."""
        while self._fs.exists(path := self._step_path(len(self.seen))):
            self.seen[len(self.seen)] = (time.time(), hashlib.sha256(self._fs.cat_file(path)).digest())
        return len(self.seen)

    def has(self, name: str) -> bool:
        return self._fs.exists(f"{self._root}/{name}")

    def problems(self, steps: int, prompts: int, group_size: int, horizon: int) -> list[str]:
        """`horizon` is the most steps ahead of the log that a prompt can rightly be generated."""
        if self.look() != steps:
            return [f"{len(self.seen)} steps are stored, of {steps}"]
        if damaged := self._damaged_files():
            return damaged
        found, turns = [], Counter[tuple[int, int]]()
        steps_of: dict[int, list[int]] = defaultdict(list)
        for step, (_, digest) in self.seen.items():
            data = self._fs.cat_file(self._step_path(step))
            if hashlib.sha256(data).digest() != digest:
                found.append(f"step {step} was written twice")
            for row in pq.read_table(io.BytesIO(data), columns=["epoch", "columns"]).to_pylist():
                number = json.loads(row["columns"])["number"]
                turns[row["epoch"], number] += 1
                steps_of[number].append(step)

        last_epoch = max(epoch for epoch, _ in turns)
        due = {(epoch, number) for epoch in range(last_epoch) for number in range(prompts)}
        found += [f"prompt {number} was lost in epoch {epoch}" for epoch, number in due - set(turns)]
        found += [f"(epoch, prompt) {turn} has {n} samples" for turn, n in turns.items() if n != group_size]
        for line in self._log.read_text().splitlines():
            number, moment = int(line.split()[0]), float(line.split()[1])
            stored = sum(seen < moment for seen, _ in self.seen.values())
            # `look` sees a step late, so the next turn may seem further ahead than it was.
            is_due = any(stored <= step <= stored + 2 * horizon for step in steps_of[number])
            if not is_due and any(step < stored for step in steps_of[number]):
                found.append(f"prompt {number} was generated again after it was stored, at step {stored}")

        rows = [
            row
            for path in self._fs.glob(f"{self._root}/metrics/*.parquet")
            for row in pq.read_table(io.BytesIO(self._fs.cat_file(path))).to_pylist()
        ]
        if sorted(row["step"] for row in rows if row["lr"] is not None) != list(range(steps)):
            found.append("a step has no metrics, or has them twice")
        return found

    def _damaged_files(self) -> list[str]:
        found = []
        for path in self._fs.find(self._root):
            if "/." in path.removeprefix(self._root):  # hidden, so never read
                continue
            try:
                self._open(path, self._fs.cat_file(path))
            except Exception as error:
                found.append(f"{path} is damaged: {error!r}")
        return found if self.has("model/config.json") else [*found, "there is no final model"]

    def _open(self, path: str, data: bytes) -> None:
        folder, _, name = path.rpartition("/")
        if name.endswith(".parquet"):
            pq.read_table(io.BytesIO(data), page_checksum_verification=True)
        elif name.endswith(".safetensors"):
            load(data)
        elif name == "manifest.json":
            for shard, expected in json.loads(data)["files"].items():
                if zlib.crc32(self._fs.cat_file(f"{folder}/{shard}")) != expected["crc32"]:
                    raise ValueError(f"{shard} has the wrong checksum")
        elif name.endswith(".json"):
            json.loads(data)

    def _step_path(self, step: int) -> str:
        return f"{self._root}/rollouts/{step:06d}.parquet"
