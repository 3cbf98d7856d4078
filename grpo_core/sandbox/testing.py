"""Tries a program on tests: assertions, or pairs of input and output."""

import asyncio
import json
import sys

from grpo_core.sandbox.bubblewrap import PACKAGE
from grpo_core.sandbox.cases import MAX_TESTS, StdioTest, Tests
from grpo_core.sandbox.harness import PASSED, READY, fingerprint
from grpo_core.sandbox.link import frame
from grpo_core.sandbox.run import Limits, SandboxError, run_program
from grpo_core.sandbox.supervisor import STRETCH

# Stands in for the package, whose own __init__ is slow to import and not in the sandbox.
_HARNESS = (
    "import sys; package = sys.modules['grpo_core'] = type(sys)('grpo_core'); "
    "package.__path__ = [sys.argv[1]]; from grpo_core.sandbox.harness import main; main()"
)


async def run_tests(
    program: str, tests: Tests, seconds: float, *, max_failures: int = MAX_TESTS, unsandboxed: bool = False
) -> list[float | None]:
    """The seconds that each test took to pass, or None. Past `max_failures`, the rest may be skipped."""
    stdio = any(isinstance(test, StdioTest) for test in tests)
    job = {"program": program, "stdio": stdio, "count": len(tests), "seconds": seconds}
    shown = [test.input if isinstance(test, StdioTest) else test for test in tests]
    outcome = await run_program(
        [sys.executable, "-I", "-c", _HARNESS, str(PACKAGE.parent)],
        stdin="".join(map(frame, [{**job, "max_failures": max_failures}, *shown])),
        limits=Limits(seconds=30 + len(tests) * (seconds * STRETCH + 1), output_bytes=2**22),
        unsandboxed=unsandboxed,
    )
    ready, *lines = outcome.stdout.split("\n")
    # No program has run before that line. After it, whatever ends the harness is the program's doing.
    if ready != READY:
        raise SandboxError(f"the tests did not start: {outcome.stderr.strip()[-300:]}")
    return await asyncio.to_thread(_runtimes, tests, lines[:-1])


def _runtimes(tests: Tests, lines: list[str]) -> list[float | None]:
    runtimes: list[float | None] = [None] * len(tests)
    for index, (test, line) in enumerate(zip(tests, lines, strict=False)):
        result, taken = json.loads(line)
        if result and result == (fingerprint(test.output) if isinstance(test, StdioTest) else PASSED):
            runtimes[index] = taken
    return runtimes
