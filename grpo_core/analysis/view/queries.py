"""The page's questions about samples, as SQL over a run's index. What a user typed is only a parameter."""

import glob
import itertools
import json
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, Field

from grpo_core.analysis.stored_run import Split
from grpo_core.analysis.view import sql_process
from grpo_core.analysis.view.index import Kind, RunIndex
from grpo_core.common.errors import InputError, RunError

Rows = list[dict[str, Any]]
PAGE_ROWS, SEARCH_SECONDS = 50, 60
_SEARCHING = threading.Semaphore(2)
# Without the option, a folder named `lr=1e-6` would add a column.
_SAMPLES = "read_parquet($files, hive_partitioning = false)"
_MARK = "\ufdd0"  # Unicode promises that this is never a character
_STATUSES = {
    **{name: f"status = '{name}'" for name in ("trained", "zero_std", "truncated", "error")},
    **{name: name for name in ("solved", "cut_off", "failed_call")},
    "unsolved": "NOT solved AND reward IS NOT NULL",
}
_SCOPE = {"dataset": "dataset = $dataset", "verifier": "verifier = $verifier"}
_BOUNDS = {
    f"{end}_{column}": f"{column} {sign} ${end}_{column}"
    for column in ("reward", "tokens")
    for end, sign in (("min", ">="), ("max", "<="))
}
_GROUP = """step, group_id, list(reward ORDER BY sample_idx) AS rewards,
    list(solved ORDER BY sample_idx) AS solved"""
_PROMPTS = f"""
    WITH visits AS (
        SELECT prompt_id, step, group_id, any_value(dataset) AS dataset, count(reward) AS scored,
            count_if(solved) AS solved, {{is_found}} AS is_found
        FROM {_SAMPLES} GROUP BY prompt_id, step, group_id
    ), prompts AS (
        SELECT prompt_id, any_value(dataset) AS dataset, count(*) AS visit_count, min(step) AS first_step,
        CASE
            WHEN sum(scored) = 0 THEN 'unscored'
            WHEN sum(solved) = 0 THEN 'never'
            WHEN sum(solved) = sum(scored) THEN 'always'
            WHEN arg_min(solved, step) FILTER (scored > 0) = 0
                AND arg_max(solved, step) FILTER (scored > 0) > 0 THEN 'newly'
            WHEN arg_min(solved, step) FILTER (scored > 0) > 0
                AND arg_max(solved, step) FILTER (scored > 0) = 0 THEN 'lost'
            ELSE 'sometimes' END AS verdict
        FROM visits WHERE is_found GROUP BY prompt_id
    )"""
_VERDICT_ORDER = "list_position(['newly', 'lost', 'never', 'sometimes', 'always', 'unscored'], verdict)"


class Filter(BaseModel, frozen=True):
    """The split, steps, data set and verifier say which samples count. The rest says which of those match."""

    split: Split = "training"
    first_step: int = 0
    last_step: int = sys.maxsize
    dataset: str | None = None
    verifier: str | None = None
    q: str = Field("", max_length=1000)
    is_pattern: bool = False
    match_case: bool = False
    status: Literal[tuple(_STATUSES)] | None = None  # type: ignore[valid-type]
    min_reward: float | None = None
    max_reward: float | None = None
    min_tokens: float | None = None
    max_tokens: float | None = None

    @property
    def kind(self) -> Kind:
        return "text" if self.q else "samples"

    def source(self) -> tuple[str, dict[str, Any]]:
        """The samples that count, with a column `is_match`, and the parameters that this takes."""
        given = self.model_dump(include={*_SCOPE, *_BOUNDS}, exclude_none=True)
        scope, tests = ([sql for name, sql in part.items() if name in given] for part in (_SCOPE, _BOUNDS))
        if self.status:
            tests.append(_STATUSES[self.status])
        if self.q:
            tests.append("regexp_matches(text, $q, $options)")
            given |= {"q": self.q, "options": "ic"[self.match_case] + "l" * (not self.is_pattern)}
        is_match, counts = (" AND ".join(["true", *conditions]) for conditions in (tests, scope))
        return f"(SELECT *, coalesce({is_match}, false) AS is_match FROM {_SAMPLES} WHERE {counts})", given


