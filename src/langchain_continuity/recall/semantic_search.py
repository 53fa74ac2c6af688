"""Adds semantic matches to the searches of the `recall` tool.

Several middlewares add `recall`, and LangChain keeps only one of the instances. The middleware
that has the embeddings therefore searches when the model responds, and stores the matches in a
record for the tool to read.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated

import numpy as np
from langchain_core.messages import BaseMessage
from pydantic import Field

from langchain_continuity.request.builtin_tools import iter_search_calls
from langchain_continuity.request.call import Call
from langchain_continuity.search.bm25 import Scores
from langchain_continuity.search.embeddings import MAX_EMBEDDED_TEXTS, Embedder, select_most_similar
from langchain_continuity.state.record_store import (
    ChecksummedRecord,
    RecordStore,
    compute_prefix_checksum,
)
from langchain_continuity.text.markup import RECALL
from langchain_continuity.tool_results.semantic_search import score_result_parts

type _Search = tuple[str, str, list[int]]
"""A search's ref, its query, and the indexes of the matching messages, rows or passages."""


class SemanticSearchRecord(ChecksummedRecord):
    """The semantic matches for the model's latest searches. `key` is `thread` or `results`."""

    family = "near_searches"

    searches: Annotated[list[_Search], Field(alias="found")]


def normalize_ref(ref: str) -> str:
    """Return `ref` in lowercase, without the brackets and quotes that a model may add."""
    return ref.strip().strip("[]\"'").lower()


async def search_thread(
    call: Call, embedder: Embedder, response_messages: Sequence[BaseMessage]
) -> None:
    """Store the matching messages for each `recall` search without a ref in the response."""
    searches: list[_Search] = []
    for ref, query in _iter_recall_searches(response_messages):
        if not ref:
            scores = await score_messages(call, embedder, query, call.transcript.persisted_count)
            searches.append((ref, query, select_most_similar(scores)))
    _store_searches(call, "thread", searches)


async def search_results(
    call: Call, embedder: Embedder, response_messages: Sequence[BaseMessage]
) -> None:
    """Store the matching rows or passages for each `recall` search of a ref in the response."""
    searches = []
    for ref, query in _iter_recall_searches(response_messages):
        index = call.transcript.resolve_ref(ref)
        if index is not None:
            text = call.transcript.parsed_messages[index].visible_text
            scores = await score_result_parts(call, embedder, text, query)
            searches.append((ref, query, select_most_similar(scores)))
    _store_searches(call, "results", searches)


def get_semantic_matches(record_store: RecordStore, ref: str, query: str) -> list[int]:
    """Return the stored matches for a search. There are none if a reviewer edited the call."""
    for record in record_store.all(SemanticSearchRecord):
        for stored_ref, stored_query, matches in record.searches:
            if stored_ref == ref and stored_query == query:
                return matches
    return []


async def score_messages(call: Call, embedder: Embedder, query: str, stop: int) -> Scores:
    """Return the similarity to `query` of each message before the index `stop`.

    Only the latest user and assistant texts are embedded. Every other message scores 0.
    """
    messages = call.transcript.parsed_messages
    dialogue_indexes = (
        index
        for index in reversed(range(stop))
        if messages[index].role in ("user", "assistant") and messages[index].text
    )
    indexes = list(islice(dialogue_indexes, MAX_EMBEDDED_TEXTS))
    texts = [messages[index].text for index in indexes]
    scores = np.zeros(stop)
    scores[indexes] = await embedder.score_similarity(call.io, texts, query, call.log.events)
    return scores


def _iter_recall_searches(messages: Sequence[BaseMessage]) -> Iterator[tuple[str, str]]:
    """Yield the normalized ref and the query of each `recall` search in `messages`."""
    for tool_call, query in iter_search_calls(messages, RECALL):
        ref = tool_call["args"].get("ref") or ""
        if isinstance(ref, str):
            yield normalize_ref(ref), query


def _store_searches(call: Call, key: str, searches: list[_Search]) -> None:
    if searches:
        checksum = compute_prefix_checksum(call.transcript)
        call.ledger.put(SemanticSearchRecord(key=key, prefix_checksum=checksum, searches=searches))
    else:
        call.ledger.drop(call.ledger.get(SemanticSearchRecord, key))
