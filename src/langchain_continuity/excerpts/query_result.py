"""Renders one page of a SQL query's result within a token budget."""

from collections.abc import Iterator
from itertools import takewhile

from langchain_continuity.excerpts.table_excerpt import describe_removed_totals
from langchain_continuity.sql.query import QueryResult
from langchain_continuity.sql.tokenizer import format_name
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.tables.table import TableFormat
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens

_MAX_NOTE_CHARS = 400
_MAX_LISTED_SIBLINGS = 3
_MIN_ROW_TOKENS = 10


def render_query_result(result: QueryResult, start: int, token_budget: TokenBudget) -> list[str]:
    """Return the row count, the notes, and the rows of `result` that fit, from offset `start`.

    Raises:
        QueryError: The notes do not fit. A value is never shown without them.
    """
    names = ", ".join(format_name(table.name) for table in result.tables)
    count = f"{result.row_count:,} row" + ("" if result.row_count == 1 else "s")
    if not result.is_count_exact:
        count = f"at least {count}"
    lines = [
        f"{names}: {count}" if names else count,
        *_describe_excluded_content(result),
        *(f"Note: {format_inline(note, _MAX_NOTE_CHARS)}" for note in result.notes),
    ]
    if not token_budget.try_consume("\n".join(lines), _MIN_ROW_TOKENS):
        raise QueryError(
            "The notes on these columns do not fit. Select fewer, in one call at a time."
        )
    if not result.rows:
        return lines

    header = _truncate_line(f"# {result.header}", token_budget.remaining_tokens // 2, token_budget)
    token_budget.try_consume(header)
    rows = list(takewhile(token_budget.try_consume, (f"| {row}" for row in result.rows)))
    if not rows:  # Every page must advance.
        max_tokens = token_budget.remaining_tokens + _MIN_ROW_TOKENS
        rows = [_truncate_line(f"| {result.rows[0]}", max_tokens, token_budget)]
    next_start = start + len(rows)
    footer = f"More: start={next_start}." if next_start < result.row_count else ""
    return [*lines, header, *rows, footer]


def _truncate_line(line: str, max_tokens: int, token_budget: TokenBudget) -> str:
    prefix = truncate_to_tokens(line, max_tokens - 2, token_budget.counter)
    return line if prefix == line else f"{prefix}…"


def _describe_excluded_content(result: QueryResult) -> Iterator[str]:
    """Yield a line for each part of the queried results that is not among their rows."""
    for sql_table in result.tables:
        table = sql_table.table
        yield from describe_removed_totals(table)
        if table.format is not TableFormat.JSON and table.surrounding_text:
            yield f"Beside the rows: {format_inline(table.surrounding_text, 120)}"
        if siblings := sql_table.sibling_names[:_MAX_LISTED_SIBLINGS]:
            yield f"Other lists in {sql_table.name}: {', '.join(map(format_name, siblings))}"
