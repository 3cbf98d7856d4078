"""How quickly `grpo view` opens and searches a large run, as timed in Chromium, and how much memory it takes.

    python benchmarks/view.py [--samples 1000000] [--tokenizer MODEL] [--keep DIR]

A million samples need about 2.2 GB of disk. With --keep, the run and the cache stay there for the next time,
which then leaves out what it finds made. The server's CPU time and memory count its searching processes too.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import httpx
import psutil
from playwright.sync_api import Browser, sync_playwright
from synthetic_run import PROMPTS, SAMPLES, add_the_rest, write_run
from tokenizers import Tokenizer

from grpo_core.models.source import ModelSource

SEARCHES = {
    "a phrase": {"q": "the answer is 42"},
    "a phrase, matching case": {"q": "the answer is 43", "match_case": 1},
    "a phrase that no answer has": {"q": "wait, let me reconsider"},
    "a pattern": {"q": r"answer is \d*77$", "is_pattern": 1},
}
_FOLLOW = (
    "url => new Promise((done) => { addEventListener('hashchange', () => done()); location.href = url; })"
)
_PAINT = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_IS_DRAWN = "ready => document.querySelector(`main[aria-busy=false] ${ready}`) !== null"


class Session:
    """One `grpo view`, and one browser window that is signed in to it."""

    def __init__(self, server: psutil.Popen, browser: Browser) -> None:
        self._server, self.peak_bytes = server, 0
        started = time.perf_counter()
        self._url, _, token = server.stdout.readline().strip().partition("#token=")
        print(f"  Until the command prints its link: {time.perf_counter() - started:.2f} s")
        self._api = httpx.Client(base_url=f"{self._url}api", headers={"Authorization": f"Bearer {token}"})
        self._page = browser.new_page(viewport={"width": 1440, "height": 900})
        self._page.add_init_script(f"if (location.host) localStorage.setItem('token', '{token}')")
        self._api.get("/runs", timeout=60).raise_for_status()
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def open(self, label: str, ready: str, afresh: bool = False, **fields: object) -> None:
        """Until `ready` is drawn. `afresh` loads the page too, and otherwise this is a click within it."""
        if afresh:
            self._page.goto("about:blank")
        time.sleep(1)  # for the browser to finish with what came before
        with self._timed(label):
            url = f"{self._url}#{urlencode({'run': 'run'} | fields)}"
            if afresh:
                self._page.goto(url, wait_until="commit")
            else:
                self._page.evaluate(_FOLLOW, url)
            self._page.wait_for_function(_IS_DRAWN, arg=ready, polling=20, timeout=120_000)
            self._page.evaluate(_PAINT)
        if ready == ".result":
            print(f"    {self._page.locator(ready).inner_text()}")

    def build(self, label: str, topic: str, **fields: object) -> None:
        self._page.goto("about:blank")
        with self._timed(label):
            while True:
                done, total = self._api.get(topic, params={"run": "run", **fields}, timeout=120).json()[
                    "read"
                ]
                if done == total:
                    break
                time.sleep(2)

    @contextmanager
    def _timed(self, label: str) -> Iterator[None]:
        wall, cpu, browser = time.perf_counter(), self._cpu_seconds(), self._browser_cpu_seconds()
        yield
        wall, cpu = time.perf_counter() - wall, self._cpu_seconds() - cpu
        browser = max(self._browser_cpu_seconds() - browser, 0)
        print(
            f"  {label}: {wall:.2f} s; CPU {cpu:.2f} s in the server, {browser:.2f} s in Chromium", flush=True
        )

    def _cpu_seconds(self) -> float:
        return sum(self._server.cpu_times()[:4])

    def _browser_cpu_seconds(self) -> float:
        seconds = 0.0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4]) * ("chrom" in process.name())
        return seconds

    def _watch_memory(self) -> None:
        while self._server.poll() is None:
            with suppress(psutil.Error):
                resident = sum(one.memory_info().rss for one in [self._server, *self._server.children()])
                self.peak_bytes = max(self.peak_bytes, resident)
            time.sleep(0.2)


@contextmanager
def session(title: str, folder: Path, browser: Browser) -> Iterator[Session]:
    print(title, flush=True)
    command = [sys.executable, "-m", "grpo_flows.cli", "view", str(folder / "run"), "--port", "0"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield (opened := Session(server, browser))
            print(f"  Peak memory: {opened.peak_bytes / 2**20:,.0f} MiB", flush=True)
        finally:
            for window in browser.contexts:
                window.close()
            server.terminate()


def measure(folder: Path, steps: int, browser: Browser) -> None:
    if not (folder / "cache").exists():
        with session("With an empty cache", folder, browser) as view:
            view.open("The first page, while its curves fill in", "canvas", afresh=True)
            view.open(
                f"Step {steps * 3 // 10 + 1}, meanwhile", "article", page="samples", step=steps * 3 // 10 + 1
            )
            view.build("Reading the rest of the steps", "/summary")
            view.build("Decoding the text", "/matches", q="a", last_step=0)
    size = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file())
    with session(f"Started again, with a cache of {size / 1e6:,.0f} MB", folder, browser) as view:
        view.open("The first page", "canvas", afresh=True)
        for step in (steps * 3 // 10, 0, steps - 1):
            view.open(f"Step {step}", "article", page="samples", step=step)
        view.open(
            f"Step {steps // 2}, from a bookmark", "article", afresh=True, page="samples", step=steps // 2
        )
        for label, fields in SEARCHES.items():
            view.open(f"A search for {label}", ".result", page="samples", **fields)
        view.open("A filter by reward and length", ".result", page="samples", min_reward=1, min_tokens=800)
        view.open("The prompts, by verdict", "article", page="prompts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = (args.keep or Path(scratch)).absolute()
        if not (folder / "run/run.json").exists():
            file = ModelSource(args.tokenizer).folder(weights=False) / "tokenizer.json"
            write_run(str(folder / "run"), args.samples, tokenizer := Tokenizer.from_file(str(file)))
            add_the_rest(str(folder / "run"), tokenizer)
        steps = len(list(folder.glob("run/rollouts/*.parquet")))
        print(f"{steps * PROMPTS * SAMPLES:,} samples in {steps:,} steps, on {os.cpu_count()} cores")
        measure(folder, steps, playwright.chromium.launch(executable_path=shutil.which("chromium")))


if __name__ == "__main__":
    main()
