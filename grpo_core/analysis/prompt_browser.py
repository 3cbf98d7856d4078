"""Sorts a run's prompts by how they fared, and packs as many of their samples as fit for the report."""

import base64
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from grpo_core.analysis.stored_run import StoredRun, spans, tool_tokens
from grpo_core.common.rollouts import Completion, FilteredGroup, Prompt
from grpo_core.store.schema import to_groups

_MAX_PROMPTS, _MAX_VISITS = 2000, 200
# In a run that does not fit whole: the visits of a prompt to keep, and the tokens at each end of a response.
_SAMPLED_VISITS, _HEAD_TOKENS, _TAIL_TOKENS = 6, 1400, 600
_MOST_LISTED, _CALL_CHARS = 32, 120  # turns, or calls of one turn; and of a call's error
_PROMPT_CHARS, _NOTE_CHARS = 6000, 1000
# Only to plan with. What is packed is then measured.
_TOKEN_BYTES, _SAMPLE_BYTES, _PROMPT_BYTES = 5, 60, 400


@dataclass(frozen=True)
class _Candidate:
    split: str
    verdict: str
    visits: list[dict[str, Any]]
    """Its rows of `Scan.groups`."""


def browse(run: StoredRun, groups: Mapping[str, pa.Table], budget: int) -> dict[str, Any]:
    """`groups` is `Scan.groups` by split. The prompts come to at most `budget` bytes of JSON."""
    counts: Counter[tuple[str, str]] = Counter()
    candidates = list(_round_robin(groups, counts))
    visits = [visit for one in candidates for visit in one.visits]
    is_whole = len(candidates) == counts.total() and _cost(visits, cut=False) < budget
    prompts: list[dict[str, Any]] = []
    wanted, planned = defaultdict(list), 0
    for one in candidates:
        shown = one.visits if is_whole else _spread(one.visits, _SAMPLED_VISITS)
        if (cost := _cost(shown, cut=True)) > budget / 2:
            shown = shown[-1:]
            cost = _cost(shown, cut=True)
        if (planned := planned + cost) > budget and prompts:
            break
        listed = {(v["step"], v["group_id"]): v for v in _spread(one.visits, _MAX_VISITS) + shown}
        prompt = {"id": shown[0]["prompt_id"], "split": one.split, "verdict": one.verdict, "visits": []}
        for _, visit in sorted(listed.items()):
            prompt["visits"].append({name: visit[name] for name in ("step", "solved", "scored")})
            if visit in shown:
                wanted[one.split, visit["step"]].append((visit["group_id"], prompt, prompt["visits"][-1]))
        prompts.append(prompt)

    for (split, step), entries in wanted.items():
        table, _ = (run.log if split == "training" else run.folder.evaluations).read(step)
        for group_id, prompt, visit in entries:
            (filtered,) = to_groups(table.filter(pc.field("group_id") == group_id))
            visit["samples"] = _packed(filtered, run.tokenizer, cut=not is_whole)
            if "text" not in prompt:
                prompt |= _prompt(filtered.group.prompt, run.tokenizer)

    kept = []
    for prompt in prompts:
        if (size := len(embeddable(prompt)) + 1) <= budget:
            budget -= size
            kept.append(prompt)
    return {
        "prompts": kept,
        "verdicts": [[split, verdict, count] for (split, verdict), count in counts.items()],
        "groups_shown": sum("samples" in visit for prompt in kept for visit in prompt["visits"]),
        "groups": sum(map(len, groups.values())),
    }


def embeddable(value: Any) -> bytes:
    """JSON that cannot close the script element that holds it."""
    return to_json(value, inf_nan_mode="null").replace(b"<", rb"\u003c")


def _round_robin(groups: Mapping[str, pa.Table], counts: Counter[tuple[str, str]]) -> Iterator[_Candidate]:
    """One of each split, data set and verdict, then another of each, and so on. Fills `counts`.

    Ids are hashes, so their order is a fair sample, and much the same one in every run.
    """
    ranked = []
    for split, table in groups.items():
        sums = [("solved", "sum"), ("scored", "sum"), ("solved", "first"), ("solved", "last")]
        prompts = table.group_by("prompt_id", use_threads=False).aggregate([*sums, ("dataset", "first")])
        ranks: Counter[tuple[str, str]] = Counter()
        for batch in prompts.sort_by("prompt_id").to_batches(4096):
            for row in batch.to_pylist():
                kind = (verdict := _verdict(row), row["dataset_first"])
                counts[split, verdict] += 1
                ranks[kind] += 1
                if ranks[kind] <= _MAX_PROMPTS:
                    ranked.append((ranks[kind], row["prompt_id"], split, verdict))
    ranked = sorted(ranked)[:_MAX_PROMPTS]
    ids = pa.array([prompt_id for _, prompt_id, _, _ in ranked], pa.string())
    visits = defaultdict(list)
    for split, table in groups.items():
        for row in table.filter(pc.field("prompt_id").isin(ids)).to_pylist():
            visits[split, row["prompt_id"]].append(row)
    for _, prompt_id, split, verdict in ranked:
        yield _Candidate(split, verdict, visits[split, prompt_id])


