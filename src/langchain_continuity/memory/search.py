"""Find the memories relevant to a query, and the newer memories that may supersede them."""

from collections.abc import Collection, Sequence

import numpy as np

from langchain_continuity.cache import Cache
from langchain_continuity.memory.catalogue import MemoryCatalogue
from langchain_continuity.memory.store import MemoryNamespace
from langchain_continuity.search.bm25 import (
    Scores,
    compute_term_weights,
    normalize_scores,
    select_top_indexes,
)
from langchain_continuity.search.embeddings import Embedder, Vectors, catch_embedding_errors

type MemoryGroup = list[int]
"""Catalogue indexes, newest first. A memory is injected only together with those before it."""

_STORE_SEARCH_LIMIT = 50
_MAX_STORE_QUERY_CHARS = 2_000
_MIN_SIMILARITY = 0.2
_MIN_MATCH_FRACTION = 0.3
"""A match must score above this fraction of the best score."""
_SAME_TOPIC_FRACTION = 0.5
"""The threshold for a shared topic, as a fraction of the maximum IDF and of the best score."""
_MAX_NEIGHBOURS = 10

_SEGMENT_VECTORS: Cache[Vectors] = Cache()


class MemorySearch:
    """Ranks one catalogue by BM25, and by semantic similarity if that is available.

    Args:
        namespace: Provides similarities if its store has a vector index.
        catalogue: The memories to rank.
        embedder: Provides similarities otherwise.
        events: The list to which an embedding failure is appended.
    """

    def __init__(
        self,
        namespace: MemoryNamespace,
        catalogue: MemoryCatalogue,
        embedder: Embedder | None,
        events: list[str],
    ) -> None:
        self.catalogue = catalogue
        self._namespace = namespace
        self._embedder = embedder
        self._events = events
        self._is_semantic_available = True

    async def find_groups(
        self, query: str, max_matches: int, purposes: Collection[str] | None = None
    ) -> list[MemoryGroup]:
        """Return a group for each of the best matches of `query`, ending with that match.

        One more group follows the best match's newest update to that update's own updates.

        Args:
            query: The text to match.
            max_matches: The most matches to return groups for.
            purposes: The purposes that a match may have. None allows all.
        """
        if not query.strip() or not self.catalogue.current:
            return []
        [(lexical_scores, semantic_scores)] = await self._compute_scores([query])
        scores = normalize_scores(lexical_scores) + normalize_scores(semantic_scores)
        if purposes is not None:
            for purpose, indexes in self.catalogue.indexes_by_purpose.items():
                if purpose not in purposes:
                    scores[indexes] = 0
        matches = select_top_indexes(scores, max_matches, _MIN_MATCH_FRACTION * scores.max())
        groups = await self._group_with_updates(matches)
        if groups and (newest_update := groups[0][0]) not in matches:
            groups += await self._group_with_updates([newest_update])
        return groups

    async def _group_with_updates(self, indexes: Sequence[int]) -> list[MemoryGroup]:
        """Group each of `indexes` with the newest and the most similar later memory on its topic.

        Two memories share a topic if they share a rare term or are semantic neighbours.
        """
        if not indexes:
            return []
        catalogue = self.catalogue
        all_scores = await self._compute_scores([catalogue.current[i].text for i in indexes])
        min_lexical_score = _SAME_TOPIC_FRACTION * catalogue.ranker.compute_idf(1)
        groups = []
        for index, (lexical_scores, semantic_scores) in zip(indexes, all_scores, strict=True):
            lexical_scores[lexical_scores < min_lexical_score] = 0
            neighbours = select_top_indexes(semantic_scores, _MAX_NEIGHBOURS)
            neighbour_scores = np.zeros(len(semantic_scores))
            neighbour_scores[neighbours] = semantic_scores[neighbours]

            newer = slice(catalogue.count_saved_after(catalogue.current[index].saved_at))
            scores = normalize_scores(lexical_scores[newer])
            scores += normalize_scores(neighbour_scores[newer])
            same_topic = np.flatnonzero(scores > _SAME_TOPIC_FRACTION * scores.max(initial=0))
            newest = same_topic[:1].tolist()
            most_similar = select_top_indexes(scores, 1)
            groups.append(sorted({*newest, *most_similar, index}))
        return groups

    async def _compute_scores(self, queries: Sequence[str]) -> list[tuple[Scores, Scores]]:
        """Return the lexical and the semantic scores of all memories, for each of `queries`."""
        lexical_scores = await self._namespace.io.work(self._compute_lexical_scores, queries)
        similarities = None
        if self._is_semantic_available:
            similarities = await catch_embedding_errors(
                self._compute_similarities(queries), self._events
            )
        if similarities is None:
            self._is_semantic_available = False
            similarities = np.zeros((len(queries), len(self.catalogue.current)))
        return list(zip(lexical_scores, map(_subtract_median, similarities), strict=True))

    def _compute_lexical_scores(self, queries: Sequence[str]) -> list[Scores]:
        ranker = self.catalogue.ranker
        return [ranker.score_texts(compute_term_weights([query])) for query in queries]

    async def _compute_similarities(self, queries: Sequence[str]) -> Scores | None:
        """Return a row per query and a column per memory, or None if there are no embeddings."""
        similarities = await self._search_vector_index(queries)
        if similarities is None and self._embedder is not None:
            return await self._compare_embeddings(self._embedder, queries)
        return similarities

    async def _search_vector_index(self, queries: Sequence[str]) -> Scores | None:
        """Return the similarities from the store's vector index, or None if it returns none."""
        catalogue = self.catalogue
        truncated_queries = [query[:_MAX_STORE_QUERY_CHARS] for query in queries]
        results = await self._namespace.search_similar(truncated_queries, _STORE_SEARCH_LIMIT)
        if not any(results):
            return None
        similarities = np.zeros((len(queries), len(catalogue.current)))
        for row, similarity_by_key in zip(similarities, results, strict=True):
            for key, similarity in similarity_by_key.items():
                memory = catalogue.by_key.get(key)
                if memory and memory.replaced_at is None:
                    row[catalogue.find_index(memory)] = similarity
        return similarities

    async def _compare_embeddings(self, embedder: Embedder, queries: Sequence[str]) -> Scores:
        """Return the similarities according to `embedder`. Each segment is embedded once."""
        io = self._namespace.io
        query_vectors = np.array([await embedder.embed_query(io, query) for query in queries])
        segment_similarities = []
        for segment in self.catalogue.segments:
            cache_key = (embedder, segment.digest)
            vectors = _SEGMENT_VECTORS.get(cache_key)
            if vectors is None:
                vectors = await embedder.embed_texts(io, segment.texts)
                _SEGMENT_VECTORS.put(cache_key, vectors)
            segment_similarities.append(vectors @ query_vectors.T)
        similarities = np.concatenate(segment_similarities)[self.catalogue.rows]
        return np.asarray(similarities.T, dtype=np.float64)


def _subtract_median(similarities: Scores) -> Scores:
    """Return each similarity's excess over the median, or 0 if it is below `_MIN_SIMILARITY`.

    A query that is equally similar to all memories is evidence for none of them.
    """
    nonzero = similarities[similarities != 0]
    median = np.quantile(nonzero, 0.5, method="lower") if len(nonzero) > 1 else 0
    return np.where(similarities < _MIN_SIMILARITY, 0.0, np.maximum(similarities - median, 0))
