"""What a run shows in a Jupyter notebook. It needs no widgets, so it also shows in a saved one."""

import html
import logging
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, TextIO, TypeVar

from grpo_core.analysis.artifacts import chart
from grpo_core.analysis.curves import Curve
from grpo_core.config import RunConfig
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.storage import Storage
from grpo_flows.cli.terminal import printable

E = TypeVar("E", bound=BaseException)

REDRAW_SECONDS = 2.0


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def without_traceback(error: E) -> E:
    """IPython then shows only its message, since our frames would tell the user nothing."""
    message = printable(f"{type(error).__name__}: {error}")
    error._render_traceback_ = partial(list, [message])  # type: ignore[attr-defined]
    return error


class Report(str):
    """The path or URL of a report. A notebook shows the page itself."""

    def _repr_html_(self) -> str:
        folder, _, name = self.rpartition("/")
        # Without a base of its own, the page's links would lead to the notebook's address.
        text = Storage(folder).read(name).decode().replace("<head>", '<head><base href="about:srcdoc">', 1)
        page = html.escape(text)
        # The sandbox keeps the page's script away from the notebook's server.
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" title="Report" style="{style}" srcdoc="{page}"></iframe>'


def show_report(run_url: str) -> None:
    from IPython.display import display

    if (storage := Storage(run_url)).exists("report.html"):
        display(Report(storage.url_of("report.html")))


class NotebookDisplay(logging.Handler):
    """Messages are lines of the cell's output. Those with a `progress` attribute redraw a bar and curve."""

    def __init__(self, config: RunConfig, stdout: TextIO, stderr: TextIO) -> None:
        super().__init__()
        self._storage, self._curve = RunFolder.of(config).storage, config.objective.curve
        self._stdout, self._stderr = stdout, stderr
        self._shown: set[str] = set()
        self._training: dict[int, float] = {}
        self._held_out: dict[int, float] = {}
        self._progress: tuple[int, int, str] | None = None
        self._handle: Any = None
        self._drawn_steps, self._drawn_time = 0, -REDRAW_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._progress = progress
            if time.monotonic() - self._drawn_time >= REDRAW_SECONDS:
                self.flush()
        elif (message := printable(record.getMessage())) not in self._shown:
            self._shown.add(message)
            print(
                message, file=self._stderr if record.levelno >= logging.WARNING else self._stdout, flush=True
            )

    def flush(self) -> None:
        from IPython.display import display

        if not self._progress:
            return
        (done, total, status), self._progress = self._progress, None
        line = f"step {done}/{total}  {status}".strip()
        page = f'<progress value="{done}" max="{total}"></progress> {html.escape(line)}'
        with suppress(Exception):  # a picture must not fail the run, as when its storage is away for a while
            page += self._image(done)
        content = {"text/plain": line, "text/html": page}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)
        self._drawn_time = time.monotonic()

    def _image(self, done: int) -> str:
        """From the run's folder, so that the curve of a resumed run starts at its first step."""
        table = MetricsTable(self._storage)
        for step in range(self._drawn_steps, done + 1):
            row = table.row(step)
            if self._curve.training in row:
                self._training[step] = row[self._curve.training]
            if self._curve.held_out in row:
                self._held_out[step] = row[self._curve.held_out]
        self._drawn_steps = done
        if not len((training := Curve.of(self._training)).steps):
            return ""
        image, label = chart(training, Curve.of(self._held_out), self._curve.label), self._curve.label
        return f'<br><img src="{image}" alt="Mean {label}, by step" style="background: white">'
