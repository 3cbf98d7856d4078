"""Tools that run what the model wrote: a Python program, or commands in a folder that lasts an episode."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from grpo_core.envs.interface import ServiceError, ToolError
from grpo_core.envs.service import Endpoint, Seconds, Service, bearer, read_key
from grpo_core.sandbox.run import Limits, SandboxError, check_sandbox, run_program

MAX_OUTPUT_CHARS = 20_000
# What a server may add to a program's own limit, for its queue and the network.
_SERVER_SECONDS = 60

# It runs inside the sandbox, because a link that the model made must not be followed on the host.
_EDITOR = """
import json, pathlib, sys
ask = json.load(sys.stdin)
path, command, new = pathlib.Path(ask["path"]), ask["command"], ask["new_str"]
try:
    if command != "view" and not path.resolve().is_relative_to(pathlib.Path.cwd()):
        sys.exit(f"Only files under {pathlib.Path.cwd()} are kept.")
    elif command == "create":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(ask["file_text"])
    elif command == "view" and path.is_dir():
        print(*sorted(child.name + "/" * child.is_dir() for child in path.iterdir()), sep="\\n")
    elif command == "view":
        for number, line in enumerate(path.read_text().splitlines(), 1):
            print(number, line, sep="\\t")
    elif command == "insert":
        lines, at = path.read_text().splitlines(), ask["insert_line"]
        if not 0 <= at <= len(lines):
            sys.exit(f"insert_line must be from 0 to {len(lines)}.")
        path.write_text("\\n".join([*lines[:at], *new.splitlines(), *lines[at:], ""]))
    else:
        text = path.read_text()
        if (count := text.count(ask["old_str"])) != 1:
            sys.exit(f"old_str must occur exactly once, not {count} times.")
        path.write_text(text.replace(ask["old_str"], new))
except (OSError, ValueError) as error:
    sys.exit(str(error))
if command != "view":
    print("Saved", path)
"""


class _Execution(BaseModel):
    output: str
    error: str | None = None
    success: bool


class Python:
    def __init__(
        self, api_endpoint: Endpoint | None = None, timeout: Seconds = 3, unsandboxed: bool = False
    ) -> None:
        self._seconds, self._unsandboxed, self._service = timeout, unsandboxed, None
        if api_endpoint:
            key = read_key("GRPO_CODE_API_TOKEN")
            self._service = Service(api_endpoint, timeout + _SERVER_SECONDS, bearer(key), key)
        elif not unsandboxed:
            check_sandbox()

    async def __call__(self, code: str) -> str:
        """Run a Python program and see what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program.
        """
        if not self._service:
            argv = [sys.executable, "-u", "main.py"]
            return await _run(argv, self._seconds, files={"main.py": code}, unsandboxed=self._unsandboxed)
        # open-instruct's server takes only a whole number of seconds.
        seconds = int(self._seconds) if self._seconds == int(self._seconds) else self._seconds
        ran = await self._service.ask("POST", _Execution, json={"code": code, "timeout": seconds})
        text = _shown(ran.output, ran.error or "")
        if not ran.success:
            raise (TimeoutError if "timed out" in (ran.error or "").lower() else ToolError)(text)
        return text

    async def close(self) -> None:
        if self._service:
            await self._service.close()


class Sandbox:
    def __init__(self, timeout: Seconds = 30, unsandboxed: bool = False) -> None:
        if not unsandboxed:
            check_sandbox()
        self._seconds, self._unsandboxed = timeout, unsandboxed
        self._folder: tempfile.TemporaryDirectory | None = None

    async def reset(self, files: dict[str, str | None] | None = None) -> None:
        await self.close()
        self._folder = tempfile.TemporaryDirectory(prefix="grpo-episode-", ignore_cleanup_errors=True)
        for path, text in (files or {}).items():
            if text is not None:  # Parquet gives every row the files of all rows, as null.
                await self.str_replace_editor("create", path, file_text=text)

    async def execute_bash(self, command: str) -> str:
        """Run a command in a new shell with no network. Only files in the working directory are kept.

        Args:
            command: The Bash command.
        """
        return await self._run(["bash", "-c", 'eval "$(cat)"'], command)  # An argument could be too long.

    async def str_replace_editor(
        self,
        command: Literal["view", "create", "str_replace", "insert"],
        path: str,
        file_text: str = "",
        old_str: str = "",
        new_str: str = "",
        insert_line: int = 0,
    ) -> str:
        """View, create or edit a text file.

        Args:
            command: What to do.
            path: The file, or for view also a folder.
            file_text: For create: the whole text.
            old_str: For str_replace: the text to replace, which must occur exactly once.
            new_str: For str_replace and insert: the new text.
            insert_line: For insert: the line after which it goes, or 0 for the top.
        """
        ask = {"command": command, "path": path, "file_text": file_text, "insert_line": insert_line}
        ask |= {"old_str": old_str, "new_str": new_str}
        return await self._run([sys.executable, "-I", "-S", "-c", _EDITOR], json.dumps(ask))

    async def close(self) -> None:
        if self._folder:
            await asyncio.to_thread(self._folder.cleanup)

    async def _run(self, argv: Sequence[str], stdin: str) -> str:
        assert self._folder
        folder = self._folder.name
        return await _run(argv, self._seconds, stdin=stdin, workdir=folder, unsandboxed=self._unsandboxed)


async def _run(argv: Sequence[str], seconds: float, **options: Any) -> str:
    try:
        outcome = await run_program(argv, limits=Limits(seconds=seconds), **options)
    except SandboxError as error:
        raise ServiceError(str(error)) from error
    if outcome.timed_out:
        raise TimeoutError(_shown(outcome.stdout, f"Timed out after {seconds:g} seconds."))
    if outcome.returncode:
        raise ToolError(_shown(outcome.stdout, outcome.stderr or f"Exit status {outcome.returncode}."))
    return _shown(outcome.stdout, outcome.stderr)


def _shown(output: str, error: str) -> str:
    """The output, then any error on a new line. Of a long text, the two ends tell the most."""
    text = "\n".join(part.removesuffix("\n") for part in (output, error) if part)
    half = MAX_OUTPUT_CHARS // 2
    return text if len(text) <= MAX_OUTPUT_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"
