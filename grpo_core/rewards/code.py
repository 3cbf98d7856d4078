"""The `code` and `code_stdio` verifiers: the share of its tests that a response's program passes."""

import asyncio
import math
import os
import re
from dataclasses import asdict
from urllib.parse import urlsplit

import httpx

from grpo_core.common.errors import InputError
from grpo_core.common.slots import Slots
from grpo_core.config.rewards import RewardConfig, is_http_url
from grpo_core.envs.service import bearer, tls
from grpo_core.rewards.outages import ServiceError, with_back_off
from grpo_core.rewards.program import extract_program
from grpo_core.rewards.sample import TextSample, Verdict
from grpo_core.rewards.verifiers.stated import Reply
from grpo_core.sandbox.cases import StdioTest, Tests, read_tests
from grpo_core.sandbox.run import SandboxError, check_sandbox
from grpo_core.sandbox.testing import run_tests

REQUESTS_IN_FLIGHT = 64
SPARE_SECONDS = 120.0
"""What a server gets on top of the tests' own time, to queue and to start."""


def _answer_with_code(sample: TextSample) -> str:
    """An answer span may hold only a remark, with the program before it."""
    span = Reply(sample.answer).narrowed().text
    return span if "```" in span or "```" not in sample.answer else sample.answer


def with_code_ready(config: RewardConfig) -> RewardConfig:
    """Raises InputError if there is nowhere to run code. An address from the environment is filled in.

    The result is for the scorer alone and is never stored, as that address may hold a password.
    """
    if not config.code_api_url and (base := os.environ.get("CODE_API_URL", "").strip()):
        if not is_http_url(base):
            raise InputError("CODE_API_URL should look like http://HOST:PORT")
        return config.model_copy(update={"code_api_url": base})
    if not config.code_api_url and not config.allow_unsandboxed_code:
        check_sandbox()
    return config


class CodeRewards:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        sandboxes = config.num_reward_workers or max((os.cpu_count() or 1) // 2, 2)
        self.slots = Slots(REQUESTS_IN_FLIGHT if config.code_api_url else sandboxes)

    async def verdict(self, name: str, sample: TextSample, ground_truth: str) -> Verdict:
        config, answer = self._config, _answer_with_code(sample)
        async with self.slots.take():
            tests = await asyncio.to_thread(read_tests, name, ground_truth)
            program = await asyncio.to_thread(extract_program, answer, tests)
            if not program.strip():
                return Verdict(0.0)
            run = self._ask_server if config.code_api_url else self._run_here
            try:
                runtimes = await with_back_off(lambda: run(program, tests))
            except ServiceError as error:
                return Verdict(error=str(error))
        passes = [seconds for seconds in runtimes if seconds is not None]
        if len(passes) / len(tests) < config.code_pass_rate_reward_threshold:
            return Verdict(0.0)
        if config.code_apply_perf_penalty:
            limit = config.code_max_execution_time
            return Verdict(sum(min(max(1 - seconds / limit, 0), 1) for seconds in passes) / len(tests))
        return Verdict(len(passes) / len(tests))

    async def _run_here(self, program: str, tests: Tests) -> list[float | None]:
        config = self._config
        # Past this many failures the score is 0 already. The margin is for rounding.
        failures = math.floor(len(tests) * (1 - config.code_pass_rate_reward_threshold) + 1e-6)
        seconds, unsandboxed = config.code_max_execution_time, config.allow_unsandboxed_code
        try:
            return await run_tests(program, tests, seconds, max_failures=failures, unsandboxed=unsandboxed)
        except SandboxError as error:
            raise ServiceError(str(error)) from None

    async def _ask_server(self, program: str, tests: Tests) -> list[float | None]:
        seconds = self._config.code_max_execution_time
        url = _endpoint(self._config.code_api_url or "", stdio=isinstance(tests[0], StdioTest))
        sent = [asdict(test) if isinstance(test, StdioTest) else test for test in tests]
        body = {"program": program, "tests": sent, "max_execution_time": seconds}
        headers = bearer(os.environ.get("GRPO_CODE_API_TOKEN", "").strip())
        patience = SPARE_SECONDS + 2 * seconds * len(tests)
        try:
            async with asyncio.timeout(patience), httpx.AsyncClient(verify=tls(), timeout=None) as client:
                reply = await client.post(url, json=body, headers=headers)
        except TimeoutError:
            raise ServiceError(f"the code server did not answer within {patience:.0f} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ServiceError(f"the code server could not be reached: {error!r}") from None
        if reply.status_code != 200:
            message = f"the code server answered {reply.status_code}: {reply.text}"
            raise ServiceError(message, reply.status_code, reply.headers)
        return _read_reply(reply, len(tests))


def _endpoint(url: str, stdio: bool) -> str:
    """Either route, or the server's root, stands for both."""
    parts = urlsplit(url)
    root = re.sub(r"(/test_program(_stdio)?)?/*$", "", parts.path, count=1)
    return parts._replace(path=f"{root}/test_program{'_stdio' if stdio else ''}").geturl()


def _read_reply(reply: httpx.Response, count: int) -> list[float | None]:
    try:
        body = reply.json()
        pairs = [(ok, float(took)) for ok, took in zip(body["results"], body["runtimes"], strict=True)]
        if len(pairs) == count and all(ok in (0, 1) and math.isfinite(took) for ok, took in pairs):
            return [took if ok else None for ok, took in pairs]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ServiceError(f"the code server gave no result for each of {count} tests: {reply.text!r}")
