"""TensorBoard's event files, in the run folder on any file system."""

import io
import json
import time
from collections.abc import Sequence
from typing import Any

from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.tracking.tracker_thread import Record, Tracker

# An object store cannot append, so there a file is rewritten as it grows, up to this size.
_MAX_REWRITE_BYTES = 1 << 20


class TensorBoard(Tracker):
    """Each write is complete and leaves no file open, so there is nothing to finish or release."""

    name = "TensorBoard"

    def __init__(self, config: RunConfig, run_url: str) -> None:
        self._settings = in_strings(config.flat())
        self._url = f"{run_url.rstrip('/')}/tensorboard"
        self._path = ""
        self._content = b""

    def write(self, records: Sequence[Record]) -> None:
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        fs, folder = url_to_fs(self._url)
        new = _encode([_scalars(record) for record in records])
        if not self._path or len(self._content) > _MAX_REWRITE_BYTES:
            # TensorBoard reads a folder's files in the order of their names.
            path = f"{folder}/events.out.tfevents.{time.time():.6f}.grpo"
            version = {"wall_time": time.time(), "file_version": "brain.Event:2"}
            content = _encode([version] if self._path else [version, self._settings_event()]) + new
            if isinstance(fs, LocalFileSystem):
                fs.makedirs(folder, exist_ok=True)
            fs.pipe_file(path, content)
            self._path, self._content = path, content
        elif isinstance(fs, LocalFileSystem):
            with fs.open(self._path, "ab") as file:
                file.write(new)
        elif new:
            fs.pipe_file(self._path, self._content + new)
            self._content += new

    def _settings_event(self) -> dict[str, Any]:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Indented, it is a block of code to Markdown, whatever the values hold.
        text = "\n".join(f"    {name}: {json.dumps(value)}" for name, value in self._settings.items())
        return {"wall_time": time.time(), "summary": text_pb("settings", text)}


def _scalars(record: Record) -> dict[str, Any]:
    values = [{"tag": name, "simple_value": value} for name, value in record.metrics.items()]
    return {"wall_time": record.wall_time, "step": record.step, "summary": {"value": values}}


def _encode(events: Sequence[dict[str, Any]]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    for event in events:
        RecordWriter(buffer).write(Event(**event).SerializeToString())
    return buffer.getvalue()
