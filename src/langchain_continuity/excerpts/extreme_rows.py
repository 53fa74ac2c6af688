"""Finds the rows with the highest and the lowest values in the fields that a request names."""

import re
from collections.abc import Iterator
from heapq import nlargest, nsmallest
from itertools import islice, takewhile
from typing import Any, NamedTuple

from langchain_continuity.tables.cells import map_distinct
from langchain_continuity.tables.column_types import get_column, try_parse_version
from langchain_continuity.tables.columns import DATE_TYPES, NUMERIC_TYPES, ColumnType
from langchain_continuity.tables.numbers import MISSING_VALUES
from langchain_continuity.tables.table import Table, is_id_field
from langchain_continuity.text.languages import build_phrase_pattern
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import replace_surrogates
from langchain_continuity.text.terms import (
    extract_terms,
    is_unspaced,
    normalize_words,
    stem_word,
    truncate_middle,
)
from langchain_continuity.text.token_budget import TokenBudget

_HIGH_SUPERLATIVE = re.compile(build_phrase_pattern("highest"), re.IGNORECASE)
_LOW_SUPERLATIVE = re.compile(build_phrase_pattern("lowest"), re.IGNORECASE)
_REQUESTED_COUNT = re.compile(
    r"(?<![A-Za-z0-9.,:/-])(?:100|[1-9][0-9]?)(?![A-Za-z0-9%]|[.,:/-][0-9])"
)
_NATURAL_LANGUAGE = re.compile(r"[^\W\d] [^\W\d]|[^\x00-\x7f]")
_MIN_ROW_COUNT = 5
_SUPERLATIVE_ROW_COUNT = 10
_MAX_NAMED_FIELDS = 2
_MAX_FALLBACK_FIELDS = 3
_MAX_CANDIDATE_FIELDS = 60
_SAMPLE_ROWS = 200
_MAX_NAME_CHARS = 60


class ExtremeRows(NamedTuple):
    """The rows with the highest or the lowest values in one field."""

    field: str
    is_high: bool
    rows: list[int]
    """The row indexes, most extreme first."""
    sort_keys: list[Any]
    """The key of every row of the table. None if the row has no value."""


def has_superlative(request: str) -> bool:
    """Return whether `request` has a word such as "top" or "cheapest"."""
    request = truncate_middle(request)
    return bool(_HIGH_SUPERLATIVE.search(request) or _LOW_SUPERLATIVE.search(request))


def render_extreme_rows(
    table: Table, request: str, token_budget: TokenBudget
) -> tuple[list[str], set[int]]:
    """Return lines with the highest and lowest rows for `request`, and the indexes of the rows."""
    pairs = _find_extremes(table, replace_surrogates(truncate_middle(request)))
    extremes = [preferred for preferred, _ in pairs] + [opposite for _, opposite in pairs]
    lines: list[str] = []
    rendered_rows: set[int] = set()
    for index, extreme in enumerate(extremes):
        # Each list but the last leaves some tokens for the lists after it.
        fraction = 0.7 if index < len(extremes) - 1 else 1
        with token_budget.allocate_child(token_budget.remaining_tokens * fraction) as list_budget:
            row_lines = _render_rows(table, extreme, list_budget)
            if not list_budget.try_consume(_format_heading(extreme, len(row_lines))):
                continue
            row_lines = list(takewhile(list_budget.try_consume, row_lines))
            if row_lines:
                lines += [_format_heading(extreme, len(row_lines)), *row_lines]
                rendered_rows.update(extreme.rows[: len(row_lines)])
    return lines, rendered_rows


def _find_extremes(table: Table, request: str) -> list[tuple[ExtremeRows, ExtremeRows]]:
    """Return both extremes of each relevant field, starting with the one that `request` suggests.

    Both are needed because "best" may mean either, and may be said in any language.
    """
    is_superlative = has_superlative(request)
    default_count = _SUPERLATIVE_ROW_COUNT if is_superlative else 0
    requested_count = max(map(int, _REQUESTED_COUNT.findall(request)), default=default_count)
    row_count = max(_MIN_ROW_COUNT, requested_count)
    prefers_high = bool(_HIGH_SUPERLATIVE.search(request) or not _LOW_SUPERLATIVE.search(request))

    def iter_pairs(names: list[str]) -> Iterator[tuple[ExtremeRows, ExtremeRows]]:
        for name in names:
            keys = _get_sort_keys(table, name)
            if rows := [row for row, key in enumerate(keys) if key is not None]:
                high = ExtremeRows(name, True, nlargest(row_count, rows, keys.__getitem__), keys)
                low = ExtremeRows(name, False, nsmallest(row_count, rows, keys.__getitem__), keys)
                yield (high, low) if prefers_high else (low, high)

    pairs = list(islice(iter_pairs(_find_named_fields(table, request)), _MAX_NAMED_FIELDS))
    if pairs or not is_superlative:
        return pairs
    names = [name for name in table.fields[:_MAX_CANDIDATE_FIELDS] if not is_id_field(name)]
    return list(islice(iter_pairs(names), _MAX_FALLBACK_FIELDS))


