"""Renders a table within a token budget: exact statistics, and the most relevant rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import cache
from itertools import chain, islice

from langchain_continuity.excerpts.document import MAX_QUERY_CHARS, Document
from langchain_continuity.excerpts.extreme_rows import has_superlative, render_extreme_rows
from langchain_continuity.excerpts.field_statistics import compute_field_statistics
from langchain_continuity.search.bm25 import (
    compute_term_weights,
    interleave_rankings,
    select_top_indexes,
)
from langchain_continuity.tables.table import Table, TableFormat
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.terms import normalize_words
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens

_MAX_DESCRIBED_FIELDS = 60
_MAX_CANDIDATE_ROWS = 300
_MAX_RERANKED_CELLS = 30_000
_MAX_SEARCH_RESULTS = 20
_MAX_ROWS_PER_CODE = 8
_MAX_MATCHES_WITH_EXTREMES = 8
_UPPERCASE_CODE = re.compile(r"\b[A-Z]{2,4}\b")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# The formats of a row, in order of preference: `max_cell_chars`, `include_urls`, and the fraction
# of the remaining tokens that it may take. URLs are often the longest cells, and rarely needed.
_ROW_FORMATS = ((2_000, True, 0.5), (200, False, 1), (60, False, 1))


class _Section(StrEnum):
    """The reason for selecting a row. The values are the headings that the model sees."""

    MATCHES = "Some rows that resemble the request:"
    UNUSUAL = "Rows with a rare or outlying value:"
    SAMPLES = "Rows from the start and the end, and the latest:"


def find_matching_rows(document: Document, table: Table, queries: Sequence[str]) -> list[int]:
    """Return the indexes of the rows of `table`, the content of `document`, that match `queries`.

    The best match is first. A row with a cell that a query quotes in full outranks the others.
    """
    scores = document.ranker.score_texts(compute_term_weights(queries))
    scores += document.score_verbatim_matches(queries)
    rows = select_top_indexes(scores, _MAX_CANDIDATE_ROWS, min_score=scores.max(initial=0) * 0.3)
    rows += _find_rows_with_stop_word_codes(table, " ".join(queries))
    max_rows = _MAX_RERANKED_CELLS // len(table.fields) + 1
    return _rerank_by_quoted_cells(table, rows[:max_rows], queries)


def _find_rows_with_stop_word_codes(table: Table, query: str) -> Iterator[int]:
    """Yield rows with an uppercase code in `query`, such as "IT", that the ranker ignores."""
    for code in dict.fromkeys(_UPPERCASE_CODE.findall(query[:MAX_QUERY_CHARS])):
        if compute_term_weights([code]):
            continue
        for cells in table.columns.values():
            if code in cells:
                rows = (row for row, cell in enumerate(cells) if cell == code)
                yield from islice(rows, _MAX_ROWS_PER_CODE)


def _rerank_by_quoted_cells(table: Table, rows: list[int], queries: Sequence[str]) -> list[int]:
    """Return the distinct `rows`, first those with a long, rare cell that is in `queries`."""
    query_text = " ".join(queries)
    query_words = normalize_words(" ".join(query[:MAX_QUERY_CHARS] for query in queries)).split()
    normalized_query = f" {' '.join(query_words)} "

    @cache
    def is_quoted(cell: str) -> bool:
        if len(cell) >= 120:
            return False
        words = " ".join(normalize_words(cell).split())
        needle = f" {words} " if words.isascii() else words
        return bool(words) and needle in normalized_query

    quoted_cells_by_row = {row: set(filter(is_quoted, table.get_row(row))) for row in rows}
    row_counts = Counter(chain.from_iterable(quoted_cells_by_row.values()))

    def score_cell(cell: str) -> float:
        weight = 2 if cell in query_text else 1
        return len(cell) * weight / row_counts[cell]

    def compute_sort_key(row: int) -> float:
        score = max(map(score_cell, quoted_cells_by_row[row]), default=0)
        return -score if score > 1 else 0

    return sorted(quoted_cells_by_row, key=compute_sort_key)


def render_row_within_budget(table: Table, row: int, token_budget: TokenBudget) -> str:
    """Return `row` with its cells truncated to fit `token_budget`, without consuming tokens."""
    max_tokens = token_budget.remaining_tokens
    for max_cell_chars, include_urls, fraction in _ROW_FORMATS:
        line = table.render_row(row, max_cell_chars, include_urls=include_urls)
        if token_budget.counter(line, max_tokens) < max_tokens * fraction:
            return line
    return truncate_to_tokens(line, max_tokens - 4, token_budget.counter) + "…"


def render_table_matches(
    table: Table, matches: Sequence[int], token_budget: TokenBudget
) -> tuple[list[str], int]:
    """Return lines with the rows in `matches` that fit, in that order, and the row count."""
    if not matches:
        return [], 0
    header_lines = _render_header(table, token_budget)
    best_row, *other_rows = matches[:_MAX_SEARCH_RESULTS]
    candidates = chain(
        [(best_row, render_row_within_budget(table, best_row, token_budget))],
        ((row, table.render_row(row)) for row in other_rows),
    )
    lines_by_row = dict(token_budget.select_fitting(candidates))
    return [*header_lines, *lines_by_row.values()], len(lines_by_row)


def _render_header(table: Table, token_budget: TokenBudget) -> list[str]:
    return [table.header] if table.header and token_budget.try_consume(table.header) else []


def can_show_surrounding_text(table: Table, token_budget: TokenBudget) -> bool:
    """Return whether an overview within `token_budget` has all of `table.surrounding_text`."""
    return len(table.surrounding_text) <= token_budget.total_tokens // 2


def describe_removed_totals(table: Table) -> list[str]:
    """Return a line that names the removed total rows of `table`, if it has any."""
    totals = table.removed_totals
    if not totals:
        return []
    listed = " / ".join(format_inline(total, 60) for total in totals[-2:])
    if len(totals) > 2:
        listed += f" and {len(totals) - 2:,} more"
    return [f"Not counted, as totals: {listed}"]


def _describe_total_rows(table: Table) -> list[str]:
    """Return lines that name the removed total rows of `table`, and the suspected ones."""
    lines = describe_removed_totals(table)
    if table.suspected_total_rows:
        row_numbers = ", ".join(f"#{row + 1}" for row in table.suspected_total_rows)
        lines.append(f"Counted, but may be a total or summary of the other rows: {row_numbers}")
    return lines


class _RowSelection:
    """The rows selected so far, grouped into sections."""

    def __init__(self, table: Table, token_budget: TokenBudget) -> None:
        self.selected_rows: set[int] = set()
        self._table = table
        self._token_budget = token_budget
        self._sections: dict[_Section, dict[int, str]] = {}

    def add_rows(self, section: _Section, rows: Iterable[int], fraction: float = 1) -> None:
        """Add the new `rows` that fit to `section`, up to `fraction` of the total budget."""
        new_rows = (row for row in rows if row not in self.selected_rows)
        self._add_lines(section, ((row, self._table.render_row(row)) for row in new_rows), fraction)

    def add_truncated_row(self, section: _Section, row: int) -> None:
        """Add `row` to `section`, truncated to fit the remaining tokens."""
        counter = self._token_budget.counter
        max_tokens = self._token_budget.remaining_tokens - counter(section.value) - 2
        line = render_row_within_budget(self._table, row, TokenBudget(max_tokens, counter))
        self._add_lines(section, [(row, line)], 1)

    def _add_lines(
        self, section: _Section, row_lines: Iterable[tuple[int, str]], fraction: float
    ) -> None:
        # The first row of a section also costs the section's heading.
        candidates = (
            ((row, line), line if section in self._sections else f"{section}\n{line}")
            for row, line in row_lines
        )
        for (row, line), _ in self._token_budget.select_fitting(candidates, fraction):
            self._sections.setdefault(section, {})[row] = line
            self.selected_rows.add(row)

    def render_lines(self) -> Iterator[str]:
        """Yield each section's heading, followed by its rows in table order."""
        for section, lines_by_row in self._sections.items():
            yield section.value
            yield from (lines_by_row[row] for row in sorted(lines_by_row))


