"""Searches a whole thread for the `recall` tool."""

from collections.abc import Mapping
from functools import partial
from itertools import filterfalse

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.history_index import get_search_text
from langchain_continuity.recall.history_search import HistorySearch
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.recall.part_excerpts import select_matches
from langchain_continuity.recall.semantic_search import get_semantic_matches
from langchain_continuity.search.bm25 import interleave_rankings
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.token_budget import TokenBudget


def find_passages(
    transcript: Transcript,
    record_store: RecordStore,
    evidence: Mapping[str, str],
    query: str,
    token_budget: TokenBudget,
) -> list[str]:
    """Return the best passages for `query` that the request lacks, then the other matches' refs.

    Args:
        transcript: The thread. Messages from the current tool call on are not searched.
        record_store: The thread's records.
        evidence: By ref, messages of other threads, which are searched too.
        query: The model's query.
        token_budget: Limits the passages, and is charged for them.
    """
    stop = transcript.find_last_index("assistant")
    search = HistorySearch(transcript, record_store, query, stop, evidence)
    semantic_matches = get_semantic_matches(record_store, "", query)
    visible_matches, omitted_matches = _rank_matches(search, query, semantic_matches)
    max_message_tokens = token_budget.remaining_tokens
    if len(omitted_matches) > 1:
        max_message_tokens //= 2

    groups = []
    visible_indexes = []
    # A visible message is searched too, since the request may lack its sources.
    ranking = [*visible_matches, *omitted_matches]
    for group in search.collect(ranking, token_budget, max_message_tokens):
        if not group[0].text:
            visible_indexes.append(group[0].message_index)
        groups.append(group)
        if len(groups) - len(visible_indexes) == PARAMETERS.max_matches:
            break
    messages = sorted([*group for group in groups])
    passages = [message.text for message in messages if message.text]

    other_indexes = list(filterfalse(search.is_needless, omitted_matches))
    for heading, indexes in (
        ("More matches", other_indexes),
        ("Matches shown above", visible_indexes),
    ):
        refs = ", ".join(map(search.transcript.get_ref, indexes[: PARAMETERS.max_matches]))
        line = f"{heading}: {refs}."
        if refs and (token_budget.try_consume(line) or not passages):
            passages.append(line)
    return passages


def _rank_matches(
    search: HistorySearch, query: str, semantic_matches: list[int]
) -> tuple[list[int], list[int]]:
    """Return the indexes of the visible matches and of the omitted ones, each best first."""
    transcript = search.transcript
    is_visible = search.visible_indexes.__contains__
    get_text = partial(get_search_text, transcript)
    scores = search.scores.copy()
    # The user's question matches a query in its own words, and a packet only quotes other messages.
    ignored_indexes = {transcript.last_user_index, *transcript.find_indexes("packet")}
    scores[list(ignored_indexes & search.visible_indexes)] = 0
    visible_matches = interleave_rankings(select_matches(scores, query, get_text), semantic_matches)
    # The omitted matches are selected among themselves, so that visible ones cannot displace them.
    scores[list(search.visible_indexes)] = 0
    omitted_matches = interleave_rankings(
        select_matches(scores, query, get_text), filterfalse(is_visible, semantic_matches)
    )
    return list(filter(is_visible, visible_matches))[: PARAMETERS.max_matches], omitted_matches
