"""The BM25 index of a thread's messages. Later searches of the thread reuse its blocks."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.excerpts.document import MAX_DOCUMENT_CHARS, read_document
from langchain_continuity.messages.block_cache import BlockCache
from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.message_parts import MessagePart, get_inline_arguments, list_parts
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.recall.thread_index import ThreadIndex
from langchain_continuity.search.bm25 import (
    BM25Ranker,
    InvertedIndex,
    Scores,
    TextIndexes,
    compute_term_weights,
)

_MIN_OWN_INDEX_CHARS = 50_000
"""A message of this size is indexed once, and not again when its block merges with others."""


class _Block(NamedTuple):
    inverted_index: InvertedIndex
    message_indexes: TextIndexes
    """The index of the message of each window in `inverted_index`."""


class HistoryIndex:
    """Scores the first `stop` messages of `transcript`."""

    def __init__(self, transcript: Transcript, stop: int) -> None:
        blocks = [*group for group in _build_blocks(transcript, stop)]
        self.transcript = transcript
        self.stop = stop
        self.ranker = BM25Ranker(
            ThreadIndex(transcript, stop, [block.inverted_index for block in blocks])
        )
        self.message_indexes: TextIndexes = np.concatenate(
            [np.zeros(0, np.intp), *(block.message_indexes for block in blocks)]
        )
        """The index of the message of each window that `ranker` scores."""

    def score_messages(self, query: str) -> Scores:
        """Return each message's match score: its best window's BM25 score over the query's IDF."""
        weights = compute_term_weights([query])
        window_scores = self.ranker.score_texts(weights)
        # If the query has other terms, a small number only counts beside one of them.
        words = {term: 1.0 for term in weights if not is_small_number(term)}
        if 0 < len(words) < len(weights):
            window_scores *= self.ranker.score_texts(words) > 0
        scores = np.zeros(self.stop)
        np.maximum.at(scores, self.message_indexes, window_scores)
        return scores / (sum(map(self.ranker.get_idf, weights)) or 1)


def is_small_number(term: str) -> bool:
    """Return whether `term` is a number that occurs in many results by chance."""
    return term.isdigit() and len(term) < 4


def get_search_text(transcript: Transcript, message_index: int) -> str:
    """Return the text by which a message is found: its speaker's name and its parts."""
    texts = [*iter_search_texts(part) for part in list_parts(transcript, message_index)]
    if texts and (name := get_speaker_name(transcript, message_index)):
        texts.insert(0, name)
    return " ".join(texts)


def iter_search_texts(part: MessagePart) -> Iterator[str]:
    """Yield the texts by which `part` is found."""
    if part.call:
        yield part.call["name"]
        yield from get_inline_arguments(part.call).values()
    text = part.text[:MAX_DOCUMENT_CHARS]
    if part.call and ("\\u" in text or "\\n" in text or text.startswith("<")):
        # The document's passages have no JSON escapes and no HTML tags.
        for layer in read_document(part.text).iter_layers():
            yield from layer.passages
    else:
        yield text


def _split_windows(text: str) -> list[str]:
    size = PARAMETERS.window_chars
    if 0 < len(text) <= size:
        return [text]
    return [
        text[start : start + size + PARAMETERS.short_chars] for start in range(0, len(text), size)
    ]


@memoize_by_text
def _build_own_index(text: str) -> InvertedIndex:
    return InvertedIndex(_split_windows(text))


@BlockCache
def _build_blocks(transcript: Transcript, start: int, stop: int) -> list[_Block]:
    texts = {index: get_search_text(transcript, index) for index in range(start, stop)}
    blocks = []
    for is_large, run in groupby(texts, lambda index: len(texts[index]) > _MIN_OWN_INDEX_CHARS):
        indexes = list(run)
        if is_large:
            for index in indexes:
                own_index = _build_own_index(texts[index])
                blocks.append(_Block(own_index, np.full(len(own_index.text_lengths), index)))
        else:
            windows = [_split_windows(texts[index]) for index in indexes]
            shared_index = InvertedIndex([*each for each in windows], index_numbers=True)
            blocks.append(_Block(shared_index, np.repeat(indexes, list(map(len, windows)))))
    return blocks