def matches_by_step(index: RunIndex, chosen: Filter, is_abandoned: Callable[[], bool]) -> Rows:
    """Of the steps that have been indexed. Each is searched once, so a live run is cheap to ask again."""
    files = index.files(chosen.kind, chosen.split)
    files = {step: file for step, file in files.items() if chosen.first_step <= step <= chosen.last_step}
    known = _known_matches(chosen)
    if new := {step: file for step, file in files.items() if file not in known}:
        source, parameters = chosen.source()
        sql = f"""
            SELECT step, count(*) AS samples, count_if(is_match) AS matches,
                count(DISTINCT group_id) FILTER (is_match) AS groups,
                avg(reward) FILTER (is_match) AS reward, avg(reward) FILTER (NOT is_match) AS other_reward
            FROM {source} GROUP BY step"""
        found = {row["step"]: row for row in _rows(sql, new.values(), parameters, chosen.q, is_abandoned)}
        known.update({file: found.get(step) for step, file in new.items()})
    return [row for file in files.values() if (row := known[file])]


@lru_cache(maxsize=16)
def _known_matches(_: Filter) -> dict[str, dict[str, Any] | None]:
    """By the path of a step's file."""
    return {}


def matching_groups(
    index: RunIndex, chosen: Filter, step: int | None, offset: int, is_abandoned: Callable[[], bool]
) -> dict[str, Any]:
    """A page of the groups that have a match, in one step or in all. A match is shown amid its text."""
    total, steps = None, [] if step is None else [step]
    if step is None:
        counts = [(row["step"], row["groups"]) for row in matches_by_step(index, chosen, is_abandoned)]
        total, skipped = 0, 0
        for number, count in counts:
            if total + count <= offset:
                skipped += count
            elif count and total < offset + PAGE_ROWS:
                steps.append(number)
            total += count
        offset -= skipped
    source, parameters = chosen.source()
    excerpt = "NULL"
    if chosen.q:
        parts = f"string_split(regexp_replace(text, $q, '{_MARK}\\0{_MARK}', $options), '{_MARK}')"
        cut = "lambda parts: [right(parts[1], 60), left(parts[2], 200), left(parts[3], 100)]"
        excerpt = f"CASE WHEN is_match THEN list_transform([{parts}], {cut})[1] END"
    sql = f"""
        SELECT {_GROUP}, list(is_match ORDER BY sample_idx) AS matches,
            list({excerpt} ORDER BY sample_idx) AS excerpts, any_value(prompt_id) AS prompt_id,
            any_value(question) AS question, count(*) OVER () AS total
        FROM {source} GROUP BY step, group_id HAVING bool_or(is_match)
        ORDER BY step, group_id LIMIT {PAGE_ROWS} OFFSET $offset"""
    files = [index.file(chosen.kind, chosen.split, number) for number in steps]
    rows = _rows(sql, files, parameters | {"offset": offset}, chosen.q, is_abandoned)
    return {"rows": rows, "total": total or (rows[0]["total"] if rows else 0)}


def prompts_page(
    index: RunIndex, split: Split, q: str, dataset: str | None, verdict: str | None, offset: int
) -> dict[str, Any]:
    """The prompts whose question or id has `q` in it, and how many of them have each verdict."""
    tests, parameters = ["true"], dict[str, Any](verdict=verdict, offset=offset)
    if q:
        tests.append("bool_or(contains(lower(concat(prompt_id, ' ', question)), lower($q)))")
        parameters["q"] = q
    if dataset is not None:
        tests.append("any_value(dataset) = $dataset")
        parameters["dataset"] = dataset
    sql = f"""{_PROMPTS.format(is_found=" AND ".join(tests))}
        SELECT (SELECT histogram(verdict) FROM prompts) AS verdicts, (SELECT list(page) FROM (
            FROM prompts WHERE verdict = coalesce($verdict, verdict)
            ORDER BY {_VERDICT_ORDER}, visit_count DESC, prompt_id LIMIT {PAGE_ROWS} OFFSET $offset
        ) page) AS page"""
    files = index.files("samples", split)
    (found,) = _rows(sql, files.values(), parameters) or [{"verdicts": None, "page": None}]
    rows = found["page"] or []
    sql = f"""SELECT prompt_id, any_value(question) AS question FROM {_SAMPLES}
        WHERE list_contains($ids, prompt_id) GROUP BY prompt_id"""
    ids = {"ids": [row["prompt_id"] for row in rows]}
    asked = {row["prompt_id"]: row for row in _rows(sql, {files[row["first_step"]] for row in rows}, ids)}
    counts = found["verdicts"] or {}
    total = counts.get(verdict, 0) if verdict else sum(counts.values())
    return {"verdicts": counts, "total": total, "rows": [row | asked[row["prompt_id"]] for row in rows]}


