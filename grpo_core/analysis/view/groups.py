"""One group in full, for reading: each sample's segments, turns and tokens."""

import itertools
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from grpo_core.analysis.stored_run import StoredRun, spans, tool_tokens
from grpo_core.common.errors import InputError

_ERROR_CHARS = 2000  # of a failed call's output, which is also among the tokens
_UNREAD = ("columns", "teacher_tokens", "teacher_logprobs")


def group_of(run: StoredRun, step_rows: pa.Table, group_id: int) -> dict[str, Any]:
    """`step_rows` is the step's whole file."""
    table = step_rows.select([name for name in step_rows.column_names if name not in _UNREAD])
    if not (rows := table.filter(pc.field("group_id") == group_id).to_pylist()):
        raise InputError(f"That step has no group {group_id}.")
    prompt: list[int] = next((row["prompt_tokens"] for row in rows if row["prompt_tokens"]), [])
    samples = [list(segments) for _, segments in itertools.groupby(rows, lambda row: row["sample_idx"])]
    return {
        "prompt_id": rows[0]["prompt_id"],
        "prompt": run.text_of(prompt, skip_special=False),
        "verifiers": rows[0]["dataset"] or [],
        "truths": rows[0]["ground_truth"] or [],
        "samples": [_sample(run, segments, prompt) for segments in samples],
    }


def _sample(run: StoredRun, segments: list[dict[str, Any]], prompt: list[int]) -> dict[str, Any]:
    final = segments[-1]
    agent = json.loads(final["tool_info"] or "{}").get("agent") or {}
    return {
        **{name: final[name] for name in ("reward", "advantage", "status", "error", "finish_reason")},
        "parts": dict(final["reward_parts"] or []),
        "notes": json.loads(final.get("reward_notes") or "{}"),
        "failure": agent.get("failure"),
        "segments": [_segment(run, row, prompt) for row in segments],
    }


def _segment(run: StoredRun, row: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
    """Given text, as in SFT, has no logprobs and no versions."""
    tokens, own_prompt = row["response_tokens"], row["prompt_tokens"]
    logprobs_T = np.array(row["logprobs"] or [0.0] * len(tokens), np.float32)
    versions_T = np.array(row["policy_versions"] or [], np.int64)
    return {
        "prompt": None if own_prompt == prompt else run.text_of(own_prompt, skip_special=False),
        "pieces": _pieces(tokens, run.tokenizer),
        "logprobs": logprobs_T.astype(np.float64).round(2).tolist() if row["logprobs"] else None,
        "masked": spans(tool_tokens(np.array(row["loss_mask"], bool), logprobs_T)),
        "versions": [
            [int(at), int(versions_T[at])] for at in np.flatnonzero(np.diff(versions_T, prepend=-1))
        ],
        "turns": list(map(_turn, json.loads(row["tool_info"] or "{}").get("turns") or [])),
    }


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    def shown(call: dict[str, Any]) -> dict[str, Any]:
        error = None if call.get("success", True) else call["output"][:_ERROR_CHARS] or "no output"
        return {name: call.get(name) for name in ("name", "seconds", "reward")} | {"error": error}

    return {
        "start": turn["start"],
        "sampled_end": turn["sampled_end"],
        "seconds": turn["generation_seconds"],
        "call": turn.get("call"),
        "calls": list(map(shown, turn["calls"])),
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
    if pieces and not pieces[-1]:  # it was still waiting for the rest of a character
        pieces[-1] = tokenizer.decode(tokens, skip_special_tokens=False)[sum(map(len, pieces)) :]
    return pieces
