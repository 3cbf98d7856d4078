"""Runs a program that a model wrote: no network, none of the user's files or secrets, and within limits."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.threads import run_coroutine
from grpo_core.sandbox import bubblewrap
from grpo_core.sandbox.supervisor import STRETCH

_SUPERVISOR = (sys.executable, "-I", "-S", str(bubblewrap.PACKAGE / "supervisor.py"))
_START_SECONDS = 60.0
_NO_FILES: Mapping[str, str] = MappingProxyType({})


class SandboxError(RunError):
    """The sandbox itself failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    """On the clock, less any time that the program queued for a CPU."""
    memory_bytes: int = 2**30
    """Of all its processes and temporary files together; and, apart from those, of a lasting folder."""
    processes: int = 32
    """Threads count too."""
    output_bytes: int = 2**20
    """Of stdout, and of stderr. A program that prints more is stopped."""
    file_bytes: int = 2**26
    """Of any one file that it writes."""


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    """Ends with the reason, if the program was stopped for its memory, processes or output."""
    returncode: int
    """Minus the signal, if one ended it."""
    timed_out: bool
    seconds: float


async def run_program(
    argv: Sequence[str],
    *,
    stdin: str = "",
    files: Mapping[str, str] = _NO_FILES,
    limits: Limits = Limits(),
    workdir: str | Path | None = None,
    unsandboxed: bool = False,
) -> Outcome:
    """Runs `argv` in a folder that holds `files`, and ends every process that it started.

    `workdir` is a host folder to use as that folder, so that it lasts between calls. The program may leave
    links in it: read and write its files through this function, never from the host.
    `unsandboxed` lets the program run bare on a machine that has no sandbox. Otherwise that is an InputError.
    """
    missing = await asyncio.to_thread(_why_no_sandbox)
    if missing and not unsandboxed:
        check_sandbox()
    job = {"argv": list(argv), "stdin": stdin, "files": dict(files), **asdict(limits)}
    folder = Path(workdir).resolve() if workdir else None
    return await (_run_bare if missing else _run_sandboxed)(job, folder)


async def run_python(code: str, *, files: Mapping[str, str] = _NO_FILES, **options: Any) -> Outcome:
    """Runs `code` as main.py, with this Python and its packages. The options are `run_program`'s."""
    return await run_program([sys.executable, "-u", "main.py"], files={**files, "main.py": code}, **options)


def check_sandbox() -> None:
    """Raises InputError unless a program really runs in a sandbox on this machine."""
    if reason := _why_no_sandbox():
        raise InputError(
            f"Code that a model wrote needs a sandbox, and {reason}. See docs/code-and-judges.md. "
            "To run it with full access to your files and network, pass --allow_unsandboxed_code"
        )


@functools.cache
def _why_no_sandbox() -> str | None:
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed (`apt install bubblewrap`, or from conda-forge)"
    job = {"argv": [sys.executable, "-c", ""], "stdin": "", "files": {}, **asdict(Limits(_START_SECONDS))}
    try:
        outcome = run_coroutine(_run_sandboxed(job, None))
    except SandboxError as error:
        return f"bubblewrap does not work here: {error}"
    return f"Python does not start in it: {outcome.stderr.strip()[-300:]}" if outcome.returncode else None


async def _run_sandboxed(job: dict[str, Any], workdir: Path | None) -> Outcome:
    as_nobody = bubblewrap.can_become_nobody()
    user = bubblewrap.NOBODY if as_nobody else None
    job = {**job, "user": user, "memory_folders": bubblewrap.memory_folders(workdir)}
    job["disk_folder"] = workdir and bubblewrap.HOME
    command = [shutil.which("bwrap") or "bwrap", *bubblewrap.options(workdir, as_nobody)]
    environment = _environment(bubblewrap.HOME, "/tmp")
    if not as_nobody:
        return await _finish(await _start([*command, *_SUPERVISOR], env=environment), job)

    if workdir:
        os.chown(workdir, bubblewrap.NOBODY, bubblewrap.NOBODY)
    # bubblewrap writes its child's id to one pipe, then waits on the other until the child has its users.
    (info, their_info), (their_gate, gate) = os.pipe(), os.pipe()
    command += ["--info-fd", str(their_info), "--userns-block-fd", str(their_gate), *_SUPERVISOR]
    with open(info, "rb", buffering=0) as info_file, open(gate, "wb"):
        with open(their_info, "wb"), open(their_gate, "rb"):
            process = await _start(command, env=environment, pass_fds=(their_info, their_gate))
        # If this fails, so does bubblewrap, which says why.
        with contextlib.suppress(OSError, ValueError):
            bubblewrap.share_users(json.loads(await _read_to_end(info_file))["child-pid"])
    return await _finish(process, job)


async def _run_bare(job: dict[str, Any], workdir: Path | None) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="grpo-code-", ignore_cleanup_errors=True) as scratch:
        home = str(workdir or scratch)
        process = await _start(_SUPERVISOR, env=_environment(home, scratch), cwd=home)
        return await _finish(process, {**job, "user": None})


def _environment(home: str, scratch: str) -> dict[str, str]:
    path = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return {"PATH": path, "HOME": home, "TMPDIR": scratch, "LANG": "C.UTF-8", **threads}


async def _read_to_end(pipe: Any) -> bytes:
    reader = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    with contextlib.closing(transport):
        return await asyncio.wait_for(reader.read(), _START_SECONDS)


async def _start(command: Sequence[str], **options: Any) -> Process:
    try:
        return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options)
    except OSError as error:
        raise SandboxError(f"the sandbox did not start: {error}") from error


async def _finish(process: Process, job: dict[str, Any]) -> Outcome:
    patience = _START_SECONDS + STRETCH * job["seconds"]
    try:
        report, complaint = await asyncio.wait_for(process.communicate(json.dumps(job).encode()), patience)
    except TimeoutError:
        raise SandboxError(f"the sandbox did not answer within {patience:.0f} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
    try:
        return Outcome(**json.loads(report))
    except ValueError:
        reason = complaint.decode(errors="replace").strip()[-300:] or f"status {process.returncode}"
        raise SandboxError(f"the sandbox failed: {reason}") from None
