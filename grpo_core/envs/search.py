"""Search: the web through Serper, and passages of papers through Semantic Scholar."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints

from grpo_core.envs.service import Endpoint, Seconds, Service, ServiceTool, read_key

NOTHING_FOUND = "No results."

Query = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Count = Annotated[int, Field(ge=1, le=100)]


class _Hit(BaseModel):
    title: str | None = None
    link: str | None = None
    snippet: str | None = None
    answer: str | int | float | None = None
    description: str | None = None

    def __str__(self) -> str:
        lines = (
            self.title,
            self.answer or self.snippet or self.description,
            self.link and f"Source: {self.link}",
        )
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


class SerperSearch(ServiceTool):
    def __init__(
        self,
        num_results: Count = 5,
        api_endpoint: Endpoint = "https://google.serper.dev/search",
        timeout: Seconds = 20,
    ) -> None:
        key = read_key("SERPER_API_KEY", required=True)
        # No refusal is put down to the model: an account that is out of credit gets a 400 too.
        self._service, self._count = Service(api_endpoint, timeout, {"X-API-KEY": key}, key), num_results

    async def __call__(self, query: Query) -> str:
        """Search the web with Google.

        Args:
            query: What to search for.
        """
        reply = await self._service.ask("POST", SerperReply, json={"q": query, "num": self._count})
        return "\n\n".join(reply.passages()) or NOTHING_FOUND


class SemanticScholarSearch(ServiceTool):
    def __init__(
        self,
        num_results: Count = 10,
        api_endpoint: Endpoint = "https://api.semanticscholar.org/graph/v1/snippet/search",
        timeout: Seconds = 60,
    ) -> None:
        key = read_key("S2_API_KEY")
        headers = {"x-api-key": key} if key else {}
        self._service = Service(
            api_endpoint, timeout, headers, key, lambda status, body: status in (400, 414)
        )
        self._count = num_results

    async def __call__(self, query: Query) -> str:
        """Search the text of scientific papers, and get the passages that match.

        Args:
            query: What to search for, in plain words.
        """
        reply = await self._service.ask("GET", SnippetReply, params={"query": query, "limit": self._count})
        return "\n\n".join(reply.passages()) or NOTHING_FOUND
