"""An episode's turns, and the sequences that they make.

Turns form a tree, since several calls may go on from one turn. A segment is a path through it, and each turn
is trained on in one segment. A later branch has what it shares as its prompt, which is never in the loss.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.rollouts import AgentResult, Completion
from grpo_core.envs.record import CallRecord, EpisodeRecord, TurnRecord
from grpo_core.sampling.agents.calls import Call, Message, Reply
from grpo_core.sampling.transcript import Transcript


@dataclass(frozen=True, eq=False)
class Turn:
    """One call that was answered."""

    number: int
    call: Call
    parent: "Turn | None"
    """The turn whose ids its prompt begins with."""
    prompt_P: NDArray[np.int32]
    completion: Completion
    seconds: float
    text: str
    """All that was sampled, but for a stop token."""
    reply: Reply
    hides_text: bool
    thoughts: tuple[str, ...]
    """The reasoning that its ids hold, its own included."""
    tool_calls: Mapping[str, CallRecord]
    """By id, and as yet without their outputs."""

    @property
    def tokens_S(self) -> NDArray[np.int32]:
        return np.concatenate([self.prompt_P, self.completion.tokens_T])

    def is_extended_by(self, call: Call) -> bool:
        """Whether the call holds this one's conversation, and then all of its reply."""
        own, count = self.call, len(self.call.messages)
        if len(call.messages) <= count or call.messages[count]["role"] != "assistant":
            return False
        whole = [] if self.hides_text else [_gist(self.reply.message)]
        if _gist(call.messages[count]) not in [_gist({"content": self.text}), *whole]:
            return False
        is_alike = (own.tools, own.template_kwargs) == (call.tools, call.template_kwargs)
        return is_alike and call.messages[:count] == own.messages


def _gist(message: Message) -> tuple[str, str, list[Any]]:
    """Frameworks trim text, write JSON anew and rename calls."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"].strip(), message.get("reasoning_content", "").strip(), calls


def join_turns(
    turns: Sequence[Turn], outputs: Mapping[str, tuple[str, float]], result: AgentResult
) -> Completion:
    """`turns` are in the order of their answers. `outputs` has each tool call's text and seconds, by id."""
    paths: dict[Turn, list[Turn]] = {}  # by their last turn
    for turn in turns:
        paths[turn] = [*(paths.pop(turn.parent, []) if turn.parent else []), turn]
    segments, records = zip(*(_segment(path, outputs) for path in paths.values()), strict=True)
    whole = EpisodeRecord({}, [record for own in records for record in own]).to_dict()
    described = iter(whole["turns"])
    infos: list[dict[str, Any]] = [
        {"turns": [next(described) | {"call": turn.number} for turn in path]} for path in paths.values()
    ]
    last = turns[-1]
    agent = asdict(result) | {"calls": len(turns), "segments": len(segments)}
    agent |= {"messages": [*last.call.messages, last.reply.message], "tools": last.call.tools}
    infos[-1] = whole | infos[-1] | {"rollout_state": {}, "turn_rewards": [], "agent": agent}
    *earlier, final = (
        replace(segment, tool_info=json.dumps(info, ensure_ascii=False))
        for segment, info in zip(segments, infos, strict=True)
    )
    return replace(final, earlier=tuple(earlier), agent=result)


def _segment(
    path: Sequence[Turn], outputs: Mapping[str, tuple[str, float]]
) -> tuple[Completion, list[TurnRecord]]:
    prompt_P = path[0].prompt_P
    transcript = Transcript(len(path[-1].tokens_S) - len(prompt_P), mask_observations=True)
    records: list[TurnRecord] = []
    for turn in path:
        if records:
            transcript.add_observation(turn.prompt_P[len(prompt_P) + transcript.length :].tolist())
            records[-1].end = transcript.length
        start = transcript.length
        transcript.add(turn.completion)
        calls = [
            replace(call, output=outputs[name][0], seconds=outputs[name][1]) if name in outputs else call
            for name, call in turn.tool_calls.items()
        ]
        end = transcript.length
        records.append(TurnRecord(start, end, end, turn.completion.finish_reason, turn.seconds, calls))
    return replace(transcript.joined(path[-1].completion.finish_reason), prompt_P=prompt_P), records