def visits_of(index: RunIndex, split: Split, prompt_id: str) -> Rows:
    sql = f"""SELECT {_GROUP} FROM {_SAMPLES} WHERE prompt_id = $id
        GROUP BY step, group_id ORDER BY step, group_id"""
    return _rows(sql, index.files("samples", split).values(), {"id": prompt_id})


def fair_prompts(index: RunIndex, split: Split, most_visits: int) -> Rows:
    """With their `visits`: one of each verdict and data set, then another of each, and so on.

    Ids are hashes, so their order is a fair sample, and much the same one in every run.
    """
    sql = f"""{_PROMPTS.format(is_found="true")}, ranked AS (
            SELECT *, row_number() OVER (PARTITION BY verdict, dataset ORDER BY prompt_id) AS rank
            FROM prompts
        ), chosen AS (
            FROM ranked QUALIFY sum(visit_count) OVER (ORDER BY rank, prompt_id) - visit_count <= $most
        )
        SELECT prompt_id, chosen.dataset, verdict, visit_count, rank, {_GROUP},
            any_value(question) AS question, sum(tokens) + max(prompt_tokens) AS tokens
        FROM chosen JOIN {_SAMPLES} USING (prompt_id)
        GROUP BY prompt_id, chosen.dataset, verdict, visit_count, rank, step, group_id
        ORDER BY rank, prompt_id, step, group_id"""
    rows, prompts = _rows(sql, index.files("samples", split).values(), {"most": most_visits}), []
    of_visit = ("step", "group_id", "rewards", "solved", "tokens")
    for _, members in itertools.groupby(rows, lambda row: row["prompt_id"]):
        visits = list(members)
        prompt = {name: value for name, value in visits[0].items() if name not in of_visit}
        prompts.append(prompt | {"split": split, "visits": [{n: row[n] for n in of_visit} for row in visits]})
    return prompts


def _rows(
    sql: str,
    files: Iterable[str],
    parameters: dict[str, Any],
    search: str = "",
    is_abandoned: Callable[[], bool] = bool,
) -> Rows:
    if not (patterns := [glob.escape(file) for file in files]):
        return []
    if not search:
        return sql_process.rows_of(sql, parameters | {"files": patterns})
    command, answer = [sys.executable, "-P", sql_process.__file__, str(SEARCH_SECONDS)], None
    with _SEARCHING, tempfile.TemporaryFile("w+") as question:
        json.dump([sql, parameters | {"files": patterns}], question)
        question.seek(0)
        with subprocess.Popen(command, stdin=question, stdout=subprocess.PIPE) as process:
            while answer is None and not is_abandoned():
                with suppress(subprocess.TimeoutExpired):
                    answer, _ = process.communicate(timeout=0.2)
            process.kill()
    if process.returncode == -signal.SIGALRM:
        raise InputError(f"The search took over {SEARCH_SECONDS} s. Simplify it, or search fewer steps.")
    if not answer:
        raise RunError("The search was cut short.")
    if "invalid" in (result := json.loads(answer)):
        raise InputError(
            f"The pattern is not valid: {result['invalid'].removeprefix('Invalid Input Error: ')}"
        )
    return result["rows"]
