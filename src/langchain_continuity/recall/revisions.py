"""Finds the later messages that may revise a match. They are shown with it, and never labelled."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from langchain_continuity.compaction.dialogue import USER_ROLES
from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.recall.history_index import HistoryIndex, is_small_number
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.search.bm25 import Scores, compute_term_weights, extract_key_terms
from langchain_continuity.text.cue_words import find_cues, is_question


class RevisionFinder:
    """Finds revisions for one search.

    Args:
        history: The index of the thread.
        query: The search's query.
        scores: The match score of each message for `query`.
    """

    def __init__(self, history: HistoryIndex, query: str, scores: Scores) -> None:
        self._history = history
        self._messages = history.transcript.parsed_messages
        identifiers = list(filter(_is_identifier, compute_term_weights([query])))
        self._identifier_shapes = set(map(_get_shape, identifiers))
        self._has_identifier = np.zeros(history.stop, np.bool_)
        """For each message, whether it contains one of the query's identifiers."""
        window_mask = history.ranker.compute_match_mask(identifiers)
        self._has_identifier[history.message_indexes[window_mask]] = True
        self._scores = scores
        self._similar_indexes: dict[int, list[int]] = {}

    def find_revisions(self, message_index: int) -> list[int]:
        """Return the indexes of a message's revisions and of theirs, in order."""
        if self._messages[message_index].role == "tool":
            return []
        indexes = {message_index}
        pending = [message_index]
        while pending and len(indexes) <= PARAMETERS.max_matches:
            new_indexes = set(self._find_similar(pending.pop(0))) - indexes
            indexes |= new_indexes
            pending += sorted(new_indexes)
        indexes.update(*map(self._iter_short_replies, {message_index, max(indexes)}))
        return sorted(indexes - {message_index})

    def _find_similar(self, message_index: int) -> list[int]:
        """Return the later messages of a user or of the same role that share the subject."""
        if message_index in self._similar_indexes:
            return self._similar_indexes[message_index]
        roles = (*USER_ROLES, self._messages[message_index].role)
        last_index_by_text = {
            self._messages[index].text: index
            for index in self._find_overlapping(message_index)
            if self._messages[index].role in roles and self._messages[index].text
        }
        indexes = sorted(last_index_by_text.values())
        if len(indexes) > PARAMETERS.max_similar_count:
            min_score = self._scores[message_index] / PARAMETERS.decisive_ratio
            indexes = [index for index in indexes if self._scores[index] >= min_score > 0]
        related_indexes = (
            index for index in reversed(indexes) if not self.has_other_subject(index)
        )
        latest_indexes = list(islice(related_indexes, PARAMETERS.max_similar_count))
        self._similar_indexes[message_index] = latest_indexes
        return latest_indexes

    def _find_overlapping(self, message_index: int) -> list[int]:
        """Return the later messages that share many of a message's rare terms.

        For a short later message, one term that almost no other message has is enough.
        """
        ranker = self._history.ranker
        window_messages = self._history.message_indexes
        shared_weights = np.zeros(ranker.text_count)
        total_weight = 0.0
        indexes: set[int] = set()
        for term in extract_key_terms(
            self._messages[message_index].text[: PARAMETERS.window_chars]
        ):
            postings = ranker.score_term(term)
            shared_weights[postings.text_indexes] += postings.idf
            total_weight += postings.idf
            if len(postings.text_indexes) <= PARAMETERS.max_similar_count and not term.isdigit():
                indexes.update(
                    filter(self._is_short, window_messages[postings.text_indexes].tolist())
                )
        is_similar = shared_weights > PARAMETERS.same_subject_fraction * total_weight
        indexes.update(window_messages[is_similar].tolist())
        return sorted(index for index in indexes if index > message_index)

    def has_other_subject(self, message_index: int) -> bool:
        """Return whether a weak match lacks the query's identifiers, but has one of their form.

        A message that may be a correction, such as "no, 4417", never counts as another subject.
        """
        best_score = self._scores[self._has_identifier].max(initial=0)
        is_weaker = PARAMETERS.decisive_ratio * self._scores[message_index] < best_score
        if self._has_identifier[message_index] or not is_weaker:
            return False
        text = self._messages[message_index].visible_text[: PARAMETERS.window_chars]
        terms = extract_key_terms(text)
        return (
            not self._identifier_shapes.isdisjoint(map(_get_shape, terms))
            and len(terms) > PARAMETERS.max_similar_count
            and find_cues(text).isdisjoint(("change", "negation"))
        )

    def _iter_short_replies(self, message_index: int) -> Iterator[int]:
        """Yield those of the user's next two messages that may revise one without naming it."""
        transcript = self._history.transcript
        message = self._messages[message_index]
        later_indexes = range(message_index + 1, self._history.stop)
        user_indexes = (
            index for index in later_indexes if self._messages[index].role in USER_ROLES
        )
        for distance, index in enumerate(islice(user_indexes, 2)):
            if not self._is_short(index) or self.has_other_subject(index):
                return
            if message.role in USER_ROLES:
                speaker_name = get_speaker_name(transcript, message_index)
                is_reply = get_speaker_name(transcript, index) == speaker_name
            else:
                is_reply = is_question(message.text)
            if (is_reply and not distance) or self._has_change_cue(index):
                yield index

    def _is_short(self, message_index: int) -> bool:
        """Return whether a message is short. One with a change cue may be four times as long."""
        char_count = len(self._messages[message_index].text)
        return char_count <= PARAMETERS.short_chars or (
            char_count <= 4 * PARAMETERS.short_chars and self._has_change_cue(message_index)
        )

    def _has_change_cue(self, message_index: int) -> bool:
        return "change" in find_cues(self._messages[message_index].text[: PARAMETERS.window_chars])


def _is_identifier(term: str) -> bool:
    return any(map(str.isdigit, term)) and not is_small_number(term)


def _get_shape(term: str) -> str:
    """Return `term` with a 0 for each digit, or for each run of digits beside letters."""
    return re.sub(r"\d" if term.isdigit() else r"\d+", "0", term)
