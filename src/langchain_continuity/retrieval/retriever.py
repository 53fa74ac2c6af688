"""Runs the application's retriever, with a timeout."""

import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp

from langchain_continuity.io import IO
from langchain_continuity.retrieval.documents import RetrievedDocument, select_current_documents
from langchain_continuity.text.terms import truncate_middle

logger = logging.getLogger("langchain_continuity")

type Retriever = Runnable[str, list[Document]]
type RetrieverSource = Retriever | Callable[[Any], Retriever | Awaitable[Retriever]]
type Answer = list[RetrievedDocument] | Exception
"""The current documents for a query, best first, or the error that the query raised."""


async def run_queries(
    io: IO, source: RetrieverSource, context: Any, queries: Iterable[str], timeout: float | None
) -> dict[str, Answer]:
    """Return the answer to each of `queries`, which run concurrently for `timeout` seconds."""
    distinct_queries = list(dict.fromkeys(queries))
    coroutines = [_run_query(io, source, context, query) for query in distinct_queries]
    results = await io.gather(coroutines, timeout)
    answers: dict[str, Answer] = {}
    for query, result in zip(distinct_queries, results, strict=True):
        if isinstance(result, sqlite3.ProgrammingError) and io.is_blocking and timeout:
            # By default a SQLite connection works only in the thread that opened it.
            answers |= await run_queries(io, source, context, [query], timeout=None)
            continue
        if isinstance(result, GraphBubbleUp) or not isinstance(result, list | Exception):
            raise result
        if isinstance(result, Exception):
            logger.warning("The retriever failed", exc_info=result)
        answers[query] = result
    return answers


async def _run_query(
    io: IO, source: RetrieverSource, context: Any, query: str
) -> list[RetrievedDocument]:
    if isinstance(source, Runnable):
        retriever = source
    else:
        retriever = await io.resolve_awaitable(source(context))
    # A retriever may call a model, whose tokens must not appear in the agent's stream.
    config: RunnableConfig = {"tags": [TAG_NOSTREAM]}
    documents = await io.call(retriever.invoke, retriever.ainvoke, truncate_middle(query), config)
    return await io.work(select_current_documents, documents)
