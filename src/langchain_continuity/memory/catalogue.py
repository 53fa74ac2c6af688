"""A sorted, searchable snapshot of one user's memories.

The texts are indexed in two segments: a base segment, and a small one for later additions. So a
write does not require indexing and embedding every memory again.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property
from operator import attrgetter

import numpy as np

from langchain_continuity.memory.store import Memory
from langchain_continuity.search.bm25 import (
    BM25Ranker,
    CachingIndex,
    InvertedIndex,
    Postings,
    TextIndexes,
)
from langchain_continuity.text.terms import extract_terms

_MAX_ADDED_TEXTS = 200
"""If the segment of additions would exceed this size, the catalogue is rebuilt."""
_BYTES_PER_MEMORY = 2_000
_BYTES_PER_CHAR = 4

_get_recency_key = attrgetter("saved_at", "key")


class TextSegment:
    """Texts that are indexed and embedded together."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)

    @cached_property
    def index(self) -> InvertedIndex:
        return CachingIndex(self.texts)

    @cached_property
    def digest(self) -> int:
        """A hash of `texts`, valid within this process."""
        return hash(self.texts)


class RowSubsetIndex(InvertedIndex):
    """Behaves as an index of only `rows`, so that a deleted text does not affect any score.

    Args:
        segments: The segments, whose texts are numbered consecutively as rows.
        rows: The row of each text of this index.
    """

    def __init__(self, segments: Sequence[TextSegment], rows: TextIndexes) -> None:
        row_lengths = np.concatenate([segment.index.text_lengths for segment in segments])
        self.text_lengths = row_lengths[rows]
        # The other rows map to one extra index, which `find_postings` discards.
        index_by_row = np.full(len(row_lengths), len(rows))
        index_by_row[rows] = np.arange(len(rows))
        segment_ends = np.cumsum([len(segment.texts) for segment in segments])
        self._segments = segments
        self._row_maps = np.split(index_by_row, segment_ends[:-1])

    def find_postings(self, term: str) -> Postings:
        frequencies = np.zeros(len(self.text_lengths) + 1)
        for segment, index_by_row in zip(self._segments, self._row_maps, strict=True):
            postings = segment.index.find_postings(term)
            frequencies[index_by_row[postings.text_indexes]] = postings.term_frequencies
        return Postings.from_frequencies(frequencies[:-1])


