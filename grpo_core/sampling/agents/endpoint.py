"""The HTTP server that stands in for OpenAI's. A request's key says which episode it belongs to."""

import asyncio
import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from grpo_core.sampling.agents.calls import Refusal
from grpo_core.sampling.agents.chat_completions import ChatCompletions
from grpo_core.sampling.agents.episode import AgentEpisode
from grpo_core.sampling.agents.responses import Responses

MAX_REQUEST_BYTES = 16 * 2**20
_BACKLOG = 4096  # every episode of a step may connect at once


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """They are for the process that it runs in."""
        return nullcontext()


class Endpoint:
    """Construct it inside the event loop that will serve it."""

    def __init__(self, host: str) -> None:
        self._episodes: dict[str, AgentEpisode] = {}
        listener = socket.create_server((host, 0), backlog=_BACKLOG)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
        address, port = listener.getsockname()
        self.url = f"http://{socket.gethostname() if address == '0.0.0.0' else address}:{port}/v1"
        routes = [
            Route("/v1/chat/completions", partial(self._answer, ChatCompletions), methods=["POST"]),
            Route("/v1/responses", partial(self._answer, Responses), methods=["POST"]),
            Route("/v1/models", self._models),
        ]
        app = Starlette(routes=routes, exception_handlers={Refusal: _refuse, HTTPException: _refuse})
        # The client closes an idle connection. If the server did, a request might be on its way.
        options: dict[str, Any] = {"timeout_keep_alive": 86400, "backlog": _BACKLOG}
        options |= {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        options |= {"proxy_headers": False, "server_header": False, "date_header": False}
        self._server = _Server(uvicorn.Config(app, timeout_graceful_shutdown=1, **options))
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @contextmanager
    def key_for(self, episode: AgentEpisode) -> Iterator[str]:
        """It opens nothing once the episode is over."""
        key = f"grpo-{secrets.token_urlsafe(24)}"
        self._episodes[key] = episode
        try:
            yield key
        finally:
            del self._episodes[key]
            episode.end()

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving

    async def _answer(self, api: type[ChatCompletions | Responses], request: Request) -> Response:
        episode, content = self._episode_of(request), bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_REQUEST_BYTES:
                raise episode.full_context(f"The request is over {MAX_REQUEST_BYTES // 2**20} MiB.")
        try:
            body = api.model_validate_json(content)
        except ValidationError as error:
            problem = max(error.errors(), key=lambda one: len(one["loc"]))  # of a union, the nearest miss
            raise Refusal(f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}") from None
        answering = asyncio.create_task(episode.answer(body.call(), body.choices))
        # A reply that the agent has stopped waiting for must be neither trained on nor graded.
        hang_up = asyncio.create_task(_disconnection(request))
        await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if answering.cancel():
            raise Refusal("The client hung up.")
        replies = answering.result()
        if not body.stream:
            return JSONResponse(body.response(replies))
        return Response("".join(map(_event, body.events(replies))), media_type="text/event-stream")

    async def _models(self, request: Request) -> Response:
        self._episode_of(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "grpo-flow"}
        return JSONResponse({"object": "list", "data": [model]})

    def _episode_of(self, request: Request) -> AgentEpisode:
        key = request.headers.get("authorization", "").partition(" ")[2]
        if key not in self._episodes:
            raise Refusal("This is not the key of an episode that is running.", "invalid_api_key", 401)
        return self._episodes[key]


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _event(data: dict[str, Any] | str) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal("Only POST /v1/chat/completions and /v1/responses are served.", "unknown_url", 404)
    described = {"message": str(error), "type": "invalid_request_error", "param": None, "code": error.code}
    return JSONResponse({"error": described}, error.status)
