"""A run's best samples as SFT rows, and its widest contrasts as DPO rows: at most one for each prompt."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import pyarrow.compute as pc

from grpo_core.analysis.outputs import output_file
from grpo_core.analysis.reader import RunReader
from grpo_core.analysis.stored_run import StoredRun, tool_tokens
from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Completion, Group
from grpo_core.store.schema import to_groups

logger = logging.getLogger("grpo")

# The reward asked for, or else the row's full score, which older files leave to the settings.
_IS_GOOD = "reward >= coalesce($1::DOUBLE, full_score, $2::DOUBLE) - 1e-8"
# A response that was cut off is never chosen. Of equal ones, the later policy's is.
_PICKS = """
    SELECT step, group_id, chosen, rejected FROM (
        SELECT prompt_id, step, group_id,
            max(reward) FILTER (is_fit) AS best, min(reward) AS worst,
            arg_max(sample_idx, (reward, -sample_idx)) FILTER (is_fit) AS chosen,
            arg_min(sample_idx, (reward, sample_idx)) AS rejected
        FROM (SELECT *, finish_reason = 'stop' AND {is_good} AS is_fit FROM {table})
        WHERE reward IS NOT NULL GROUP BY ALL
    ) WHERE best IS NOT NULL AND (best > worst OR NOT $3)
    QUALIFY row_number() OVER (
        PARTITION BY prompt_id ORDER BY best - if($3, worst, 0) DESC, step DESC, group_id
    ) = 1
"""


def write_training_rows(
    run: StoredRun,
    kind: Literal["sft", "dpo"],
    url: str | None,
    min_reward: float | None,
    overwrite: bool = False,
) -> tuple[str, int]:
    """Returns the file's URL and its number of rows."""
    if min_reward is None and kind == "dpo":
        min_reward = -math.inf
    default = f"{kind}_{run.rescore_name}.jsonl" if run.rescore_name else f"{kind}.jsonl"
    storage, name = output_file(url, ".jsonl") if url else (run.folder.storage, default)
    if not overwrite and storage.exists(name):
        raise InputError(f"{storage.url_of(name)} already exists. --overwrite replaces it.")
    count, left_out = 0, Counter[str]()
    with TemporaryDirectory(prefix="grpo-export-") as scratch:
        with (path := Path(scratch, "rows")).open("w") as file:
            for step, group, indices in _picks(run, kind, min_reward):
                try:
                    conversations = [_conversation(run, group, index) for index in indices.values()]
                except LookupError as reason:
                    left_out[str(reason)] += 1
                    continue
                rewards = [group.scores[index].reward for index in indices.values()]
                names = ["reward"] if kind == "sft" else ["chosen_reward", "rejected_reward"]
                row = dict(zip([*indices, *names], [*conversations, *rewards], strict=True))
                source = {"dataset": group.prompt.datasets, "prompt_id": group.prompt.prompt_id, "step": step}
                agent = _agent_record(group.completions[next(iter(indices.values()))])
                tools = {"tools": agent["tools"]} if agent.get("tools") else {}
                file.write(json.dumps(row | tools | source) + "\n")
                count += 1
        if kind == "sft" and (cut := _solved_only_when_cut_off(run, min_reward)):
            logger.info(f"Left out {cut:,} prompt(s) whose only good responses were cut off.")
        for reason_text, prompts in left_out.items():
            logger.warning(f"Left out {prompts:,} prompt(s): {reason_text}.")
        if not count and left_out:
            raise InputError("No rows are left to write.")
        if not count:
            if min_reward is None:
                needs = [" with its row's full score, or with at least the --min_reward that you give"]
            else:
                needs = [f" with at least --min_reward {min_reward:g}"] * (min_reward > -math.inf)
            needs += [" that beats another of its group"] * (kind == "dpo")
            raise InputError(f"There are no rows to write. Each needs a finished response{''.join(needs)}.")
        storage.upload(path, name)
    return storage.url_of(name), count


def _solved_only_when_cut_off(run: StoredRun, min_reward: float | None) -> int:
    sql = f"""SELECT prompt_id FROM {"rescored" if run.rescore_name else "rollouts"} WHERE {_IS_GOOD}
        GROUP BY ALL HAVING bool_and(finish_reason != 'stop')"""
    return len(
        RunReader(run.folder.url, rescored=run.rescore_name).query(
            sql, [min_reward, run.config.rewards.full_score]
        )
    )


def _picks(
    run: StoredRun, kind: str, min_reward: float | None
) -> Iterator[tuple[int, Group, dict[str, int]]]:
    """Each chosen group, with the sample to put in each of the row's conversations."""
    run.require_tokenizer()
    sql = _PICKS.format(is_good=_IS_GOOD, table="rescored" if run.rescore_name else "rollouts")
    by_step: defaultdict[int, dict[int, dict[str, int]]] = defaultdict(dict)
    for batch in RunReader(run.folder.url, rescored=run.rescore_name).batches(
        sql, [min_reward, run.config.rewards.full_score, kind == "dpo"]
    ):
        for pick in batch.to_pylist():
            step, group_id = pick.pop("step"), pick.pop("group_id")
            by_step[step][group_id] = pick if kind == "dpo" else {"messages": pick["chosen"]}
    for step, picks in sorted(by_step.items()):
        table = run.log.read(step)[0].filter(pc.field("group_id").isin(list(picks)))
        for group_id, filtered in zip(table["group_id"].unique().to_pylist(), to_groups(table), strict=True):
            yield step, filtered.group, picks[group_id]


def _conversation(run: StoredRun, group: Group, index: int) -> list[dict[str, Any]]:
    """Raises LookupError, with the reason, for a sample that cannot be told as messages."""
    completion = group.completions[index]
    if agent := _agent_record(completion):
        return agent["messages"]
    info = json.loads(completion.tool_info or "{}")
    if not (messages := info.get("opening") or json.loads(group.prompt.columns).get("messages")):
        raise LookupError("the import found no messages in their tokens. It may need --chat_template_name")
    turns = info.get("turns")
    if not turns and tool_tokens(completion.sampled_T, completion.logprobs_T).any():
        raise LookupError("their imported responses hold tool output, but no record of their turns")
    for turn in turns or [{"start": 0, "sampled_end": None, "calls": []}]:
        tokens = completion.tokens_T[turn["start"] : turn["sampled_end"]].tolist()
        messages.append({"role": "assistant", "content": run.require_tokenizer().decode(tokens)})
        messages += [{"role": "tool", "content": call["output"]} for call in turn["calls"]]
    while messages[-1]["role"] == "tool":  # the policy never answered these
        messages.pop()
    return messages


def _agent_record(completion: Completion) -> dict[str, Any]:
    """It has the conversation in which the episode ended."""
    return json.loads(completion.tool_info)["agent"] if completion.agent and completion.tool_info else {}
