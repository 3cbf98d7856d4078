"""Runs inside the sandbox: tries one program on each of its tests, in fresh processes.

Stdin holds a job, then one frame for each test. Stdout gets `READY`, then one JSON line for each test.
The program is a fork of this process, so this process never reads an assertion or an expected output.
It is private, so the program cannot reach its stdin or stdout either.
"""

import hashlib
import json
import os
import re
import select
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from grpo_core.sandbox.assertions import run_test, serve_program
from grpo_core.sandbox.link import read_frame
from grpo_core.sandbox.supervisor import Stopwatch, end_group, nameless_file, set_private

READY = "ready"
PASSED = "passed"

_DECIMAL = re.compile(r"([-+]?)(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?(?:[eE]([-+]?[0-9]{1,9}))?")


def fingerprint(output: str) -> str:
    """Equal for two outputs whose stripped lines match, as text or as lists of exactly equal decimals."""
    digest = hashlib.sha256()
    for line in output.strip().split("\n"):
        numbers = [_DECIMAL.fullmatch(word) for word in line.split()]
        text = " ".join(_canonical(*one.groups("")) for one in numbers if one) if all(numbers) else line
        digest.update(text.strip().encode(errors="replace") + b"\n")
    return digest.hexdigest()


def _canonical(sign: str, whole: str, fraction: str, exponent: str) -> str:
    digits = (whole + fraction).lstrip("0")
    if not (significant := digits.rstrip("0")):
        return "0"
    power = int(exponent or 0) - len(fraction) + len(digits) - len(significant)
    return f"{sign.strip('+')}{significant}e{power}"


def main() -> None:
    set_private(True)
    sys.set_int_max_str_digits(0)
    job = read_frame(0)
    try_once = _try_stdio if job["stdio"] else _try_assertion
    os.write(1, f"{READY}\n".encode())
    failures = 0
    for _ in range(job["count"]):
        result, seconds = try_once(job["program"], job["seconds"])
        os.write(1, f"{json.dumps([result, seconds])}\n".encode())
        failures += result is None
        if failures > job["max_failures"]:
            break


def _try_assertion(program: str, limit: float) -> tuple[str | None, float]:
    (from_test, to_program), (from_program, to_test) = os.pipe(), os.pipe()

    def be_test() -> None:
        test = read_frame(0)
        _keep_only(null, null, from_program, to_program)
        run_test(test, from_program, to_program)

    def be_program() -> None:
        _keep_only(null, null, from_test, to_test)
        set_private(False)
        serve_program(program, from_test, to_test)

    null = os.open(os.devnull, os.O_RDWR)
    pids = _fork(be_test), _fork(be_program)
    for descriptor in (null, from_test, to_program, from_program, to_test):
        os.close(descriptor)
    succeeded, seconds = _wait(limit, *pids)
    return PASSED if succeeded else None, seconds


def _try_stdio(program: str, limit: float) -> tuple[str | None, float]:
    stdin, stdout = nameless_file(read_frame(0).encode(errors="replace")), nameless_file()
    if (pid := os.fork()) == 0:
        _be_script(program, stdin, stdout)
    succeeded, seconds = _wait(limit, pid)
    os.close(stdin)
    with open(stdout, "rb") as file:
        file.seek(0)
        return fingerprint(file.read().decode(errors="replace")) if succeeded else None, seconds


def _be_script(program: str, stdin: int, stdout: int) -> NoReturn:
    """Leaves through the interpreter's own exit, which joins threads and flushes as after any script."""
    os.setpgid(0, 0)
    _keep_only(stdin, stdout)
    set_private(False)
    sys.argv[:] = ["main.py"]
    module = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(program, "main.py", "exec"), vars(module))
    sys.exit(0)


def _fork(body: Callable[[], None]) -> int:
    """The child exits with status 0 only if `body` returns."""
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        body()
        os._exit(0)
    finally:
        os._exit(1)


def _keep_only(stdin: int, stdout: int, *others: int) -> None:
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for descriptor in set(range(3, 32)).difference(others):
        os.closerange(descriptor, descriptor + 1)


def _wait(limit: float, *pids: int) -> tuple[bool, float]:
    """Whether the first process exited with status 0 in time, and how long it took. Ends them all."""
    stopwatch, pause = Stopwatch(*pids), 0.0005
    while True:
        seconds = stopwatch.seconds()
        ended, status = os.waitpid(pids[0], os.WNOHANG)
        if ended or seconds > limit:
            break
        select.select([], [], [], pause := min(pause * 1.2, 0.01))
    for pid in pids:
        end_group(pid)
        if pid != ended:
            os.waitpid(pid, 0)
    return bool(ended) and status == 0 and seconds <= limit, seconds
