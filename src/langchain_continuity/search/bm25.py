"""BM25 ranking over words, their inflected forms, and character bigrams.

Indexing only splits on ASCII punctuation and assigns IDs to the raw tokens, which is fast enough
for megabytes. Case, diacritics and suffixes are resolved against the vocabulary of distinct tokens
at query time. Plain numbers are nearly all distinct and have no other forms, so they are searched
for in the text instead.
"""

import math
import string
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, filterfalse, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from langchain_continuity.cache import Cache, memoize_by_text
from langchain_continuity.text.terms import (
    MAX_TERM_CHARS,
    compute_term_similarity,
    count_common_prefix,
    extract_terms,
    is_unspaced,
    normalize_words,
    stem_word,
    truncate_middle,
)

type Scores = NDArray[np.float64]
type TextIndexes = NDArray[np.intp]

_BM25_K1 = 1.2
_BM25_B = 0.6
_MAX_QUERY_TERMS = 120
_BATCH_SIZE = 2_000
_MIN_PREFIX_CHARS = 3
_MAX_PREFIX_CHARS = 5

_DELIMITERS = string.punctuation.encode() + bytes(range(32))
_DELIMITERS_TO_SPACES = bytes.maketrans(_DELIMITERS, b" " * len(_DELIMITERS))
_TEXT_TERMINATOR = b"\xff"  # never occurs in UTF-8


class Postings(NamedTuple):
    """The texts that contain a term. A similar word counts as a fraction of an occurrence."""

    text_indexes: TextIndexes
    term_frequencies: Scores
    document_frequency: float

    @classmethod
    def from_frequencies(cls, frequencies: Scores) -> Postings:
        """Return the postings for `frequencies`, which has the term frequency of every text."""
        text_indexes = frequencies.nonzero()[0]
        term_frequencies = frequencies[text_indexes]
        # float32 values sum exactly in float64, however the texts are partitioned among indexes.
        capped = np.minimum(term_frequencies, 1, dtype=np.float32)
        return cls(text_indexes, term_frequencies, float(np.add.reduce(capped, dtype=np.float64)))


EMPTY_POSTINGS = Postings.from_frequencies(np.zeros(0))


def sum_weights_by_index(
    index_arrays: Sequence[NDArray[np.signedinteger]], weights: Sequence[float]
) -> Scores:
    """Return an array in which `weights[i]` is added at each index in `index_arrays[i]`.

    The array ends at the highest index that occurs.
    """
    repeated_weights = np.array(weights).repeat(list(map(len, index_arrays)))
    sums = np.bincount(np.concatenate(index_arrays), repeated_weights)
    return sums.astype(np.float64, copy=False)


def _build_needle(term: str) -> tuple[str, bool]:
    """Return the substring to find in a vocabulary, and whether it only matches `term` itself."""
    if is_unspaced(term):
        return term, True
    if not term.isalpha() or len(term) < _MIN_PREFIX_CHARS:
        return f" {term} ", True
    # All forms of a word start with the prefix that it shares with its stems.
    prefix_length = max(count_common_prefix(term, *stem_word(term)), _MIN_PREFIX_CHARS)
    if prefix_length >= _MAX_PREFIX_CHARS:
        return term[:_MAX_PREFIX_CHARS], False  # long enough to match inside a compound
    return f" {term[:prefix_length]}", False


