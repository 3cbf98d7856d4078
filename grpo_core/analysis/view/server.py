"""Serves the page and answers its questions, on loopback, to whoever has the token. It changes no run."""

import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import anyio.from_thread
import pyarrow as pa
import uvicorn
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Query,
    Request,
    Response,
)
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from grpo_core.analysis.status import list_runs
from grpo_core.analysis.stored_run import Split
from grpo_core.analysis.view import queries, sql_process
from grpo_core.analysis.view.groups import group_of
from grpo_core.analysis.view.library import Library
from grpo_core.analysis.view.page import embeddable, page_html
from grpo_core.analysis.view.summary import summary_of
from grpo_core.common.errors import GrpoError, InputError

PORT = 4300
_PATIENCE_SECONDS = 0.2  # enough to give the curves of a large run their shape
_MOST_POINTS = 1000
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
Whole = Annotated[int, Query(ge=0, lt=2**62)]


@dataclass(frozen=True)
class View:
    url: str
    token: str

    @property
    def link(self) -> str:
        """Signs a browser in. What follows a # is sent to no server, so the token reaches no log."""
        return f"{self.url}#token={self.token}"


@contextmanager
def serving(folder: str, port: int = PORT) -> Iterator[View]:
    """`folder` holds runs, or is one. Port 0 is any free port."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    with listener, closing(Library(folder)) as library:
        view = View(f"http://127.0.0.1:{listener.getsockname()[1]}/", secrets.token_urlsafe(24))
        config = uvicorn.Config(
            _app(library, view.token), log_config=None, ws="none", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="view", daemon=True)
        thread.start()
        # Each is slow at its first use, which a page would wait for: Arrow then imports pandas.
        pa.array(sql_process.rows_of("SELECT 1 AS one", {}))
        try:
            yield view
        finally:
            server.should_exit = True
            thread.join(10)


def _app(library: Library, token: str) -> FastAPI:
    def check_token(authorization: Annotated[str, Header()] = "") -> None:
        # Not a cookie, which a browser would also send to every other port of this machine.
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "Open the link that `grpo view` printed. It holds this session's token.")

    app, page = FastAPI(openapi_url=None), page_html()
    # Another site could otherwise point its own name at this machine, and read the answers as its own.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(_api(library), prefix="/api", dependencies=[Depends(check_token)])

    @app.get("/")
    def home() -> Response:
        return Response(page, media_type="text/html", headers=_HEADERS)

    @app.exception_handler(GrpoError)
    def explain(_: Request, error: GrpoError) -> Response:
        return _json({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    @app.exception_handler(RequestValidationError)
    def name_the_field(_: Request, error: RequestValidationError) -> Response:
        return _json({"detail": " ".join(f"{one['loc'][-1]}: {one['msg']}." for one in error.errors())}, 400)

    return app


class _Search(queries.Filter, frozen=True):
    run: str
    step: int | None = None
    offset: Whole = 0

    @property
    def filter(self) -> queries.Filter:
        return queries.Filter(**self.model_dump(include=set(queries.Filter.model_fields)))


def _api(library: Library) -> APIRouter:
    api = APIRouter()

    @api.get("/runs")
    def runs() -> Response:
        return _json({"folder": library.url, "runs": list(map(asdict, list_runs(library.url)))})

    @api.get("/summary")
    def summary(run: str, afterwards: BackgroundTasks) -> Response:
        stored, index = library.open(run)
        afterwards.add_task(lambda: index.run.tokenizer)  # which the first step to be opened would wait for
        return _json(summary_of(stored, index, _PATIENCE_SECONDS, _MOST_POINTS))

    @api.get("/matches")
    def matches(request: Request, search: Annotated[_Search, Query()]) -> Response:
        _, index = library.open(search.run)
        read = index.catch_up(search.kind, _PATIENCE_SECONDS)
        return _json(
            {"read": read, "rows": queries.matches_by_step(index, search.filter, _has_left(request))}
        )

    @api.get("/groups")
    def groups(request: Request, search: Annotated[_Search, Query()]) -> Response:
        index = library.index_with(search.run, search.split, search.step)
        return _json(
            queries.matching_groups(index, search.filter, search.step, search.offset, _has_left(request))
        )

    @api.get("/group")
    def group(run: str, split: Split, step: int, group_id: Whole) -> Response:
        index = library.index_with(run, split, step)
        index.make_way()
        return _json(group_of(index.run, index.rows(index.step(split, step)), group_id))

    @api.get("/prompts")
    def prompts(
        run: str,
        split: Split,
        q: str = "",
        dataset: str | None = None,
        verdict: str | None = None,
        offset: Whole = 0,
    ) -> Response:
        return _json(queries.prompts_page(library.open(run)[1], split, q, dataset, verdict, offset))

    @api.get("/visits")
    def visits(run: str, split: Split, prompt_id: str) -> Response:
        return _json(queries.visits_of(library.open(run)[1], split, prompt_id))

    return api


def _has_left(request: Request) -> Callable[[], bool]:
    """Tells a request's thread whether the page has stopped waiting, or the server is stopping."""

    def has_left() -> bool:
        try:
            return anyio.from_thread.run(request.is_disconnected)
        except (RuntimeError, CancelledError):
            return True

    return has_left


def _json(value: Any, status: int = 200) -> Response:
    return Response(embeddable(value), status, _HEADERS, "application/json")
