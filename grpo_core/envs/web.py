"""Tools for the web: search through Serper and Semantic Scholar, and pages through Jina or Crawl4AI."""

import asyncio
import ipaddress
import os
import re
import socket
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, StringConstraints

from grpo_core.envs.interface import ToolError
from grpo_core.envs.service import Endpoint, Seconds, Service, bearer, read_key

NOTHING_FOUND = "No results."

Query = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Count = Annotated[int, Field(ge=1, le=100)]
Characters = Annotated[int, Field(ge=1)]

JINA_PAGE_STATUSES = (400, 413, 422, 451)
"""The address is wrong, or the page is too large, unreadable or blocked."""


class _Hit(BaseModel):
    title: str | None = None
    link: str | None = None
    snippet: str | None = None
    answer: str | int | float | None = None
    description: str | None = None

    def __str__(self) -> str:
        text = self.answer or self.snippet or self.description
        lines = self.title, text, self.link and f"Source: {self.link}"
        return "\n".join(str(line) for line in lines if line)


class SerperReply(BaseModel):
    searchParameters: dict[str, Any]
    """In every true reply, also one that found nothing."""
    answerBox: _Hit | None = None
    knowledgeGraph: _Hit | None = None
    organic: list[_Hit] = []

    def passages(self) -> list[str]:
        hits = [self.answerBox, self.knowledgeGraph, *self.organic]
        return [str(hit) for hit in hits if hit and str(hit)]


class _Paper(BaseModel):
    title: str | None = None


class _Snippet(BaseModel):
    text: str


class _Match(BaseModel):
    snippet: _Snippet
    paper: _Paper = _Paper()


class SnippetReply(BaseModel):
    data: list[_Match]

    def passages(self) -> list[str]:
        return [f"{match.paper.title or ''}\n{match.snippet.text}".strip() for match in self.data]


class SerperSearch(Service):
    def __init__(
        self,
        num_results: Count = 5,
        api_endpoint: Endpoint = "https://google.serper.dev/search",
        timeout: Seconds = 20,
    ) -> None:
        key = read_key("SERPER_API_KEY", required=True)
        # No refusal is put down to the model: an account that is out of credit gets a 400 too.
        super().__init__(api_endpoint, timeout, {"X-API-KEY": key}, key)
        self._count = num_results

    async def __call__(self, query: Query) -> str:
        """Search the web with Google.

        Args:
            query: What to search for.
        """
        reply = await self.ask("POST", SerperReply, json={"q": query, "num": self._count})
        return "\n\n".join(reply.passages()) or NOTHING_FOUND


class SemanticScholarSearch(Service):
    def __init__(
        self,
        num_results: Count = 10,
        api_endpoint: Endpoint = "https://api.semanticscholar.org/graph/v1/snippet/search",
        timeout: Seconds = 60,
    ) -> None:
        key = read_key("S2_API_KEY")
        headers = {"x-api-key": key} if key else {}
        super().__init__(api_endpoint, timeout, headers, key, lambda status, body: status in (400, 414))
        self._count = num_results

    async def __call__(self, query: Query) -> str:
        """Search the text of scientific papers, and get the passages that match.

        Args:
            query: What to search for, in plain words.
        """
        reply = await self.ask("GET", SnippetReply, params={"query": query, "limit": self._count})
        return "\n\n".join(reply.passages()) or NOTHING_FOUND


def public_url(text: str) -> str:
    """A crawler on the user's own network would also open files and local addresses, if asked."""
    url = text.strip() if "://" in text else f"https://{text.strip()}"
    try:
        parts = urlsplit(url)
        host = _host_of(url).rstrip(".")
        # A name has a dot and ends in a word. Anything else must be a public address in its usual form.
        is_name = re.fullmatch(r"([\w-]+\.)+[a-z][\w-]*", host)
        is_public = not host.endswith((".localhost", ".local", ".internal")) and (is_name or _is_public(host))
        if parts.scheme in ("http", "https") and is_public and "\\" not in url and parts.port != 0:
            return url
    except ValueError:
        pass
    raise _not_public(text)