def render_table_overview(
    table: Table, matches: Sequence[int], request: str, token_budget: TokenBudget
) -> tuple[list[str], int]:
    """Return the lines of an overview of `table`, and the number of rows among them.

    Args:
        table: The table to render.
        matches: The indexes of the matching rows, best first.
        request: The user's request, which selects the fields whose extremes are shown.
        token_budget: The budget that the lines consume.
    """
    selection = _RowSelection(table, token_budget)
    is_superlative = has_superlative(request)
    header_lines = _render_header(table, token_budget)
    if matches:
        selection.add_truncated_row(_Section.MATCHES, matches[0])
    # In a command's output, the exceptions matter more than further rows with the request's words.
    is_status_listing = table.format is TableFormat.ALIGNED
    if not is_superlative and not is_status_listing:
        selection.add_rows(_Section.MATCHES, matches[1:], 0.3)

    extremes_tokens = token_budget.total_tokens * (0.6 if is_superlative else 0.3)
    with token_budget.allocate_child(extremes_tokens) as extremes_budget:
        extreme_lines, extreme_rows = render_extreme_rows(table, request, extremes_budget)
    selection.selected_rows |= extreme_rows
    if is_superlative and not extreme_lines:
        selection.add_rows(_Section.MATCHES, matches[1:], 0.3)

    summary_lines, unusual_rows = _render_summary(table, token_budget)
    selection.add_rows(_Section.UNUSUAL, unusual_rows, 0.5 if is_status_listing else 0.2)

    last_row = table.row_count - 1
    selection.add_rows(_Section.SAMPLES, [0, last_row, *_find_latest_row(table)])
    if not selection.selected_rows and token_budget.remaining_tokens > 30:
        selection.add_truncated_row(_Section.SAMPLES, 0)

    # For "top 5 by amount", the rows that contain a 5 are not what was requested.
    if is_superlative and extreme_lines:
        matches = matches[:_MAX_MATCHES_WITH_EXTREMES]
    selection.add_rows(_Section.MATCHES, matches)

    # A few more rows illustrate the data. Adding all of them only helps if they all fit.
    may_all_fit = table.row_count < token_budget.remaining_tokens // 8
    selection.add_rows(_Section.SAMPLES, range(last_row if may_all_fit else min(last_row, 5)))

    lines = [*summary_lines, *header_lines, *extreme_lines, *selection.render_lines()]
    return lines, len(selection.selected_rows)


