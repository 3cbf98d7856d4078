"""The report: the view's page as one file, with the runs' summaries and as many groups as fit inside it."""

import base64
import gzip
import logging
import os
import re
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grpo_core.analysis.outputs import output_file
from grpo_core.analysis.stored_run import StoredRun, open_runs, rescores_of
from grpo_core.analysis.view.groups import group_of
from grpo_core.analysis.view.index import SPLITS, RunIndex
from grpo_core.analysis.view.page import embeddable, page_html
from grpo_core.analysis.view.queries import fair_prompts, prompts_page
from grpo_core.analysis.view.summary import summary_of
from grpo_core.common.errors import InputError

logger = logging.getLogger("grpo")

MAX_BYTES, MAX_RUNS = 15_000_000, 20
_TOKEN_BYTES, _GROUP_BYTES = 5, 400  # only to plan with; what is packed is then measured
_LEAST_VISIT_BYTES = 80
_TITLE, _HEAD_BYTES = re.compile(rb"<title>(.* )?grpo-flow</title>\n<style>"), 10_000  # in every release
_FULL = 0.95
"""The share of its room at which a report stops looking for more that might fit."""
_Visit = tuple[dict[str, Any], dict[str, Any]]
"""A row of `fair_prompts`, and one of its visits."""


def write_report(*urls: str | os.PathLike, output: str | None = None, rescored: str | None = None) -> str:
    """Returns the page's URL. Unless `output` is given, it is report.html in the folder of a lone run."""
    runs = open_runs(urls)
    runs += rescores_of(runs, rescored) if rescored else []
    if len(runs) > MAX_RUNS:
        raise InputError(
            f"A report compares at most {MAX_RUNS} runs, not {len(runs)}. `grpo query` has no limit."
        )
    storage, name = (runs[0].folder.storage, "report.html")
    if output or len(runs) > 1:
        storage, name = output_file(output or name, ".html")
        if storage.exists(name) and not _TITLE.search(storage.read(name, 0, _HEAD_BYTES)):
            raise InputError(f"{storage.url_of(name)} exists, and is not a report. Choose another --output.")
    room = (MAX_BYTES - len(page_html()) - 1000) // len(runs)
    written = datetime.now(UTC).isoformat("T", "seconds")
    described = [_describe(run, room) for run in runs]
    storage.write(name, page_html({"written": written, "megabytes": MAX_BYTES / 1e6, "runs": described}))
    return storage.url_of(name)


def _describe(run: StoredRun, room: int) -> dict[str, Any]:
    """At most `room` bytes of JSON."""
    with TemporaryDirectory(prefix="grpo-report-") as scratch, closing(RunIndex(run, Path(scratch))) as index:
        summary = summary_of(run, index, patience=None, most_points=min(1000, room // 5000))
        for gap in summary["gaps"]:
            logger.warning("Warning: in %s, %s", run.folder.url, gap)
        splits = SPLITS if summary["is_sampled"] else ()  # the other objectives' rows are the user's own
        verdicts = {split: prompts_page(index, split, "", None, None, 0)["verdicts"] for split in splits}
        summary |= {"verdicts": verdicts, "prompts": []}
        room -= len(embeddable(summary))
        prompts = [one for split in splits for one in fair_prompts(index, split, room // _LEAST_VISIT_BYTES)]
        prompts.sort(key=lambda prompt: prompt["rank"])
        _pack(index, _in_order_of_interest(prompts), room)
    return summary | {"prompts": [prompt for prompt in prompts if _is_shown(prompt)]}


def _in_order_of_interest(prompts: list[dict[str, Any]]) -> list[_Visit]:
    """Each prompt's last and first visits, and only then those between."""
    ends = [
        (prompt, visit) for prompt in prompts for visit in prompt["visits"][-1:] + prompt["visits"][:-1][:1]
    ]
    return ends + [(prompt, visit) for prompt in prompts for visit in prompt["visits"][1:-1]]


def _pack(index: RunIndex, waiting: list[_Visit], room: int) -> None:
    """Gives visits their group, as `packed`. Each round reads the steps again, for what should still fit."""
    spare, scale = room * (1 - _FULL), 1.0
    while waiting and room > spare:
        chosen, later, planned = list[_Visit](), list[_Visit](), 0.0
        for prompt, visit in waiting:
            size = scale * (visit["tokens"] * _TOKEN_BYTES + _GROUP_BYTES)
            if planned + size <= room and not later:
                chosen.append((prompt, visit))
                planned += size
            elif size <= room:
                later.append((prompt, visit))
        packed, wanted = _packed(index, chosen), 0
        for prompt, visit in chosen:
            group = packed[prompt["split"], visit["step"], visit["group_id"]]
            size = (
                len(group) + len(',"packed":""') + (0 if _is_shown(prompt) else len(embeddable(prompt)) + 1)
            )
            wanted += size
            if size <= room:
                visit["packed"] = group
                room -= size
        waiting, scale = later, scale * wanted / max(planned, 1)


def _packed(index: RunIndex, visits: list[_Visit]) -> dict[tuple[str, int, int], str]:
    """Each group as JSON, gzipped, in base 64."""
    by_step, packed = defaultdict(list), {}
    for prompt, visit in visits:
        by_step[prompt["split"], visit["step"]].append(visit["group_id"])
    for (split, step), group_ids in by_step.items():
        rows = index.rows(index.step(split, step))
        for group_id in group_ids:
            data = gzip.compress(embeddable(group_of(index.run, rows, group_id)), 6, mtime=0)
            packed[split, step, group_id] = base64.b64encode(data).decode()
    return packed


def _is_shown(prompt: dict[str, Any]) -> bool:
    return any("packed" in visit for visit in prompt["visits"])