def _verdict(prompt: dict[str, Any]) -> str:
    if not prompt["scored_sum"]:
        return "unscored"
    if not prompt["solved_sum"]:
        return "never"
    if prompt["solved_sum"] == prompt["scored_sum"]:
        return "always"
    if bool(prompt["solved_first"]) == bool(prompt["solved_last"]):
        return "sometimes"
    return "newly" if prompt["solved_last"] else "lost"


def _spread(visits: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    return [visits[round(at)] for at in np.linspace(0, len(visits) - 1, min(most, len(visits)))]


def _cost(visits: list[dict[str, Any]], cut: bool) -> int:
    longest = _HEAD_TOKENS + _TAIL_TOKENS if cut else 2**31
    tokens = sum(
        min(visit["tokens"], visit["samples"] * longest) + visit["prompt_tokens"] for visit in visits
    )
    return tokens * _TOKEN_BYTES + sum(visit["samples"] * _SAMPLE_BYTES + _PROMPT_BYTES for visit in visits)


def _prompt(prompt: Prompt, tokenizer: Tokenizer | None) -> dict[str, str]:
    tokens = prompt.tokens_P.tolist()
    text = tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else " ".join(map(str, tokens))
    asked = [
        turn["content"] for turn in json.loads(prompt.columns).get("messages") or [] if turn["role"] == "user"
    ]
    if len(text) > _PROMPT_CHARS:
        half = _PROMPT_CHARS // 2
        text = f"{text[:half]}\n[{len(text) - _PROMPT_CHARS:,} characters left out]\n{text[-half:]}"
    return {
        "title": str(asked[-1] if asked else text)[:200],
        "text": text,
        "dataset": "+".join(prompt.datasets),
        "truth": ", ".join(prompt.ground_truths)[:_NOTE_CHARS],
    }


def _packed(filtered: FilteredGroup, tokenizer: Tokenizer | None, cut: bool) -> str:
    """The group's samples as JSON, gzipped, in base 64."""
    group = filtered.group
    samples = [
        {
            "reward": score.reward,
            "parts": score.parts,
            "error": score.error and score.error[:_NOTE_CHARS],
            "advantage": float(advantage),
            "status": status.value,
            "finish": completion.finish_reason,
            "turns": _turns(completion),
            **_tokens(completion, tokenizer, cut),
        }
        for completion, score, advantage, status in zip(
            group.completions, group.scores, filtered.advantages_G, filtered.statuses, strict=True
        )
    ]
    return base64.b64encode(gzip.compress(to_json(samples, inf_nan_mode="null"), 6, mtime=0)).decode()


def _turns(completion: Completion) -> list[dict[str, Any]]:
    def shown(call: dict[str, Any]) -> dict[str, Any]:
        error = None if call["success"] else call["output"][:_CALL_CHARS] or "no output"
        return {"name": call["name"], "seconds": call["seconds"], "reward": call["reward"], "error": error}

    return [
        {
            "tokens": turn["sampled_end"] - turn["start"],
            "seconds": turn["generation_seconds"],
            "calls": list(map(shown, turn["calls"][:_MOST_LISTED])),
        }
        for turn in (json.loads(completion.tool_info or "{}").get("turns") or [])[:_MOST_LISTED]
    ]


def _tokens(completion: Completion, tokenizer: Tokenizer | None, cut: bool) -> dict[str, Any]:
    length = len(completion.tokens_T)
    left_out = max(length - _HEAD_TOKENS - _TAIL_TOKENS, 0) if cut else 0
    kept = np.r_[:_HEAD_TOKENS, length - _TAIL_TOKENS : length] if left_out else np.arange(length)
    versions, logprobs = completion.policy_versions_T[kept], completion.logprobs_T[kept]
    return {
        "length": length,
        "left_out": [_HEAD_TOKENS, left_out] if left_out else None,
        "pieces": _pieces(completion.tokens_T[kept].tolist(), tokenizer),
        "logprobs": logprobs.astype(np.float64).round(2).tolist(),
        "tools": spans(tool_tokens(completion.sampled_T[kept], logprobs)),
        "versions": [
            [at, int(versions[at])] for at in np.flatnonzero(np.diff(versions, prepend=-1)).tolist()
        ],
    }


def _pieces(tokens: list[int], tokenizer: Tokenizer | None) -> list[str]:
    """Each token's text. A character that takes several tokens goes to the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in tokens]
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, token) or "" for token in tokens]
    except Exception:  # it raises a bare one when a token changes the text before it
        return [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]
    if not pieces[-1]:  # it was still waiting for the rest of a character
        pieces[-1] = tokenizer.decode(tokens, skip_special_tokens=False)[sum(map(len, pieces)) :]
    return pieces
