"""Rank tools by their relevance to a conversation.

The lexical and the semantic score both measure how unlikely a match is to be chance, so they are
added without weights. A rare term scores highly, and so does a tool that is far more similar than
the rest. The more informative of the two scores therefore dominates.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from langchain_core.tools import BaseTool

from langchain_continuity.cache import Cache
from langchain_continuity.io import IO
from langchain_continuity.search.bm25 import BM25Ranker, InvertedIndex, Scores, normalize_scores
from langchain_continuity.search.embeddings import Embedder, Vectors, catch_embedding_errors
from langchain_continuity.text.terms import normalize_words
from langchain_continuity.tool_selection.implied_tools import ImpliedTools
from langchain_continuity.tool_selection.query import (
    ToolQuery,
    compute_query_weights,
    get_synonyms,
    replace_literals,
)
from langchain_continuity.tool_selection.schemas import iter_parameter_texts

# Weights, relative to 1 for a term of the last user message that occurs in a tool's description.
_NAME_WEIGHT = 0.7
_SYNONYM_WEIGHT = 0.5
_EARLIER_TEXT_WEIGHT = 0.25
_EARLIER_TEXT_DECAY = 0.7

_USED_TOOL_BONUS = 0.1
"""Added to the normalized score of the most recently called tool."""
_USED_TOOL_DECAY = 0.8
_NAME_VECTOR_WEIGHT = 0.4
"""The weight of the embedding of a tool's name, relative to that of its name and description."""
_MAX_EMBEDDED_CLAUSES = 8
"""Each clause costs a call to the embedding model. The shorter ones get a lexical score only."""
_MIN_SIMILARITY_STD = 1e-3
"""Similarities with a lower standard deviation do not distinguish any tool."""


class ToolScores(NamedTuple):
    """Two scores for each tool, both as a fraction of the best score."""

    conversation: Scores
    """For the last user message, the earlier messages and the tools already called."""
    request: Scores
    """For the last user message alone."""


class ToolCatalogue:
    """The search indexes of `tools`. All scores are in the order of `tools`."""

    def __init__(self, tools: Sequence[BaseTool]) -> None:
        self.tools = tools
        self.index_by_name = {tool.name: index for index, tool in enumerate(tools)}
        parameter_texts = [" ".join(iter_parameter_texts(tool.args_schema)) for tool in tools]
        # Repeating the name and the description weights them above the parameters.
        search_texts = [
            f"{tool.name} {tool.description} " * 2 + parameter_text
            for tool, parameter_text in zip(tools, parameter_texts, strict=True)
        ]
        self._name_ranker = BM25Ranker(InvertedIndex([tool.name for tool in tools]))
        self._text_ranker = BM25Ranker(InvertedIndex(search_texts))
        self.implied_tools = ImpliedTools(tools, parameter_texts, self._name_ranker)
        self._vectors: Vectors | None = None

    def compute_lexical_scores(self, text: str) -> Scores:
        """Return each tool's BM25 score for the terms of `text` and their synonyms."""
        weights = compute_query_weights(text)
        synonym_weights = {term: weight for term, weight in weights.items() if get_synonyms(term)}
        scores = self._score_terms(
            {term: weight for term, weight in weights.items() if term not in synonym_weights}
        )
        for term, weight in synonym_weights.items():
            scores += weight * self._score_best_synonym(term)
        return scores

    async def compute_semantic_scores(
        self, io: IO, embedder: Embedder, texts: Sequence[str]
    ) -> dict[str, Scores]:
        """Return, by text, the squared z-score of each tool's similarity, or 0 below the mean.

        A text is omitted if it is blank or does not distinguish any tool.
        """
        if self._vectors is None:
            self._vectors = await self._embed_tools(io, embedder)
        scores_by_text: dict[str, Scores] = {}
        reference_std = None
        for text in texts:
            query = replace_literals(text).strip()
            if not query:
                continue
            query_vector = await embedder.embed_query(io, query)
            similarities = (self._vectors @ query_vector).astype(np.float64)
            std = float(similarities.std())
            if std > _MIN_SIMILARITY_STD:
                # All texts use the first one's deviation, so that a vaguer text scores lower.
                reference_std = reference_std or std
                z_scores = np.maximum(similarities - similarities.mean(), 0) / reference_std
                scores_by_text[text] = z_scores**2
        return scores_by_text

    async def _embed_tools(self, io: IO, embedder: Embedder) -> Vectors:
        names = [" ".join(normalize_words(tool.name).split()) for tool in self.tools]
        descriptions = [
            f"{name}: {tool.description}" for name, tool in zip(names, self.tools, strict=True)
        ]
        vectors = await embedder.embed_texts(io, descriptions + names)
        description_vectors = vectors[: len(names)]
        name_vectors = vectors[len(names) :]
        return description_vectors + np.float32(_NAME_VECTOR_WEIGHT) * name_vectors

    def _score_terms(self, weights: Mapping[str, float]) -> Scores:
        name_scores = self._name_ranker.score_texts(weights)
        return self._text_ranker.score_texts(weights) + _NAME_WEIGHT * name_scores

    def _score_best_synonym(self, term: str) -> Scores:
        """Return each tool's best score for `term` or, at a discount, for one of its synonyms."""
        scores = self._score_terms({term: 1})
        for synonym in get_synonyms(term):
            scores = np.maximum(scores, _SYNONYM_WEIGHT * self._score_terms({synonym: 1}))
        return scores


