"""Ranks whole files, and the blocks of edited files, by their expected use per character.

An edit needs exact lines even if they add no new term, so the selector's score does not apply.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter

from langchain_continuity.compaction.file_copies import get_edits
from langchain_continuity.compaction.history_units import HistoryUnits
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.selector import compute_term_weights
from langchain_continuity.compaction.units import Passage, Unit, UnitKey, extract_unit_terms
from langchain_continuity.tool_results.invocations import ToolInvocation

type WeightedCall = tuple[ToolInvocation, float]

_UNCHECKED_TASK = re.compile(r"^[ \t]*[-*+] \[ \] ", re.MULTILINE)


def rank_file_blocks(units: HistoryUnits) -> list[list[UnitKey]]:
    """Return groups of blocks, the best first. A group is one whole file or one block.

    A file's expected use is the sum of the recency of the calls on it. Its blocks share
    that value in proportion to their size and their relevance.
    """
    calls_by_path = defaultdict[str, list[WeightedCall]](list)
    for invocation in units.all_invocations:
        weight = units.compute_recency(invocation.message_index)
        calls_by_path[invocation.resource_id].append((invocation, weight))
    term_weights = compute_term_weights([file.passage for file in units.files], ())
    candidates: list[tuple[float, list[UnitKey]]] = []
    for copy, passage in units.files:
        calls = calls_by_path[copy.path]
        expected_use = sum(weight for _, weight in calls)
        if units.is_named_by_request(copy.path):
            expected_use += PARAMETERS.mention_weight
        edit_weights = _compute_edit_weights(calls)
        relevances = [
            _compute_relevance(block, edit_weights, term_weights) for block in passage.units
        ]
        candidates += _iter_candidates(passage, expected_use, relevances)
    return [keys for _, keys in sorted(candidates, key=itemgetter(0), reverse=True)]


def _compute_edit_weights(calls: Sequence[WeightedCall]) -> dict[str, float]:
    """Return, for each term of the latest edits, the weight of the last call that contains it."""
    edits = [(edit, weight) for invocation, weight in calls for edit in get_edits(invocation)]
    return {
        term: weight
        for edit, weight in edits[-PARAMETERS.max_list_length :]
        for term in extract_unit_terms(f"{edit.old_text}\n{edit.new_text}")
    }


def _compute_relevance(
    block: Unit, edit_weights: Mapping[str, float], term_weights: Mapping[str, float]
) -> float:
    """Return 1 for a todo list, or else the fraction of the block's terms that edits contain."""
    if _UNCHECKED_TASK.search(block.text):
        return 1
    if not (edit_weights and block.terms):
        return 0
    weights = list(map(term_weights.__getitem__, block.terms))
    return math.sumprod(weights, map(edit_weights.get, block.terms, repeat(0))) / sum(weights)


def _iter_candidates(
    passage: Passage, expected_use: float, relevances: Sequence[float]
) -> Iterator[tuple[float, list[UnitKey]]]:
    """Yield the whole file and each relevant block, with their expected use per character."""
    sizes = [len(block.text) for block in passage.units]
    heading_chars = passage.overhead_tokens * PARAMETERS.chars_per_token
    yield expected_use / (sum(sizes) + heading_chars), passage.keys
    weighted_chars = math.sumprod(sizes, relevances)
    for key, relevance in zip(passage.keys, relevances, strict=True):
        if relevance:
            yield expected_use / (weighted_chars / relevance + heading_chars), [key]
