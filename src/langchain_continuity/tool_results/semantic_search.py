"""Scores the rows or passages of a tool result by semantic similarity to a query."""

import re
from itertools import islice, repeat

import numpy as np

from langchain_continuity.excerpts.document import read_document
from langchain_continuity.request.call import Call
from langchain_continuity.search.bm25 import Scores
from langchain_continuity.search.embeddings import MAX_EMBEDDED_TEXTS, Embedder

_WORD_PATTERN = re.compile(r"[^\W\d_]{2}")


async def score_result_parts(call: Call, embedder: Embedder, text: str, query: str) -> Scores:
    """Return a score for each row of `text` if it is a table, else for each passage.

    A row's score is the sum of the similarities of its cells to `query`.
    """
    columns, cell_texts = await call.io.work(_select_text_columns, text)
    similarities = await embedder.score_similarity(call.io, cell_texts, query, call.log.events)
    similarity_by_text = dict(zip(cell_texts, similarities, strict=True))
    scores = np.zeros(len(columns[0]) if columns else 0)
    for cells in columns:
        scores += np.fromiter(map(similarity_by_text.get, cells, repeat(0.0)), np.float64)
    return scores


def _select_text_columns(text: str) -> tuple[list[list[str]], list[str]]:
    """Return the columns of `text` to embed, and their distinct cells that contain words.

    Columns with fewer distinct cells are selected first, up to `MAX_EMBEDDED_TEXTS` cells.
    """
    document = read_document(text)
    table = document.table
    all_columns = map(table.get_text_column, table.fields) if table else [document.passages]
    candidates = []
    for cells in all_columns:
        cells_with_words = filter(_WORD_PATTERN.search, dict.fromkeys(cells))
        if distinct_cells := list(islice(cells_with_words, MAX_EMBEDDED_TEXTS + 1)):
            candidates.append((cells, distinct_cells))

    columns = []
    cell_texts: dict[str, None] = {}
    for cells, distinct_cells in sorted(candidates, key=lambda candidate: len(candidate[1])):
        if len(cell_texts) + len(distinct_cells) <= MAX_EMBEDDED_TEXTS:
            columns.append(cells)
            cell_texts |= dict.fromkeys(distinct_cells)
    return columns, list(cell_texts)