def _find_named_fields(table: Table, request: str) -> list[str]:
    """Return the fields that `request` mentions, starting with the most complete mention."""
    normalized_request = normalize_words(request)
    request_words = set(normalized_request.split())
    request_terms = set(extract_terms(request))
    request_stems = {*stem_word(term) for term in request_terms}
    # A field's name is often an abbreviation, such as "mag" for "magnitude".
    prefixes = {term[:length] for term in request_terms for length in range(3, len(term))}

    def is_mentioned(word: str) -> bool:
        if is_unspaced(word):
            return word in normalized_request
        return word in prefixes or not request_stems.isdisjoint(stem_word(word))

    def compute_mentioned_fraction(name: str) -> float:
        key = name.rpartition(".")[2] or name
        words = normalize_words(replace_surrogates(key)[:_MAX_NAME_CHARS]).split()
        if not words:
            return 0
        if request_words.issuperset(words):
            return 1
        return sum(map(is_mentioned, words)) / len(words)

    fractions = {
        name: compute_mentioned_fraction(name) for name in table.fields[:_MAX_CANDIDATE_FIELDS]
    }
    fractions |= {name: 1 for name in table.fields[_MAX_CANDIDATE_FIELDS:] if name in request}
    return sorted(filter(fractions.get, fractions), key=lambda name: -fractions[name])


def _get_sort_keys(table: Table, name: str) -> list[Any]:
    """Return each row's key in the field `name`, or nothing unless the field has a known order."""
    sample = list(islice(filter(None, table.get_text_column(name)), _SAMPLE_ROWS))
    if len(set(sample)) < 2:
        return []
    column = get_column(table, name)
    # An unreadable cell such as ">1000" may be the extreme.
    if any(cell.casefold() not in MISSING_VALUES for cell in column.unreadable_cells):
        return []
    if column.type is ColumnType.VERSION:
        return map_distinct(lambda value: value and try_parse_version(value), column.values)
    return column.values if column.type in NUMERIC_TYPES | DATE_TYPES else []


def _render_rows(table: Table, extreme: ExtremeRows, token_budget: TokenBudget) -> list[str]:
    """Return a line for each row. Wide rows that take over half the budget lose most fields."""
    lines = [table.render_row(row) for row in extreme.rows]
    max_tokens = token_budget.remaining_tokens
    if table.header or token_budget.counter("\n".join(lines), max_tokens) <= max_tokens / 2:
        return lines
    narrow_table = _select_identifying_columns(table, extreme.field)
    return [narrow_table.render_row(row, include_names=True) + "; …" for row in extreme.rows]


def _select_identifying_columns(table: Table, field: str) -> Table:
    """Return `table` with `field`, the most distinctive other field, and one in words."""
    samples = {
        name: table.get_text_column(name)[:_SAMPLE_ROWS]
        for name in table.fields[:_MAX_CANDIDATE_FIELDS]
    }
    short_fields = [
        name
        for name, cells in samples.items()
        if sum(map(len, cells)) < _MAX_NAME_CHARS * len(cells)
    ]
    short_fields.sort(key=lambda name: (-len(set(samples[name])), not is_id_field(name)))
    other_fields = [name for name in short_fields if name != field]
    text_fields = [name for name in short_fields if _NATURAL_LANGUAGE.search(samples[name][0])]
    return table.select_columns([field, *other_fields[:1], *text_fields[:1]])


def _format_heading(extreme: ExtremeRows, row_count: int) -> str:
    """Return the heading for the first `row_count` rows of `extreme`, noting omitted ties."""
    keys = extreme.sort_keys
    rows = extreme.rows[:row_count]
    last_key = keys[rows[-1]]
    tie_count = keys.count(last_key) - sum(keys[row] == last_key for row in rows)
    direction = "highest" if extreme.is_high else "lowest"
    ties = f" ({tie_count:,} more tie with the last)" if tie_count else ""
    return f"The {row_count} {direction} of all by {format_inline(extreme.field, 60)}{ties}:"