class ToolRanker:
    """Ranks lists of tools, and caches a `ToolCatalogue` for each list.

    Args:
        embedder: Adds a semantic score to the lexical one.
    """

    def __init__(self, embedder: Embedder | None) -> None:
        self.embedder = embedder
        self._catalogues: Cache[ToolCatalogue] = Cache(has_growing_values=True, max_entries=128)

    async def rank_tools(
        self, io: IO, tools: Sequence[BaseTool], query: ToolQuery, events: list[str]
    ) -> ToolScores:
        """Return the scores of `tools` for `query`. An embedding failure is added to `events`."""
        catalogue = await self._get_catalogue(io, tools)
        clauses = query.clauses
        semantic_scores: dict[str, Scores] = {}
        if self.embedder and len(tools) > 1:
            texts = [query.request, *clauses[:_MAX_EMBEDDED_CLAUSES], *query.earlier_texts]
            scoring = catalogue.compute_semantic_scores(io, self.embedder, texts)
            semantic_scores = await catch_embedding_errors(scoring, events) or {}

        def score_text(text: str) -> Scores:
            return catalogue.compute_lexical_scores(text) + semantic_scores.get(text, 0)

        clause_scores = [score_text(clause) for clause in clauses]
        request_scores = _blend_clause_scores(score_text(query.request), clause_scores)
        scores = request_scores.copy()
        for age, text in enumerate(query.earlier_texts):
            scores += _EARLIER_TEXT_WEIGHT * _EARLIER_TEXT_DECAY**age * score_text(text)
        scores = normalize_scores(scores)
        for age, name in enumerate(query.used_tools):
            if name in catalogue.index_by_name:
                scores[catalogue.index_by_name[name]] += _USED_TOOL_BONUS * _USED_TOOL_DECAY**age

        implied_tools = catalogue.implied_tools
        return ToolScores(
            conversation=implied_tools.boost_scores(query.request, normalize_scores(scores)),
            request=implied_tools.boost_scores(query.request, normalize_scores(request_scores)),
        )

    async def _get_catalogue(self, io: IO, tools: Sequence[BaseTool]) -> ToolCatalogue:
        cache_key = tuple(map(attrgetter("name", "description"), tools))
        catalogue = self._catalogues.get(cache_key)
        if catalogue is None:
            catalogue = self._catalogues.put(cache_key, await io.work(ToolCatalogue, tools))
        return catalogue


def _blend_clause_scores(request_scores: Scores, clause_scores: Sequence[Scores]) -> Scores:
    """Return the mean of `request_scores` and a reward for being the best tool for one clause.

    This gives each intent in a request its own high-ranking tool.
    """
    top_score = float(request_scores.max(initial=0))
    if not clause_scores or not top_score:
        return request_scores
    # A clause whose best match is weak is more likely a remark than an intent.
    rewards = [
        normalize_scores(scores) ** 2 * min(2 * scores.max(), top_score) for scores in clause_scores
    ]
    blended: Scores = (request_scores + np.max(rewards, axis=0)) / 2
    return blended