async def resolved_public_url(text: str) -> str:
    """As `public_url`, and every address that its name stands for must be public too."""
    url = public_url(text)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(_host_of(url), None, type=socket.SOCK_STREAM)
    except socket.gaierror:  # a dead link, or a machine behind a proxy, where only the crawler can resolve it
        return url
    if not all(_is_public(str(address[0])) for *_, address in found):
        raise _not_public(text)
    return url


def _host_of(url: str) -> str:
    return (urlsplit(url).hostname or "").encode("idna").decode()


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_global and not address.is_multicast


def _not_public(text: str) -> ToolError:
    return ToolError(f"{text[:100]!r} is not the address of a public web page.")


def page_text(title: str | None, text: str | None, max_chars: int) -> str:
    page = "\n\n".join(part.strip() for part in (title, text) if part and part.strip())
    return f"{page[:max_chars]}\n[cut short]" if len(page) > max_chars else page or "The page is empty."


class _JinaPage(BaseModel):
    title: str | None = None
    content: str | None


class _JinaReply(BaseModel):
    data: _JinaPage


class JinaBrowse(Service):
    def __init__(
        self,
        max_chars: Characters = 20_000,
        api_endpoint: Endpoint = "https://r.jina.ai/",
        timeout: Seconds = 60,
    ) -> None:
        key = read_key("JINA_API_KEY")
        # The Reader gives up on a slow page first, so that one is not taken for an outage.
        headers = bearer(key) | {"Accept": "application/json", "X-Timeout": str(max(1, int(timeout / 2)))}
        # Its usual timing. Given a limit of 20 s or more, it would wait for a page's network to fall idle.
        headers["X-Respond-Timing"] = "resource-idle"
        super().__init__(api_endpoint, timeout, headers, key, lambda status, _: status in JINA_PAGE_STATUSES)
        self._max_chars = max_chars

    async def __call__(self, url: str) -> str:
        """Read a web page.

        Args:
            url: The page's address.
        """
        request = {"url": await resolved_public_url(url)}
        page = (await self.ask("POST", _JinaReply, json=request)).data
        return page_text(page.title, page.content, self._max_chars)


class _Markdown(BaseModel):
    raw_markdown: str | None = None
    fit_markdown: str | None = None


class _Crawled(BaseModel):
    success: bool
    markdown: _Markdown | str | None = None
    error_message: str | None = None


class _CrawlReply(BaseModel):
    results: list[_Crawled] = Field(min_length=1)


class Crawl4aiBrowse(Service):
    def __init__(
        self, max_chars: Characters = 20_000, api_endpoint: Endpoint | None = None, timeout: Seconds = 60
    ) -> None:
        if not (server := api_endpoint or os.environ.get("CRAWL4AI_API_URL")):
            raise ValueError("give the server's address as api_endpoint in tool_configs, or CRAWL4AI_API_URL")
        key, url = read_key("CRAWL4AI_API_KEY"), server.rstrip("/").removesuffix("/crawl") + "/crawl"
        super().__init__(url, timeout, bearer(key), key, _is_about_the_page)
        self._max_chars = max_chars
        self._config = {"type": "CrawlerRunConfig", "params": {"page_timeout": int(timeout * 500)}}  # ms

    async def __call__(self, url: str) -> str:
        """Open a web page in a browser and read it.

        Args:
            url: The page's address.
        """
        request = {"urls": [await resolved_public_url(url)], "crawler_config": self._config}
        page = (await self.ask("POST", _CrawlReply, json=request)).results[0]
        if not page.success:
            raise ToolError(f"The page could not be read: {(page.error_message or '')[:300]}")
        text = page.markdown
        if isinstance(text, _Markdown):
            text = text.fit_markdown or text.raw_markdown
        return page_text(None, text, self._max_chars)


def _is_about_the_page(status: int, body: str) -> bool:
    """Some versions of the server answer 500 when the one page that they were given fails."""
    return status == 400 or (status == 500 and "Crawl request failed" in body)