def _find_latest_row(table: Table) -> list[int]:
    """Return the row with the latest date in the first ISO date column, if there is one."""
    for cells in map(table.get_text_column, table.fields):
        if _ISO_DATE.match(cells[0]):
            return [cells.index(max(filter(":".__gt__, cells)))]  # digits sort before the colon
    return []


def _render_summary(table: Table, token_budget: TokenBudget) -> tuple[list[str], list[int]]:
    """Return lines with the statistics and the surrounding text, and the unusual rows."""
    lines = []
    if table.surrounding_text:
        text = format_inline(table.surrounding_text, token_budget.total_tokens // 2)
        line = f"Beside the records: {text}"
        if token_budget.try_consume(line):
            lines.append(line)

    statistics = {
        name: compute_field_statistics(table, name) for name in table.fields[:_MAX_DESCRIBED_FIELDS]
    }
    names = [name for name in statistics if statistics[name].is_informative]
    names.sort(key=lambda name: statistics[name].is_constant)
    # A sum is never shown without the notes on which rows it excludes or may count twice.
    heading = "\n".join([*_describe_total_rows(table), f"Over all {table.row_count:,} records:"])
    lines_by_field = {}
    if token_budget.try_consume(heading):
        candidates = ((name, statistics[name].line) for name in names)
        lines_by_field = dict(token_budget.select_fitting(candidates, 0.4))

    if lines_by_field:
        lines = [heading, *lines_by_field.values(), *lines]
    return lines, _rank_unusual_rows([field.unusual_rows for field in statistics.values()])


def _rank_unusual_rows(rows_by_field: list[list[int]]) -> list[int]:
    """Return the rows that are unusual in some field, first those that are so in several."""
    field_counts = Counter([*set(rows) for rows in rows_by_field])
    return sorted(interleave_rankings(*rows_by_field), key=lambda row: field_counts[row] == 1)