class MemoryCatalogue:
    """An immutable snapshot of `memories`.

    The result of `apply_changes` answers every query as a newly built catalogue would.
    """

    def __init__(self, memories: Iterable[Memory]) -> None:
        self.by_key = {memory.key: memory for memory in memories}
        """Every memory, including the replaced ones."""
        current = (memory for memory in self.by_key.values() if memory.replaced_at is None)
        self.current = sorted(current, key=_get_recency_key, reverse=True)
        """The memories that are not replaced, newest first. All rankings use these indexes."""
        self.rows: TextIndexes = np.arange(len(self.current))
        """For each index in `current`, the row of its text in the concatenated `segments`."""
        self.size_bytes = _BYTES_PER_MEMORY + _estimate_bytes(self.by_key.values())
        self._base_segment = TextSegment(map(self._build_search_text, self.current))
        self._added_segment = TextSegment(())

    @property
    def segments(self) -> list[TextSegment]:
        if self._added_segment.texts:
            return [self._base_segment, self._added_segment]
        return [self._base_segment]

    @cached_property
    def ranker(self) -> BM25Ranker:
        return BM25Ranker(RowSubsetIndex(self.segments, self.rows))

    @cached_property
    def indexes_by_purpose(self) -> dict[str, TextIndexes]:
        """For each purpose, the ascending indexes of its memories in `current`."""
        groups: dict[str, list[int]] = defaultdict(list)
        for index, memory in enumerate(self.current):
            groups[memory.purpose].append(index)
        return {purpose: np.array(indexes, np.intp) for purpose, indexes in groups.items()}

    @cached_property
    def _next_expiry(self) -> datetime | None:
        expiries = (memory.expires_at for memory in self.by_key.values())
        return min(filter(None, expiries), default=None)

    def find_index(self, memory: Memory) -> int:
        """Return the index of `memory` in `current`, or its insertion point."""
        key = _get_recency_key(memory)
        return bisect_left(self.current, True, key=lambda other: _get_recency_key(other) <= key)

    def count_saved_after(self, time: datetime) -> int:
        """Return the number of memories in `current` that were saved after `time`."""
        return bisect_left(self.current, True, key=lambda memory: memory.saved_at <= time)

    def find_expired_keys(self, now: datetime) -> set[str]:
        """Return the keys of the memories that have expired at `now`."""
        if self._next_expiry is None or now < self._next_expiry:
            return set()
        return {key for key, memory in self.by_key.items() if memory.has_expired(now)}

    def find_candidates(self, phrase: str) -> list[Memory]:
        """Return the current memories that contain the rarest term of `phrase`.

        This avoids scanning every memory for `phrase`. If it has no terms, all are returned.
        """
        rarest_term = max(extract_terms(phrase), key=self.ranker.get_idf, default=None)
        if rarest_term is None:
            return self.current
        indexes = np.flatnonzero(self.ranker.compute_match_mask([rarest_term]))
        return [self.current[index] for index in indexes]

    def apply_changes(
        self, changed_keys: Collection[str], memories: Sequence[Memory]
    ) -> MemoryCatalogue:
        """Return a catalogue in which `changed_keys` are removed and `memories` are added.

        Args:
            changed_keys: The keys that were written or deleted.
            memories: What the Store holds under `changed_keys`.
        """
        by_key = self.by_key.copy()
        removed = [by_key.pop(key) for key in changed_keys if key in by_key]
        by_key |= {memory.key: memory for memory in memories}
        # A memory's search text includes its history, so it changes if part of that is removed.
        reindexed = [
            memory for memory in self._find_successors(removed) if memory.key not in changed_keys
        ]
        deleted = [memory for memory in (*removed, *reindexed) if memory.replaced_at is None]
        inserted = [memory for memory in (*memories, *reindexed) if memory.replaced_at is None]
        if len(self._added_segment.texts) + len(inserted) > _MAX_ADDED_TEXTS:
            return MemoryCatalogue(by_key.values())

        updated = self._copy_without_cached_properties()
        updated.by_key = by_key
        updated.current = self.current.copy()
        updated.size_bytes += _estimate_bytes(memories) - _estimate_bytes(removed)
        updated._delete_current(deleted)
        updated._insert_current(inserted)
        return updated

    def _find_successors(self, memories: Iterable[Memory]) -> list[Memory]:
        """Return the current memories whose history includes one of `memories`."""
        history_keys = {memory.key for memory in memories if memory.replaced_at}
        if not history_keys:
            return []
        return [memory for memory in self.current if not history_keys.isdisjoint(memory.replaces)]

    def _copy_without_cached_properties(self) -> MemoryCatalogue:
        duplicate = copy(self)
        for name, attribute in vars(MemoryCatalogue).items():
            if isinstance(attribute, cached_property):
                vars(duplicate).pop(name, None)
        return duplicate

    def _delete_current(self, memories: Iterable[Memory]) -> None:
        """Remove `memories` from `current` and `rows`. Their texts stay in the segments."""
        indexes = sorted(map(self.find_index, memories))
        for index in reversed(indexes):
            del self.current[index]
        self.rows = np.delete(self.rows, indexes)

    def _insert_current(self, memories: Iterable[Memory]) -> None:
        """Insert `memories` into `current` and `rows`, and their texts into the added segment."""
        newest_first = sorted(memories, key=_get_recency_key, reverse=True)
        indexes = [self.find_index(memory) for memory in newest_first]
        for index, memory in zip(reversed(indexes), reversed(newest_first), strict=True):
            self.current.insert(index, memory)
        first_row = len(self._base_segment.texts) + len(self._added_segment.texts)
        self.rows = np.insert(self.rows, indexes, range(first_row, first_row + len(indexes)))
        new_texts = map(self._build_search_text, newest_first)
        self._added_segment = TextSegment([*self._added_segment.texts, *new_texts])

    def _build_search_text(self, memory: Memory) -> str:
        # With the history, "Where I live" finds "I moved to Lisbon" through the replaced text.
        history = [self.by_key[key].text for key in memory.replaces if key in self.by_key]
        return " ".join([memory.purpose, memory.text, *history])


def _estimate_bytes(memories: Collection[Memory]) -> int:
    """Return the approximate in-process size of `memories`, including their index."""
    char_count = sum(len(memory.text) for memory in memories)
    return _BYTES_PER_MEMORY * len(memories) + _BYTES_PER_CHAR * char_count
