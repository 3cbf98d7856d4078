"""open-instruct's code API, over the sandbox: `python -m grpo_core.sandbox.server`."""

import argparse
import asyncio
import contextlib
import hmac
import ipaddress
import os
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field, ValidationError

from grpo_core.common.errors import InputError
from grpo_core.sandbox.cases import read_assertions, read_stdio_tests
from grpo_core.sandbox.run import Limits, SandboxError, check_sandbox, run_python
from grpo_core.sandbox.testing import run_tests

MAX_BODY_BYTES = 2**26
QUEUE_SECONDS = 30.0

Body = TypeVar("Body", bound=BaseModel)


class _Tests(BaseModel):
    program: str
    tests: Any
    max_execution_time: float = Field(1.0, gt=0, le=600)


class _Code(BaseModel):
    code: str
    timeout: float = Field(3.0, gt=0, le=600)


def create_app(workers: int, token: str | None, unsandboxed: bool = False) -> FastAPI:
    app = FastAPI(openapi_url=None)
    slots = asyncio.Semaphore(workers)

    @contextlib.asynccontextmanager
    async def slot() -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(slots.acquire(), QUEUE_SECONDS)
        except TimeoutError:
            raise HTTPException(429, "every worker is busy", {"Retry-After": "1"}) from None
        try:
            yield
        except SandboxError as error:
            raise HTTPException(503, str(error)) from None
        finally:
            slots.release()

    async def test(request: Request, read: Callable[[Any], Any]) -> dict[str, list]:
        body = await _read(request, _Tests, token)
        try:
            tests = await asyncio.to_thread(read, body.tests)
        except ValueError as error:
            raise HTTPException(422, ascii(str(error))) from None
        async with slot():
            runtimes = await run_tests(body.program, tests, body.max_execution_time, unsandboxed=unsandboxed)
        return {
            "results": [int(seconds is not None) for seconds in runtimes],
            "runtimes": [-1.0 if seconds is None else seconds for seconds in runtimes],
        }

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @app.post("/test_program")
    async def test_program(request: Request) -> dict[str, list]:
        return await test(request, read_assertions)

    @app.post("/test_program_stdio")
    async def test_program_stdio(request: Request) -> dict[str, list]:
        return await test(request, read_stdio_tests)

    @app.post("/execute")
    async def execute(request: Request) -> dict[str, Any]:
        body = await _read(request, _Code, token)
        async with slot():
            outcome = await run_python(body.code, limits=Limits(body.timeout), unsandboxed=unsandboxed)
        error = None
        if outcome.timed_out:
            error = f"Timed out after {body.timeout:g} seconds"
        elif outcome.returncode:
            error = outcome.stderr.strip() or f"Exited with status {outcome.returncode}"
        return {"output": outcome.stdout, "error": error, "success": error is None}

    return app


async def _read(request: Request, model: type[Body], token: str | None) -> Body:
    """The caller is checked before any of the body is read."""
    if token:
        offered = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise HTTPException(401, "send GRPO_CODE_API_TOKEN as `Authorization: Bearer TOKEN`")
    elif "origin" in request.headers:  # A page in the user's browser can reach loopback too.
        raise HTTPException(403, "requests from web pages are refused")
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, one['loc'])) or 'body'}: {one['msg']}" for one in error.errors()]
        raise HTTPException(422, "; ".join(problems)) from None


def check_address(host: str, token: str | None) -> None:
    """Raises InputError if other machines could call with no token."""
    with contextlib.suppress(ValueError):
        if token or host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    raise InputError(f"--host {host} is not loopback: set GRPO_CODE_API_TOKEN, here and for each client.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m grpo_core.sandbox.server", description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="off loopback, GRPO_CODE_API_TOKEN must be set")
    parser.add_argument("--port", type=int, default=1234)
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="programs run at once")
    parser.add_argument("--allow_unsandboxed_code", action="store_true", help="run even with no sandbox")
    args = parser.parse_args()
    if args.workers < 1 or not 0 <= args.port < 2**16:
        parser.error("--workers must be at least 1, and --port at most 65535")
    token = os.environ.get("GRPO_CODE_API_TOKEN", "").strip() or None
    try:
        check_address(args.host, token)
        if not args.allow_unsandboxed_code:
            check_sandbox()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    app = create_app(args.workers, token, args.allow_unsandboxed_code)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False, timeout_graceful_shutdown=5)


if __name__ == "__main__":
    main()
