"""Keeps the injected documents equal to what the retriever returns for the current context.

Documents are never written to the transcript, so nothing is derived from them, and removing an
injection removes its document from every later request.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from langchain_continuity.request.call import Call
from langchain_continuity.retrieval.context_digest import compute_context_digest
from langchain_continuity.retrieval.documents import (
    RetrievedDocument,
    is_outdated,
    select_top_documents,
)
from langchain_continuity.retrieval.injections import (
    DocumentInjection,
    Match,
    inject_documents,
    inject_notice,
)
from langchain_continuity.retrieval.retriever import Answer, RetrieverSource, run_queries
from langchain_continuity.retrieval.searches import Search, find_turn_searches
from langchain_continuity.state.record_store import ChecksummedRecord, compute_prefix_checksum

_NO_MATCH_NOTICE = "A document search found nothing."


class RetrievalPolicy(NamedTuple):
    """The options of `RetrievalMiddleware`."""

    retriever: RetrieverSource
    k: int
    timeout: float | None
    max_revalidations: int


class RetrievalRecord(ChecksummedRecord):
    """The messages whose searches have run, and a digest of the context that they ran with."""

    family = "documents_checked"

    context_digest: str


async def refresh_documents(call: Call, policy: RetrievalPolicy) -> None:
    """Run the new searches of `call`, and update its document injections.

    At a new turn or a change of context, every document has to be confirmed by the retriever.
    """
    transcript = call.transcript
    if call.available_tokens < 0:
        call.remove_injections(call.ledger.all(DocumentInjection), "older documents making room")
        return
    context_digest = compute_context_digest(call.context)
    record = call.ledger.get(RetrievalRecord)
    searched_count = 0
    if record and record.context_digest == context_digest:
        searched_count = record.message_count
    must_revalidate = searched_count <= max(transcript.last_user_index, 0)
    searches = find_turn_searches(transcript, searched_count)
    if not (searches or must_revalidate):
        return
    # After a change of context, a long turn repeats only its latest and its unanswered searches.
    searches = [
        search
        for position, search in enumerate(searches)
        if position <= policy.max_revalidations or search.message_index >= call.sent_count
    ]

    answers = await _run_searches(call, policy, searches)
    if must_revalidate:
        await _revalidate_injections(call, policy, answers)
    await call.io.work(_apply_answers, call, searches, answers, policy.k)
    checksum = compute_prefix_checksum(transcript)
    call.ledger.put(RetrievalRecord(prefix_checksum=checksum, context_digest=context_digest))


async def _run_searches(
    call: Call, policy: RetrievalPolicy, searches: Iterable[Search]
) -> dict[str, Answer]:
    queries = [search.query for search in searches]
    return await run_queries(call.io, policy.retriever, call.context, queries, policy.timeout)


async def _revalidate_injections(
    call: Call, policy: RetrievalPolicy, answers: Mapping[str, Answer]
) -> None:
    """Remove each document that is neither in `answers` nor still returned for its own query."""
    transcript = call.transcript
    searches = [
        search
        for injection in _find_unconfirmed(call, answers)
        if (search := injection.find_search(transcript))
    ]
    queries = {search.query: search for search in sorted(searches, reverse=True)}
    pending = [search for query, search in queries.items() if query not in answers]
    if len(pending) > policy.max_revalidations:
        # Dropping several at once avoids invalidating the prompt cache on every turn.
        pending = pending[: min(policy.max_revalidations, 1)]
    if any(isinstance(answer, Exception) for answer in answers.values()):
        pending = []  # A failing retriever would cost a second timeout.
    all_answers = {**answers, **await _run_searches(call, policy, pending)}

    _remove_outdated(call, answers)
    call.remove_injections(_find_unconfirmed(call, all_answers), "a document no longer retrieved")
    turn_notices = [
        injection
        for injection in call.ledger.all(DocumentInjection)
        if not injection.document and injection.search_index >= transcript.last_user_index
    ]
    call.remove_injections(turn_notices, "a change of context")


def _apply_answers(
    call: Call, searches: Sequence[Search], answers: Mapping[str, Answer], k: int
) -> None:
    """Remove the injections that `answers` contradict, and inject the matches of `searches`."""
    _remove_outdated(call, answers)
    for injection in _find_unconfirmed(call, answers):
        original_search = injection.find_search(call.transcript)
        if original_search and original_search.query in answers:
            call.remove_injections([injection], "a document no longer retrieved")

    rankings = []
    for search in searches:
        answer = answers[search.query]
        if isinstance(answer, Exception):
            # The exception's text may hold secrets.
            error_name = type(answer).__name__
            notice = f"The document search failed ({error_name}), so documents may be missing."
            call.log.events.append(notice)
            inject_notice(call, notice, search)
        elif matches := _select_matches(search, answer, k):
            rankings.append(matches)
        elif search.is_tool_call:
            inject_notice(call, _NO_MATCH_NOTICE, search)

    inject_documents(call, _merge_rankings(rankings))


def _select_matches(search: Search, documents: Sequence[RetrievedDocument], k: int) -> list[Match]:
    if search.source:
        documents = [document for document in documents if document.source == search.source]
    if search.offset is not None:
        return [Match(document, search) for document in documents[:1]]
    return [Match(document, search) for document in select_top_documents(documents, k)]


def _merge_rankings(rankings: Sequence[Sequence[Match]]) -> list[Match]:
    """Interleave `rankings` by rank. A document is repeated only for another offset."""
    merged: dict[object, Match] = {}
    for matches in zip_longest(*rankings):
        for match in filter(None, matches):
            merged.setdefault((match.document.fingerprint.content_key, match.search.offset), match)
    return list(merged.values())


def _list_documents(answers: Mapping[str, Answer]) -> list[RetrievedDocument]:
    return [*answer for answer in answers.values() if not isinstance(answer, Exception)]


def _find_unconfirmed(call: Call, answers: Mapping[str, Answer]) -> list[DocumentInjection]:
    """Return the injected documents that none of `answers` contains."""
    content_keys = {document.fingerprint.content_key for document in _list_documents(answers)}
    return [
        injection
        for injection in call.ledger.all(DocumentInjection)
        if injection.document and injection.document.content_key not in content_keys
    ]


def _remove_outdated(call: Call, answers: Mapping[str, Answer]) -> None:
    documents = _list_documents(answers)
    for injection in call.ledger.all(DocumentInjection):
        if injection.document and is_outdated(injection.document, documents):
            call.remove_injections([injection], "a newer version of a document")
