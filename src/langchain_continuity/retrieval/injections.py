"""Inject retrieved documents into the request, each once and within the documents' share."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import NamedTuple

from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.retrieval.documents import (
    ContentKey,
    DocumentFingerprint,
    RetrievedDocument,
)
from langchain_continuity.retrieval.searches import SEARCH_DOCUMENTS, Search, parse_search
from langchain_continuity.text.markup import wrap_in_reserved_tag
from langchain_continuity.text.serialization import compute_digest
from langchain_continuity.text.token_budget import compute_fair_cap

_MIN_EXCERPT_TOKENS = 130
"""A shorter excerpt is of no use, so the lowest-ranked document is excluded instead."""
_NO_ROOM_NOTICE = "A document search found more than there is room to show."
_EXCERPT_HINT = f"{SEARCH_DOCUMENTS} with source and offset=0 reads all of it"


class DocumentInjection(ContextInjection):
    """One document, a part of it, or a notice about a search."""

    family = "document_note"
    section = "documents"

    document: DocumentFingerprint | None = None
    """None for a notice."""
    search_index: int = -1
    """The `Search.message_index` of the last search that found it. -1 in formats 1 and 2."""

    def find_search(self, transcript: Transcript) -> Search | None:
        """Return the search that found the document, if `transcript` still has it."""
        # In formats 1 and 2, an injection precedes the user message that was its query.
        index = self.search_index if self.search_index >= 0 else self.message_index
        return parse_search(transcript, index)


class Match(NamedTuple):
    """A document, and the search that found it."""

    document: RetrievedDocument
    search: Search


def inject_notice(call: Call, notice: str, search: Search) -> None:
    """Inject `notice`, which describes the outcome of `search`."""
    _evict_if_needed(call, _count_injection_tokens(call, notice), _list_new_injections(call))
    _add_notice(call, notice, search)


def inject_documents(call: Call, matches: Sequence[Match]) -> None:
    """Inject the documents of `matches`, best first, that the request does not already contain."""
    covering = _reconcile_injections(call, matches)
    token_counts = {
        match: _count_injection_tokens(call, match.document.full_text) for match in matches
    }

    def find_missing() -> dict[Match, int]:
        """Return the token count of each match that has no covering injection."""
        return {match: count for match, count in token_counts.items() if match not in covering}

    # First retain the injections that were retrieved again. If the missing documents still do not
    # fit, evict those too.
    notices = [injection for injection in _list_new_injections(call) if not injection.document]
    for retained in (list(covering.values()), []):
        required_tokens = sum(find_missing().values())
        if required_tokens:
            _evict_if_needed(call, required_tokens, [*notices, *retained])
        covering = {
            match: injection
            for match, injection in covering.items()
            if call.ledger.get(DocumentInjection, injection.key)
        }
    call.retain_injections(
        replace(injection, search_index=match.search.message_index)
        for match, injection in covering.items()
    )

    missing = find_missing()
    while (rendered := _render_within_share(call, missing)) is None:
        lowest_ranked, _ = missing.popitem()
        label = lowest_ranked.document.label
        call.log.record_exclusion(label, "documents", "over the share for documents")
        if lowest_ranked.search.is_tool_call:
            _add_notice(call, _NO_ROOM_NOTICE, lowest_ranked.search)
    for rank, (match, lines) in enumerate(zip(missing, rendered, strict=True)):
        call.add_injection(
            DocumentInjection,
            lines,
            f"{rank:03}:{compute_digest(lines)}",
            document=match.document.fingerprint,
            search_index=match.search.message_index,
            required_by_index=call.transcript.last_user_index,
        )


def _add_notice(call: Call, notice: str, search: Search) -> None:
    name = f"notice:{compute_digest(notice)}"
    call.add_injection(DocumentInjection, [notice], name, search_index=search.message_index)


def _list_new_injections(call: Call) -> list[DocumentInjection]:
    """Return the injections that no earlier request has held."""
    injections = call.ledger.all(DocumentInjection)
    return [injection for injection in injections if injection.search_index >= call.sent_count]


def _reconcile_injections(call: Call, matches: Sequence[Match]) -> dict[Match, DocumentInjection]:
    """Return the injections that already cover one of `matches`.

    An injection of the same document that lacks the part which its search asks for is removed.
    """
    matches_by_content: dict[ContentKey, list[Match]] = {}
    for match in matches:
        matches_by_content.setdefault(match.document.fingerprint.content_key, []).append(match)
    covering: dict[Match, DocumentInjection] = {}
    for injection in call.ledger.all(DocumentInjection):
        if not injection.document:
            continue
        candidates = matches_by_content.get(injection.document.content_key, [])
        covered = [match for match in candidates if _is_covered(match, injection)]
        covering |= dict.fromkeys(covered, injection)
        if candidates and not covered:
            call.remove_injections([injection], "another part of a document")
    return covering


def _is_covered(match: Match, injection: DocumentInjection) -> bool:
    if match.search.offset is not None:
        return match.document.full_text in injection.text
    return match.document.is_covered(injection.text, match.search.query)


def _evict_if_needed(
    call: Call, required_tokens: int, retained: Sequence[DocumentInjection]
) -> None:
    """Remove all injections except `retained` if `required_tokens` exceeds the remaining share.

    Evicting them all at once avoids invalidating the prompt cache on every turn.
    """
    if required_tokens > _count_remaining_tokens(call):
        injections = call.ledger.all(DocumentInjection)
        evicted = [injection for injection in injections if injection not in retained]
        call.remove_injections(evicted, "older documents making room")


def _render_within_share(call: Call, token_counts: Mapping[Match, int]) -> list[list[str]] | None:
    """Return the lines of each document in `token_counts`, or None if there are too many.

    A document that exceeds an equal part of the remaining share is reduced to an excerpt.
    """
    max_tokens = compute_fair_cap(token_counts.values(), _count_remaining_tokens(call))
    if max_tokens < min(_MIN_EXCERPT_TOKENS, max(token_counts.values(), default=0)):
        return None
    text_tokens = max_tokens - TOKENS_PER_MESSAGE
    rendered = []
    for (document, search), token_count in token_counts.items():
        if token_count <= max_tokens:
            lines = [document.full_text]
        elif search.offset is None:
            lines = document.render_excerpt(search.query, text_tokens, call.counter, _EXCERPT_HINT)
        else:
            lines = document.render_part(search.offset, text_tokens, call.counter)
        if not lines:
            return None
        rendered.append(lines)
    return rendered


def _count_injection_tokens(call: Call, text: str) -> int:
    """Return the tokens of an injection of `text`. Counting may stop once it exceeds the share."""
    share_tokens = call.get_share_tokens("documents")
    return call.counter(wrap_in_reserved_tag(text), share_tokens) + TOKENS_PER_MESSAGE


def _count_remaining_tokens(call: Call) -> int:
    """Return the documents' share minus the tokens of the documents in the request."""
    messages = (message for message in call.request_messages if message.section == "documents")
    return call.get_share_tokens("documents") - call.count_tokens(messages)