class InvertedIndex:
    """An immutable index from words to the texts that contain them.

    Args:
        texts: The texts to index.
        index_numbers: Whether to index plain numbers too, for texts that are searched often.
    """

    def __init__(self, texts: Sequence[str], *, index_numbers: bool = False) -> None:
        self._has_numbers = index_numbers
        self.text_lengths = np.fromiter(map(len, texts), np.float64, len(texts))

        ids_by_token: dict[bytes, int] = defaultdict(count(1).__next__, {_TEXT_TERMINATOR: 0})
        id_batches = [np.zeros(0, np.int32)]
        corpus_batches = [b""]
        for start in range(0, len(texts), _BATCH_SIZE):
            encoded = [text.encode(errors="replace") for text in texts[start : start + _BATCH_SIZE]]
            batch = (b" %b " % _TEXT_TERMINATOR).join([*encoded, b""])
            batch = batch.translate(_DELIMITERS_TO_SPACES)
            corpus_batches.append(batch)
            tokens = batch.split()
            if not index_numbers:
                tokens = list(filterfalse(bytes.isdigit, tokens))
            batch_ids = map(ids_by_token.__getitem__, tokens)
            id_batches.append(np.fromiter(batch_ids, np.int32, len(tokens)))
        self._corpus = b" ".join(corpus_batches)
        corpus_bytes = np.frombuffer(self._corpus, np.uint8)
        self._text_end_offsets = np.flatnonzero(corpus_bytes == _TEXT_TERMINATOR[0])

        # `_postings` has the text index of every token occurrence, grouped by token ID.
        token_ids = np.concatenate(id_batches)
        text_indexes = np.cumsum(token_ids == 0, dtype=np.int32)
        # Sorting each pair packed into one integer takes a third of the time of an argsort.
        self._postings = np.sort(token_ids.astype(np.int64) << 32 | text_indexes).astype(np.int32)
        self._posting_offsets = np.concatenate([[0], np.cumsum(np.bincount(token_ids))])

        # `_vocabulary` has one line per token ID from 1, and a space on both sides of every word.
        del ids_by_token[_TEXT_TERMINATOR]
        self._vocabulary = " " + normalize_words(b" \n ".join(ids_by_token).decode()) + " "
        code_points = np.frombuffer(self._vocabulary.encode("utf-32-le"), np.uint32)
        self._line_end_offsets = np.flatnonzero(code_points == ord("\n"))

    def find_postings(self, term: str) -> Postings:
        """Return the postings of `term` and of similar words."""
        return self.find_postings_from(0, term)

    def find_postings_from(self, start_index: int, term: str) -> Postings:
        """Return the postings of `term` and of similar words in the texts from `start_index` on."""
        index_arrays: list[NDArray[np.signedinteger]] = []
        weights = []
        posting_offsets = self._posting_offsets
        for offset, similarity in self._find_similar_words(term):
            token_id = bisect_left(self._line_end_offsets.data, offset) + 1
            index_arrays.append(
                self._postings[posting_offsets[token_id] : posting_offsets[token_id + 1]]
            )
            weights.append(similarity)
        if not self._has_numbers and term.isascii() and term.isdigit():
            text_indexes = self.find_verbatim(term)
            if len(text_indexes):
                index_arrays.append(text_indexes)
                weights.append(1.0)
        if not index_arrays:
            return EMPTY_POSTINGS
        frequencies = sum_weights_by_index(index_arrays, weights)
        frequencies[:start_index] = 0
        return Postings.from_frequencies(frequencies)

    def find_verbatim(self, token: str, max_count: float = math.inf) -> TextIndexes:
        """Return the text index of each case-sensitive occurrence of `token`, up to `max_count`."""
        needle = b" %b " % token.encode(errors="replace")
        offsets: list[int] = []
        offset = -1
        while len(offsets) < max_count and (offset := self._corpus.find(needle, offset + 1)) >= 0:
            offsets.append(offset)
        if not offsets:
            return EMPTY_POSTINGS.text_indexes
        return self._text_end_offsets.searchsorted(offsets)

    def _find_similar_words(self, term: str) -> Iterator[tuple[int, float]]:
        """Yield the vocabulary offset and the similarity of each word that is similar to `term`."""
        vocabulary = self._vocabulary
        needle, is_exact = _build_needle(term)
        offset = vocabulary.find(needle)
        while offset >= 0:
            if is_exact:
                yield offset, 1.0
                offset = vocabulary.find(needle, offset + 1)
                continue
            word_start = vocabulary.rfind(" ", 0, offset + 1) + 1
            word_end = vocabulary.find(" ", offset + 1)
            word = vocabulary[word_start:word_end]
            if len(word) < MAX_TERM_CHARS and (similarity := compute_term_similarity(term, word)):
                yield offset, similarity
            offset = vocabulary.find(needle, word_end)


class CachingIndex(InvertedIndex):
    """An index that caches the postings of each term, for `texts` that are searched repeatedly."""

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__(texts)
        self._postings_by_term: Cache[Postings] = Cache(
            get_size=lambda postings: 16 * len(postings.text_indexes) + 300
        )

    def find_postings(self, term: str) -> Postings:
        if postings := self._postings_by_term.get(term):
            return postings
        return self._postings_by_term.put(term, super().find_postings(term))


class ScoredPostings(NamedTuple):
    """The texts that contain a term or a similar word, with the term's BM25 score in each."""

    text_indexes: TextIndexes
    term_scores: Scores
    idf: float
    term_frequencies: Scores


