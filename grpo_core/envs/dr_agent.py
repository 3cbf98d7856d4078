"""DR Tulu's MCP server, under the names that its models call, with results that they can cite."""

import hashlib
import re
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from grpo_core.common.redaction import redact
from grpo_core.envs.interface import Schema, ServiceError, ToolCall, ToolError
from grpo_core.envs.mcp_client import Connection, http_transport
from grpo_core.envs.service import Endpoint, Reply, Seconds
from grpo_core.envs.signatures import Signature
from grpo_core.envs.web import (
    JINA_PAGE_STATUSES,
    NOTHING_FOUND,
    Characters,
    Count,
    Query,
    SerperReply,
    SnippetReply,
    page_text,
    resolved_public_url,
)

Function = Literal["google_search", "snippet_search", "browse_webpage"]

_SEARCHES = {
    "google_search": "serper_google_webpage_search",
    "snippet_search": "semantic_scholar_snippet_search",
}
# The server's tool, and its name for the page's address.
_BROWSERS = {
    "crawl4ai": ("crawl4ai_fetch_webpage_content", "url"),
    "jina": ("jina_fetch_webpage_content", "webpage_url"),
    "serper": ("serper_fetch_webpage_content", "webpage_url"),
}
# The server reports these as it does a bad page, though no page could be read until they are mended.
_BROWSER_IS_DOWN = re.compile(
    r"failed with status (40[123]|429|50[234])\b|Not enough credits|_API_KEY|^Error fetching webpage content"
    r"|^No module named|BrowserType\.launch"
)


class _Page(BaseModel):
    success: bool
    error: str | None = None
    title: str | None = None
    markdown: str | None = None
    content: str | None = None
    text: str | None = None


class DrAgentTools:
    def __init__(
        self,
        server_url: Endpoint = "http://localhost:8000/mcp",
        tool_names: tuple[Function, ...] = ("google_search", "snippet_search", "browse_webpage"),
        browser: Literal["crawl4ai", "jina", "serper"] = "crawl4ai",
        num_results: Count = 10,
        max_chars: Characters = 20_000,
        timeout: Seconds = 100,
    ) -> None:
        self._connection = Connection(partial(http_transport, server_url, {}), timeout)
        self._browser, self._address = _BROWSERS[browser]
        self._count, self._max_chars = num_results, max_chars
        self._signatures: dict[str, Signature] = {name: Signature(getattr(self, name)) for name in tool_names}

    async def reset(self) -> list[Schema]:
        offered = {tool.name for tool in await self._connection.tools()}
        for name in self._signatures:
            if (needed := _SEARCHES.get(name, self._browser)) not in offered:
                raise ValueError(f"{name} needs the server's tool {needed}, which it does not offer")
        return [signature.schema(name) for name, signature in self._signatures.items()]

    async def step(self, call: ToolCall) -> str:
        try:
            arguments = self._signatures[call.name].read(call.args)
        except ValueError as error:
            raise ToolError(f"Wrong arguments for {call.name}: {error}") from None
        return await getattr(self, call.name)(**arguments)

    async def close(self) -> None:
        await self._connection.close()

    async def google_search(self, query: Query) -> str:
        """Search the web."""
        reply = await self._ask(_SEARCHES["google_search"], SerperReply, query=query, num_results=self._count)
        return _citable("snippet", reply.passages())

    async def snippet_search(self, query: Query, limit: Count | None = None, year: str | None = None) -> str:
        """Search the text of scientific papers.

        Args:
            limit: The most passages to return.
            year: A year or a range, such as 2021-2025.
        """
        if year and not re.fullmatch(r"\d{4}-?|(\d{4})?-\d{4}", year):
            raise ToolError("The year must be like 2024, 2021-2025, 2021- or -2025.")
        options = {"limit": limit or self._count} | ({"year": year} if year else {})
        reply = await self._ask(_SEARCHES["snippet_search"], SnippetReply, query=query, **options)
        return _citable("snippet", reply.passages())

    async def browse_webpage(self, url: str) -> str:
        """Read a web page."""
        page = await self._ask(self._browser, _Page, **{self._address: await resolved_public_url(url)})
        if not page.success:
            if _BROWSER_IS_DOWN.search(page.error or ""):
                raise ServiceError(f"{self._browser} failed: {redact(page.error or ''):.300}")
            raise ToolError(f"The page could not be read: {redact(page.error or ''):.300}")
        text = page_text(page.title, page.markdown or page.content or page.text, self._max_chars)
        return _citable("webpage", [text])

    async def _ask(self, tool: str, shape: type[Reply], **arguments: Any) -> Reply:
        text, is_error = await self._connection.call(tool, arguments)
        status = re.search(r"failed with status (\d+)", text) if is_error else None
        if status and int(status[1]) in JINA_PAGE_STATUSES and tool == _BROWSERS["jina"][0]:
            raise ToolError(f"The page could not be read: {redact(text):.300}")
        try:
            # The arguments were checked, so an error is from the service behind the server.
            return shape.model_validate_json(text)
        except ValidationError:
            raise ServiceError(f"{tool} gave no result: {redact(text):.300}") from None


def _citable(tag: str, passages: list[str]) -> str:
    """An id is a hash of its passage, so it is the same in every episode."""
    ids = [hashlib.sha256(passage.encode()).hexdigest()[:8] for passage in passages]
    tagged = [f"<{tag} id={id_}>\n{passage}\n</{tag}>" for id_, passage in zip(ids, passages, strict=True)]
    return "\n".join(tagged) or NOTHING_FOUND
