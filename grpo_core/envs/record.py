"""What happened in an episode, as it is stored in `tool_info`, and the metrics that are read from that."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

MALFORMED = "malformed"
"""The name of a call that could not be read. Names that a model made up would each become a metric."""


@dataclass(frozen=True)
class CallRecord:
    name: str
    arguments: dict[str, Any]
    output: str
    seconds: float
    reward: float = 0.0
    success: bool = True
    timed_out: bool = False


@dataclass
class TurnRecord:
    """Offsets are into the response: the policy sampled [start, sampled_end), and was shown the rest."""

    start: int
    sampled_end: int
    end: int
    finish_reason: str
    generation_seconds: float
    calls: list[CallRecord] = field(default_factory=list)


@dataclass
class EpisodeRecord:
    info: dict[str, dict[str, Any]]
    """For each tool and environment of the episode, the last value of each key of its metadata."""
    turns: list[TurnRecord] = field(default_factory=list)
    done: bool = False
    opening: list[dict[str, Any]] | None = None
    """The messages of the prompt, if `reset` added to the row's."""

    @property
    def calls(self) -> list[CallRecord]:
        return [call for turn in self.turns for call in turn.calls]

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_dict(self) -> dict[str, Any]:
        """The keys up to `rollout_state` are those of open-instruct's `request_info`."""
        calls = self.calls
        rewards = [call.reward for call in calls]
        stored = {
            "num_calls": len(calls),
            "timeouts": sum(call.timed_out for call in calls),
            "tool_errors": "\n".join(call.output or "failed" for call in calls if not call.success),
            "tool_outputs": "\n".join(call.output for call in calls),
            "tool_runtimes": sum(call.seconds for call in calls),
            "tool_calleds": bool(calls),
            "tool_call_stats": [
                {"tool_name": c.name, "success": c.success, "runtime": c.seconds} for c in calls
            ],
            "rollout_state": {
                "rewards": rewards,
                "step_count": len(calls),
                "done": self.done,
                "info": self.info,
            },
            "turn_rewards": rewards,
            "turns": list(map(asdict, self.turns)),
        }
        return stored | {"opening": self.opening} if self.opening else stored


def episode_metrics(tool_infos: Iterable[str | None]) -> dict[str, float]:
    """Under open-instruct's names, over the samples that had tools."""
    episodes = [json.loads(info) for info in tool_infos if info]
    if not episodes:
        return {}
    calls: dict[str, list[dict[str, Any]]] = defaultdict(list, aggregate=[])
    reports: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for episode in episodes:
        for call in episode.get("tool_call_stats") or ():
            calls[call["tool_name"]].append(call)
            calls["aggregate"].append(call)
        for name, metadata in ((episode.get("rollout_state") or {}).get("info") or {}).items():
            if isinstance(metadata, dict):  # A trace imported from open-instruct has other things here.
                reports[name].append({k: v for k, v in metadata.items() if isinstance(v, int | float)})

    metrics: dict[str, float] = {}
    if agents := [episode["agent"] for episode in episodes if episode.get("agent")]:
        metrics |= {f"agent/{name}": fmean(one[name] for one in agents) for name in ("calls", "segments")}
        metrics["agent/failure_rate"] = fmean(bool(one["failure"]) for one in agents)
    for name, made in calls.items():
        metrics[f"tools/{name}/avg_calls_per_rollout"] = len(made) / len(episodes)
        if made:
            metrics[f"tools/{name}/failure_rate"] = fmean(not call["success"] for call in made)
            metrics[f"tools/{name}/avg_runtime"] = fmean(call["runtime"] for call in made)
    for name, numbers in reports.items():
        # An episode that never reported a key counts as 0, or giving up would raise a rate of success.
        for key in sorted({key for one in numbers for key in one}):
            metrics[f"env/{name}/{key}"] = fmean(one.get(key, 0) for one in numbers)
    return metrics
