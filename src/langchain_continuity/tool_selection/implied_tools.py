"""Boost the tools that a task requires although the request does not describe them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from langchain_core.tools import BaseTool

from langchain_continuity.search.bm25 import (
    BM25Ranker,
    InvertedIndex,
    Scores,
    TextIndexes,
    select_top_indexes,
)
from langchain_continuity.text.terms import extract_terms
from langchain_continuity.tool_selection.query import contains_file_path, find_tool_like_names
from langchain_continuity.tool_selection.schemas import get_required_parameters

_TOP_TOOL_COUNT = 3
"""The prerequisites of this many top-ranked tools are boosted."""
# A boost is the fraction of the gap between a tool's score and the best score that is closed.
_EXPLICIT_BOOST = 0.5
"""For a tool that a top tool's description names, or a file tool if the request has a path."""
_SUPPLIER_BOOST = 0.3
"""For a tool that probably returns a required argument of a top tool."""
_MAX_SUPPLIERS = 5
"""A term that more tools than this return, such as "name", identifies none of them."""

_RETURN_KEYWORD = re.compile(r"\b[Rr]eturn")


class ImpliedTools:
    """Boosts the tools that a request's literals imply, and the prerequisites of the top tools.

    Args:
        tools: The tools of the catalogue.
        parameter_texts: For each of `tools`, the names and descriptions of its parameters.
        name_ranker: A ranker over the names of `tools`.
    """

    def __init__(
        self, tools: Sequence[BaseTool], parameter_texts: Sequence[str], name_ranker: BM25Ranker
    ) -> None:
        self._tools = tools
        self._parameter_texts = parameter_texts
        self._index_by_name = {tool.name: index for index, tool in enumerate(tools)}

        # A description covers the input up to its first "return", and the output after its last.
        input_texts = []
        output_texts = []
        for tool, parameter_text in zip(tools, parameter_texts, strict=True):
            input_text, *remainder = _RETURN_KEYWORD.split(tool.description)
            input_texts.append(f"{input_text} {parameter_text}")
            output_texts.append(remainder[-1] if remainder else "")
        self._input_ranker = BM25Ranker(InvertedIndex(input_texts))
        self._output_ranker = BM25Ranker(InvertedIndex(output_texts))

        is_file_tool = name_ranker.compute_match_mask(["file"])
        self._file_readers = np.flatnonzero(is_file_tool & name_ranker.compute_match_mask(["read"]))
        self._file_writers = np.flatnonzero(
            is_file_tool & name_ranker.compute_match_mask(["write", "save"])
        )

    def boost_scores(self, request: str, scores: Scores) -> Scores:
        """Return a copy of the normalized `scores` with the implied tools raised towards 1."""
        boosted = scores.copy()
        for alternatives, boost in self._iter_implied(request, scores):
            if len(alternatives):
                index = alternatives[scores[alternatives].argmax()]
                boosted[index] = max(boosted[index], scores[index] + boost * (1 - scores[index]))
        return boosted

    def _iter_implied(self, request: str, scores: Scores) -> Iterator[tuple[TextIndexes, float]]:
        """Yield each set of alternative tools of which one is implied, with its boost."""
        if contains_file_path(request):
            yield self._file_readers, _EXPLICIT_BOOST
            yield self._file_writers, _EXPLICIT_BOOST
        for tool_index in select_top_indexes(scores, _TOP_TOOL_COUNT):
            for alternatives, boost in self._iter_prerequisites(tool_index):
                yield alternatives, boost * scores[tool_index]

    def _iter_prerequisites(self, tool_index: int) -> Iterator[tuple[TextIndexes, float]]:
        """Yield each set of alternatives that may have to be called before tool `tool_index`."""
        tool = self._tools[tool_index]
        documentation = f"{tool.description} {self._parameter_texts[tool_index]}"
        for name in find_tool_like_names(documentation):
            if name != tool.name and name in self._index_by_name:
                yield np.array([self._index_by_name[name]]), _EXPLICIT_BOOST
        for term in extract_terms(" ".join(get_required_parameters(tool.args_schema))):
            is_output = self._output_ranker.compute_match_mask([term])
            is_input = self._input_ranker.compute_match_mask([term])
            suppliers = np.flatnonzero(is_output & ~is_input)
            if len(suppliers) <= _MAX_SUPPLIERS:
                yield suppliers, _SUPPLIER_BOOST
