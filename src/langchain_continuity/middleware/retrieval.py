"""Injects the documents that a retriever returns for the last user message."""

import math
from typing import Any, Unpack

from langchain.tools import ToolRuntime
from langchain_core.runnables import Runnable
from langchain_core.tools import ToolException

from langchain_continuity.io import IO
from langchain_continuity.middleware.base import ContinuityMiddleware
from langchain_continuity.middleware.options import Options
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.request.call import Call
from langchain_continuity.retrieval.refresh import RetrievalPolicy, refresh_documents
from langchain_continuity.retrieval.retriever import RetrieverSource
from langchain_continuity.retrieval.searches import SEARCH_DOCUMENTS, DocumentSearchArgs

_SEARCH_DESCRIPTION = (
    "Search the documents. To read a long one in order, add its source and offset, from 0."
)
# The result holds no document, which would stay in the transcript after access to it is revoked.
_SEARCH_REPLY = (
    "Searched. The matches are among the documents shown. If they are gone, search again."
)


class RetrievalMiddleware(ContinuityMiddleware):
    """Queries a retriever on each user turn, and keeps only documents that it still returns.

    Each document is labelled with the `source` (or else its ID) and the `version` in its metadata.
    The agent also gets a `search_documents` tool, whose results are injected in the same way.

    Example:
        ```python
        RetrievalMiddleware(retriever=vector_store.as_retriever(search_kwargs={"k": 5}))
        ```

    Args:
        retriever: A retriever, or a function that returns one for a runtime context, to isolate
            tenants.
        k: The maximum number of documents per search.
        timeout: The seconds after which a query counts as failed. With None there is no limit, and
            a sync retriever runs in the calling thread.
        max_revalidations: The maximum number of earlier queries that a turn repeats, to confirm
            documents that its own query does not return. An unconfirmed document is removed.
        **options: See `Options`.
    """

    def __init__(
        self,
        *,
        retriever: RetrieverSource,
        k: int = 5,
        timeout: float | None = 30,
        max_revalidations: int = 4,
        **options: Unpack[Options],
    ) -> None:
        if not (isinstance(retriever, Runnable) or callable(retriever)):
            raise TypeError(
                f"retriever must be a retriever or a function, not {type(retriever).__name__}. "
                "For a vector store, pass its as_retriever()."
            )
        if k < 1:
            raise ValueError(f"k must be 1 or more, not {k}")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise ValueError(
                f"timeout must be a number of seconds above 0 or None, not {timeout!r}"
            )
        if max_revalidations < 0:
            raise ValueError(f"max_revalidations must be 0 or more, not {max_revalidations}")
        search_tool = make_tool(
            SEARCH_DOCUMENTS, _SEARCH_DESCRIPTION, DocumentSearchArgs, _acknowledge_search
        )
        super().__init__(search_tool, **options)
        self.retriever = retriever
        self.k = k
        self.timeout = timeout
        self.max_revalidations = max_revalidations

    async def prepare(self, call: Call) -> None:
        policy = RetrievalPolicy(self.retriever, self.k, self.timeout, self.max_revalidations)
        await refresh_documents(call, policy)


async def _acknowledge_search(
    io: IO, runtime: ToolRuntime[Any, Any], query: str, **_: Any
) -> tuple[str, None]:
    """Validate `query`. The next model call runs the search and injects the matches."""
    if not query.strip():
        raise ToolException("Error: query is empty.")
    return _SEARCH_REPLY, None
