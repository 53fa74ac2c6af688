"""Combines the indexes of a thread's blocks, and searches only the texts added since last time."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from langchain_continuity.cache import Cache
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.transcript_cache import get_thread_key
from langchain_continuity.search.bm25 import EMPTY_POSTINGS, InvertedIndex, Postings

_BYTES_PER_TERM = 600
_BYTES_PER_POSTING = 16


class _CachedPostings(NamedTuple):
    """A term's postings in a prefix of the thread. Branches of a thread share the cache."""

    postings: Postings
    text_count: int
    message_count: int
    prefix_digest: str


@dataclass
class _PostingsCache:
    by_term: dict[str, _CachedPostings] = field(default_factory=dict)
    size_bytes: int = 0


_CACHES: Cache[_PostingsCache] = Cache(get_size=attrgetter("size_bytes"), has_growing_values=True)


class ThreadIndex(InvertedIndex):
    """The concatenation of `indexes`, which hold the texts of the first `stop` messages."""

    def __init__(self, transcript: Transcript, stop: int, indexes: Sequence[InvertedIndex]) -> None:
        self._transcript = transcript
        self._stop = stop
        self._indexes = [index for index in indexes if len(index.text_lengths)]
        lengths = [index.text_lengths for index in self._indexes]
        self.text_lengths = np.concatenate([np.zeros(0), *lengths])
        self._offsets = [0, *accumulate(map(len, lengths))]
        thread_key = get_thread_key(transcript.messages)
        self._cache = _CACHES.put(thread_key, _CACHES.get(thread_key) or _PostingsCache())

    def find_postings(self, term: str) -> Postings:
        cached = self._cache.by_term.get(term)
        if cached and self._is_valid(cached):
            postings = self._extend_postings(term, cached.postings, cached.text_count)
        else:
            postings = self._extend_postings(term, EMPTY_POSTINGS, 0)
        self._cache.by_term[term] = _CachedPostings(
            postings, self._offsets[-1], self._stop, self._transcript.get_prefix_digest(self._stop)
        )
        self._cache.size_bytes += _BYTES_PER_POSTING * len(postings.text_indexes)
        if cached:
            self._cache.size_bytes -= _BYTES_PER_POSTING * len(cached.postings.text_indexes)
        else:
            self._cache.size_bytes += _BYTES_PER_TERM
        return postings

    def _is_valid(self, cached: _CachedPostings) -> bool:
        return (
            cached.message_count <= self._stop
            and self._transcript.get_prefix_digest(cached.message_count) == cached.prefix_digest
        )

    def _extend_postings(self, term: str, postings: Postings, start: int) -> Postings:
        """Return `postings` plus those of `term` in the texts from the index `start` on."""
        parts = [postings]
        for block in range(bisect_right(self._offsets, start) - 1, len(self._indexes)):
            offset = self._offsets[block]
            part = self._indexes[block].find_postings_from(max(start - offset, 0), term)
            if part.document_frequency:
                parts.append(part._replace(text_indexes=part.text_indexes + offset))
        if len(parts) == 1:
            return postings
        text_indexes, term_frequencies, document_frequencies = zip(*parts, strict=True)
        return Postings(
            np.concatenate(text_indexes),
            np.concatenate(term_frequencies),
            sum(document_frequencies),
        )
