"""Renders the matches in the truncated fields of a long row."""

from collections.abc import Iterator, Sequence

from langchain_continuity.cache import Cache, get_text_key
from langchain_continuity.excerpts.document import Document
from langchain_continuity.excerpts.table_excerpt import render_row_within_budget
from langchain_continuity.excerpts.text_excerpt import find_matching_passages
from langchain_continuity.tables.errors import LimitError
from langchain_continuity.tables.json_parser import iter_leaves
from langchain_continuity.tables.table import OTHER_FIELDS, Table
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import replace_surrogates
from langchain_continuity.text.token_budget import TokenBudget

_MATCHES_FRACTION = 0.4
_MAX_MATCHES = 8
_MIN_LONG_ROW_CHARS = 400

# One row can be megabytes long, and each attempt at an excerpt searches it again.
_ROW_DOCUMENTS: Cache[Document] = Cache(has_growing_values=True)


def render_matches_in_row(
    table: Table, row: int, queries: Sequence[str], token_budget: TokenBudget
) -> list[str]:
    """Return lines with the fields of `row` that match `queries`, if the row is truncated."""
    if sum(map(len, table.get_row(row))) < _MIN_LONG_ROW_CHARS:
        return []
    if "…" not in render_row_within_budget(table, row, token_budget):
        return []
    row_tokens = int((1 - _MATCHES_FRACTION) * token_budget.remaining_tokens)
    row_line = render_row_within_budget(table, row, TokenBudget(row_tokens, token_budget.counter))
    try:
        matches = list(_render_field_matches(list(_iter_fields(table, row)), queries, row_line))
    except LimitError:
        return []
    heading = f"Matches in #{row + 1}:"
    if not (matches and token_budget.try_consume(heading)):
        return []
    lines = [line for _, line in token_budget.select_fitting(enumerate(matches), _MATCHES_FRACTION)]
    return [heading, *lines] if lines else []


def _iter_fields(table: Table, row: int) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each leaf in `row`, both without line breaks."""
    for name, cells in table.columns.items():
        if cells[row] in (None, ""):
            continue
        root_path = name.removesuffix(OTHER_FIELDS).rstrip(".")
        for path, text in iter_leaves(cells[row], root_path, join_flat_items=True):
            yield " ".join(path.split()), " ".join(text.split())


def _render_field_matches(
    fields: list[tuple[str, str]], queries: Sequence[str], row_line: str
) -> Iterator[str]:
    """Yield a line for each passage of `fields` that matches `queries` and is not in `row_line`."""
    text = replace_surrogates("\n".join(f"{path}: {value}" for path, value in fields))
    document = _ROW_DOCUMENTS.get_or_compute(get_text_key(text), lambda: Document(text))
    line_numbers = document.line_numbers
    for index in find_matching_passages(document, queries)[:_MAX_MATCHES]:
        path, _ = fields[line_numbers[index] - 1]
        passage = document.passages[index]
        value = format_inline(passage.removeprefix(f"{path}: "), len(passage))
        key = path.rpartition(".")[2]
        if value in row_line and f"{key}={value[:20]}" in row_line:
            continue
        starts_field = index == 0 or line_numbers[index - 1] < line_numbers[index]
        ellipsis = "" if starts_field else "…"
        yield f"| {format_inline(path[-200:], 200)}: {ellipsis}{value}"
