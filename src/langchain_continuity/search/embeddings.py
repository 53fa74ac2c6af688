"""Makes every call to an embedding model, and falls back to lexical search if one fails."""

import logging
from collections.abc import Awaitable, Sequence
from sys import getsizeof

import numpy as np
from langchain_core.embeddings import Embeddings
from langgraph.errors import GraphBubbleUp
from numpy.typing import NDArray

from langchain_continuity.cache import Cache, get_text_key
from langchain_continuity.io import IO
from langchain_continuity.search.bm25 import Scores, select_top_indexes

type Vectors = NDArray[np.float32]

logger = logging.getLogger("langchain_continuity")

MAX_EMBEDDED_TEXTS = 2_000
"""The maximum number of texts that one search embeds."""
_MAX_EMBEDDED_CHARS = 2_000
_MAX_MATCHES = 50
_MIN_FRACTION_OF_BEST_SCORE = 0.5
_MIN_SCORE = 0.05
_NOISE_FLOOR = 0.15


async def catch_embedding_errors[T](operation: Awaitable[T], events: list[str]) -> T | None:
    """Return the result of `operation`, or None if it raises, so that ranking stays lexical.

    A failure is logged and appended to `events`. LangGraph's interrupts propagate.
    """
    try:
        return await operation
    except GraphBubbleUp:
        raise
    except Exception as error:
        logger.warning("The embedding model failed; using lexical ranking only", exc_info=True)
        events.append(f"ranked by words alone: the embeddings raised {type(error).__name__}")
        return None


class Embedder:
    """Embeds texts as unit vectors, and caches the vectors.

    Args:
        embeddings: The embedding model.

    Raises:
        TypeError: `embeddings` lacks `embed_query` or `embed_documents`.
    """

    def __init__(self, embeddings: Embeddings) -> None:
        if not all(hasattr(embeddings, name) for name in ("embed_query", "embed_documents")):
            raise TypeError(
                "`embeddings` must be a LangChain Embeddings object, "
                f"not {type(embeddings).__name__}. "
                "To create one from a model name, use langchain.embeddings.init_embeddings."
            )
        self._embeddings = embeddings
        self._vectors: Cache[Vectors] = Cache(get_size=getsizeof)

    async def embed_texts(self, io: IO, texts: Sequence[str]) -> Vectors:
        """Return a matrix with one row for each of `texts`. Uncached texts take one model call."""
        vectors_by_text = {}
        uncached_texts = []
        for text in dict.fromkeys(texts):
            cached_vector = self._vectors.get(get_text_key(text))
            if cached_vector is None:
                uncached_texts.append(text)
            else:
                vectors_by_text[text] = cached_vector
        if uncached_texts:
            model = self._embeddings
            inputs = [text[:_MAX_EMBEDDED_CHARS] for text in uncached_texts]
            vectors = await io.call(model.embed_documents, model.aembed_documents, inputs)
            for text, vector in zip(uncached_texts, vectors, strict=True):
                unit_vector = _normalize_vector(vector)
                vectors_by_text[text] = self._vectors.put(get_text_key(text), unit_vector)
        return np.array([vectors_by_text[text] for text in texts])

    async def embed_query(self, io: IO, query: str) -> Vectors:
        """Return the vector of `query`."""
        key = ("query", get_text_key(query))
        cached_vector = self._vectors.get(key)
        if cached_vector is not None:
            return cached_vector
        model = self._embeddings
        vector = await io.call(model.embed_query, model.aembed_query, query[:_MAX_EMBEDDED_CHARS])
        return self._vectors.put(key, _normalize_vector(vector))

    async def compute_cosine_similarities(
        self, io: IO, texts: Sequence[str], query: str
    ) -> Vectors:
        """Return the cosine similarity of each of `texts` to `query`."""
        text_vectors = await self.embed_texts(io, texts)
        query_vector = await self.embed_query(io, query)
        similarities: Vectors = text_vectors @ query_vector
        return similarities

    async def score_similarity(
        self, io: IO, texts: Sequence[str], query: str, events: list[str]
    ) -> Scores:
        """Return a score from 0 to 1 for the similarity of each of `texts` to `query`.

        Scores are relative to the median, because each model has its own baseline similarity for
        unrelated texts. If the model fails, all scores are 0 and `events` records the failure.
        """
        if not (texts and query.strip()):
            return np.zeros(len(texts))
        operation = self.compute_cosine_similarities(io, texts, query)
        similarities = await catch_embedding_errors(operation, events)
        if similarities is None:
            return np.zeros(len(texts))
        baseline = min(float(np.quantile(similarities, 0.5, method="lower")), 0.99)
        scores = (similarities.astype(np.float64) - baseline) / (1 - baseline)
        return np.maximum(scores - _NOISE_FLOOR, 0)


def _normalize_vector(vector: Sequence[float]) -> Vectors:
    array = np.asarray(vector, np.float32)
    return array / np.float32(np.linalg.norm(array) or 1)


def select_most_similar(scores: Scores) -> list[int]:
    """Return the indexes of the `scores` that are close to the maximum, best first."""
    min_score = max(_MIN_FRACTION_OF_BEST_SCORE * scores.max(initial=0), _MIN_SCORE)
    return select_top_indexes(scores, _MAX_MATCHES, min_score=min_score)
