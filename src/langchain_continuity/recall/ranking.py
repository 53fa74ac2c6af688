"""Ranks a thread's messages by what they would add to a new turn, for automatic recall."""

from collections.abc import Container, Sequence

import numpy as np

from langchain_continuity.messages.parsed_message import ParsedMessage, memoize_by_message
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.search.bm25 import Scores, select_top_indexes
from langchain_continuity.text.cue_words import has_first_person_statement
from langchain_continuity.text.terms import extract_terms, truncate_middle

_RADIUS = PARAMETERS.max_matches
_DISTANCES = np.arange(-_RADIUS, _RADIUS + 1)
# An answer mostly follows the words that name its subject, so later neighbors get twice as much.
_NEIGHBOR_WEIGHTS = np.select([_DISTANCES < 0, _DISTANCES > 0], [0.25, 0.5], 1)
_NEIGHBOR_WEIGHTS *= PARAMETERS.neighbor_decay ** np.abs(_DISTANCES)


def rank_messages(
    messages: Sequence[ParsedMessage], query: str, scores: Scores, visible_indexes: Container[int]
) -> list[int]:
    """Return the indexes of the messages to recall, best first.

    A message's rank is `smoothed match score * information / sqrt(size)`.
    """
    smoothed_scores = np.convolve(scores, _NEIGHBOR_WEIGHTS)[_RADIUS:-_RADIUS]
    query_terms = set(extract_terms(truncate_middle(query)))
    ranks = np.zeros(len(scores))
    for index in select_top_indexes(smoothed_scores, PARAMETERS.candidate_count):
        message = messages[index]
        is_dialogue = message.role in ("user", "task", "assistant")
        if index not in visible_indexes and (scores[index] or is_dialogue):
            size = np.clip(len(message.text), PARAMETERS.short_chars, 2 * PARAMETERS.window_chars)
            information = _estimate_information(message, query_terms)
            ranks[index] = smoothed_scores[index] * information / size**0.5
    ranks[ranks <= PARAMETERS.min_relative_rank * ranks.max(initial=0)] = 0
    # Neighbors and short messages must not displace the user's own best matches.
    best_matches = select_top_indexes(scores * (ranks > 0), PARAMETERS.max_similar_count)
    user_matches = (index for index in best_matches if messages[index].role == "user")
    ranking = select_top_indexes(ranks, PARAMETERS.candidate_count)
    return list(dict.fromkeys([*user_matches, *ranking]))


def _estimate_information(message: ParsedMessage, query_terms: set[str]) -> float:
    """Count the terms that the query lacks. Small talk and similar questions have few."""
    if message.role == "tool" or message.tool_calls:
        return PARAMETERS.max_new_terms
    terms, is_about_speaker = _parse_opening(message)
    term_count = min(len(terms - query_terms), PARAMETERS.max_new_terms)
    return term_count * (PARAMETERS.decisive_ratio if is_about_speaker else 1)


@memoize_by_message
def _parse_opening(message: ParsedMessage) -> tuple[frozenset[str], bool]:
    """Return the terms at the start of `message`, and whether it is in the first person."""
    opening = message.text[: PARAMETERS.window_chars // 2]
    return frozenset(extract_terms(opening)), has_first_person_statement(opening)