class BM25Ranker:
    """Scores the texts of an index.

    Args:
        index: The index that supplies postings and text lengths.
    """

    def __init__(self, index: InvertedIndex) -> None:
        self.index = index
        self.text_count = len(index.text_lengths)
        self._postings_by_term: Cache[ScoredPostings] = Cache(
            get_size=lambda postings: 24 * len(postings.text_indexes) + 500
        )

    @cached_property
    def _length_norms(self) -> Scores:
        lengths = self.index.text_lengths
        relative_lengths = lengths / max(lengths.mean(), 1) if self.text_count else lengths
        return _BM25_K1 * (1 - _BM25_B + _BM25_B * relative_lengths)

    def score_term(self, term: str) -> ScoredPostings:
        """Return the postings of `term` with its score in each text."""
        if postings := self._postings_by_term.get(term):
            return postings
        text_indexes, frequencies, document_frequency = self.index.find_postings(term)
        idf = self.compute_idf(document_frequency)
        length_norms = self._length_norms[text_indexes]
        scores = idf * frequencies * (_BM25_K1 + 1) / (frequencies + length_norms)
        postings = ScoredPostings(text_indexes, scores, idf, frequencies)
        return self._postings_by_term.put(term, postings)

    def compute_idf(self, document_frequency: float) -> float:
        """Return the inverse document frequency of a term in `document_frequency` texts."""
        document_frequency = max(document_frequency, 1)
        other_count = max(self.text_count - document_frequency + 0.5, 0.5)
        return math.log(1 + other_count / (document_frequency + 0.5))

    def compute_match_mask(self, terms: Iterable[str]) -> NDArray[np.bool_]:
        """Return, for each text, whether it contains any form of one of `terms`."""
        mask = np.zeros(self.text_count, np.bool_)
        for postings in map(self.score_term, terms):
            mask[postings.text_indexes[postings.term_frequencies >= 1]] = True
        return mask

    def find_matching_indexes(self, term: str) -> TextIndexes:
        """Return the indexes of the texts that contain `term` or a similar word."""
        return self.score_term(term).text_indexes

    def get_idf(self, term: str) -> float:
        """Return the IDF of `term`, which is the score of one match in a text of average length."""
        return self.score_term(term).idf

    def score_texts(self, weights: Mapping[str, float]) -> Scores:
        """Return the score of each text for a query, given as `weights` by term."""
        scores = np.zeros(self.text_count)
        for term, weight in weights.items():
            postings = self.score_term(term)
            np.add.at(scores, postings.text_indexes, weight * postings.term_scores)
        return scores


@memoize_by_text
def extract_key_terms(text: str) -> tuple[str, ...]:
    """Return the distinct terms of `text`: if there are very many, only the first and the last."""
    terms = list(dict.fromkeys(extract_terms(text)))
    del terms[_MAX_QUERY_TERMS // 2 : -_MAX_QUERY_TERMS // 2]
    return tuple(terms)


def compute_term_weights(texts: Iterable[str], decay: float = 0.5) -> dict[str, float]:
    """Return each term's weight: `decay ** i`, where `texts[i]` is the first to contain it."""
    weights: dict[str, float] = {}
    for index, text in enumerate(texts):
        for term in extract_key_terms(truncate_middle(text)):
            weights.setdefault(term, decay**index)
    return weights


def select_top_indexes(scores: Scores, max_count: int, min_score: float = 0.0) -> list[int]:
    """Return the indexes of the `max_count` highest `scores` above `min_score`, best first.

    Ties are ordered by index.
    """
    candidates = np.flatnonzero(scores > min_score)
    if 0 < max_count < len(candidates):  # avoids sorting the candidates that cannot be selected
        threshold = np.partition(scores[candidates], -max_count)[-max_count]
        candidates = candidates[scores[candidates] >= threshold]
    order = np.argsort(-scores[candidates], kind="stable")
    top_indexes: list[int] = candidates[order[:max_count]].tolist()
    return top_indexes


def interleave_rankings[T](*rankings: Iterable[T]) -> list[T]:
    """Merge `rankings` round-robin, without duplicates."""
    items = (*items_at_rank for items_at_rank in zip_longest(*rankings))
    return list(dict.fromkeys(item for item in items if item is not None))


def normalize_scores(scores: Scores) -> Scores:
    """Return `scores` divided by their maximum."""
    return scores / (float(scores.max(initial=0)) or 1)
