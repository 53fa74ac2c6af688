"""An adapter from `ToolRanker` to LangChain's `ToolSearchMiddleware`."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware.tool_search import SearchHit
from langchain.tools import ToolRuntime
from langchain_core.embeddings import Embeddings
from langchain_core.tools import BaseTool

from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.search.bm25 import select_top_indexes
from langchain_continuity.search.embeddings import Embedder
from langchain_continuity.tool_selection.catalogue import ToolRanker
from langchain_continuity.tool_selection.permissions import ToolPolicy, is_allowed
from langchain_continuity.tool_selection.query import ToolQuery

type Runtime = ToolRuntime[Any, Any] | None


class ContinuityToolRetriever:
    """A tool retriever for `ToolSearchMiddleware(retriever=ContinuityToolRetriever())`.

    Args:
        k: The maximum number of tools that a search returns.
        embeddings: Adds semantic similarity to the lexical ranking.
        allow: The policy given to `ToolSelectionMiddleware`, so that no search returns a tool that
            it denies.
    """

    def __init__(
        self, *, k: int = 5, embeddings: Embeddings | None = None, allow: ToolPolicy | None = None
    ) -> None:
        self.k = k
        self.allow = allow
        self._ranker = ToolRanker(Embedder(embeddings) if embeddings else None)

    def retrieve(self, query: str, tools: Sequence[BaseTool], runtime: Runtime) -> list[SearchHit]:
        """Return up to `k` allowed tools that match `query`, best first.

        Args:
            query: The model's search query.
            tools: The tools to search.
            runtime: Provides the runtime context for `allow`.
        """
        return run_blocking(self._search_tools(BLOCKING, query, tools, runtime))

    async def aretrieve(
        self, query: str, tools: Sequence[BaseTool], runtime: Runtime
    ) -> list[SearchHit]:
        """The asynchronous version of `retrieve`."""
        return await self._search_tools(ASYNC, query, tools, runtime)

    async def _search_tools(
        self, io: IO, query: str, tools: Sequence[BaseTool], runtime: Runtime
    ) -> list[SearchHit]:
        context = runtime.context if runtime else None
        allowed_tools = [tool for tool in tools if await is_allowed(io, self.allow, tool, context)]
        scores = await self._ranker.rank_tools(io, allowed_tools, ToolQuery(query), events=[])
        return [
            SearchHit(allowed_tools[index], float(scores.conversation[index]))
            for index in select_top_indexes(scores.conversation, self.k)
        ]
