"""One episode's use of its tools."""

import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace

from grpo_core.envs.instance import EpisodeError, Instance
from grpo_core.envs.interface import StepResult, ToolCall, ToolError
from grpo_core.envs.parsers import Malformed
from grpo_core.envs.pool import Pool
from grpo_core.envs.record import MALFORMED, CallRecord, EpisodeRecord
from grpo_core.envs.rows import Setup


class Session(AsyncExitStack):
    """Each method adds a call to the record's last turn. Only EpisodeError is raised, after adding it.

    An environment is held from its first use to the end, and a tool with no state for one call at a time.
    So an episode that waits for its first turn holds nothing, unless it needed a first observation.
    """

    def __init__(self, setup: Setup, pools: Mapping[str, Pool]) -> None:
        super().__init__()
        self._setup = setup
        self._pools = {name: pools[name] for name in sorted(setup.tools)}
        self._held: dict[str, Instance] = {}
        self._first_observations: list[str] = []
        self.record = EpisodeRecord({name: {} for name in self._pools})
        self.text_environment = next(
            (n for n, pool in self._pools.items() if pool.loaded.kind == "text"), None
        )

    async def begin(self) -> str:
        """Resets the environments now, and returns what they show first. It adds no call."""
        await self._environments()
        return "\n\n".join(filter(None, self._first_observations)).encode(errors="replace").decode()

    async def call(self, call: ToolCall | Malformed) -> str:
        if isinstance(call, Malformed):
            return self._record(CallRecord(MALFORMED, {}, call.problem, 0.0, success=False))
        owner = next(name for name, pool in self._pools.items() if call.name in pool.tool.functions)
        return await self._step(owner, replace(call, id=f"call_{len(self.record.calls)}"))

    async def respond(self, text: str) -> str:
        assert self.text_environment
        return await self._step(self.text_environment, ToolCall(self.text_environment, {}), text)

    async def _step(self, owner: str, call: ToolCall, text: str | None = None) -> str:
        started = time.monotonic()
        try:
            async with AsyncExitStack() as lease:
                if self._pools[owner].loaded.has_state:
                    instance = (await self._environments())[owner]
                else:
                    instance = await lease.enter_async_context(self._pools[owner].lease())
                await self._pools[owner].limiter.wait()
                started = time.monotonic()  # Waiting for the pool or the rate limit is not the tool's time.
                step = await (instance.call(call) if text is None else instance.respond(text))
            failure = None
        except (ToolError, TimeoutError, EpisodeError) as error:
            lost = owner in self._held and self._held[owner].is_broken
            step, failure = StepResult(str(error) or type(error).__name__, done=lost), error
        self.record.done |= step.done
        self.record.info[owner].update(step.metadata)
        seconds, timed_out = round(time.monotonic() - started, 6), isinstance(failure, TimeoutError)
        output = self._record(
            CallRecord(call.name, call.args, step.result, seconds, step.reward, not failure, timed_out)
        )
        if isinstance(failure, EpisodeError):
            raise failure
        return output

    async def _environments(self) -> dict[str, Instance]:
        """All at once and in one order, so that no two episodes each hold what the other waits for."""
        for name, pool in self._pools.items():
            if pool.loaded.has_state and name not in self._held:
                self._held[name] = await self.enter_async_context(pool.lease())
                shown = await self._held[name].reset(self._setup.tools[name])
                if pool.loaded.observes_first:
                    self._first_observations.append(self._held[name].observation(shown))
        return self._held

    def _record(self, call: CallRecord) -> str:
        # Half of a UTF-16 pair can be neither tokenised nor stored.
        call = replace(call, output=call.output.encode(errors="replace").decode())
        self.record.turns[-1].calls.append(call)
        return call.output
