"""Computes the exact statistics of a table's field, and finds the rows that are unusual in it."""

from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from itertools import compress, count, islice
from typing import NamedTuple

from langchain_continuity.search.bm25 import interleave_rankings
from langchain_continuity.tables.column_types import get_column
from langchain_continuity.tables.columns import DATE_TYPES, NUMERIC_TYPES, Column, ColumnType
from langchain_continuity.tables.numbers import compute_exact_sum, format_number
from langchain_continuity.tables.table import Table, is_id_field
from langchain_continuity.text.markup import format_inline

_MAX_LISTED_VALUES = 8
_MAX_RARE_ROWS = 40
_DOMINANT_FRACTION = 0.9
_RARE_FRACTION = 0.05
_SAMPLE_SIZE = 1_000
# From 2001 to 2065. A sum of timestamps is meaningless.
_MIN_UNIX_MILLISECONDS = 10**12
_MAX_UNIX_MILLISECONDS = 3 * 10**12


class FieldStatistics(NamedTuple):
    """The summary of one field."""

    line: str
    """The statistics, formatted for the model."""
    unusual_rows: list[int]
    """The indexes of rows with a rare or outlying value."""
    is_informative: bool
    """False if `line` has only the number of distinct values."""
    is_constant: bool
    """Whether `line` says only that all rows have the same value."""


class _Frequencies(NamedTuple):
    text: str = ""
    rare_rows: tuple[int, ...] = ()
    has_value_counts: bool = False
    """Whether `text` counts particular values, and not only the distinct ones."""


def compute_field_statistics(table: Table, name: str) -> FieldStatistics:
    """Return the value counts and, for numbers, the range and sum of the field `name`."""
    cells = table.get_text_column(name)
    column = get_column(table, name)
    has_magnitude = column.type in NUMERIC_TYPES and not is_id_field(name)
    values = [value for value in column.values if value is not None] if has_magnitude else []
    # Mostly distinct numbers are described by their range and sum, so counting them is skipped.
    if values and len(set(cells[:: len(cells) // _SAMPLE_SIZE + 1])) > _SAMPLE_SIZE * 0.6:
        counts: Counter[str] = Counter()
    else:
        counts = Counter(cells)
    frequencies = _describe_frequencies(cells, counts) if counts else _Frequencies()
    unusual_rows = list(frequencies.rare_rows)
    # After the quote prefix, a field's name cannot imitate one of the library's labels.
    label = f"| {format_inline(name, 60)}"

    if column.type is ColumnType.AMBIGUOUS:
        reason = format_inline(column.note, 120)
        line = f"{label}: {frequencies.text}; not summed, as {reason}"
        return FieldStatistics(line, unusual_rows, is_informative=True, is_constant=False)
    dates = list(filter(None, column.values)) if column.type in DATE_TYPES else []
    if dates and len(counts) > _MAX_LISTED_VALUES:
        line = f"{label}: min {min(dates)}, max {max(dates)}{_describe_nulls(column)}"
        return FieldStatistics(line, unusual_rows, is_informative=True, is_constant=False)
    if not values:
        return FieldStatistics(
            f"{label}: {frequencies.text}",
            unusual_rows,
            is_informative=frequencies.has_value_counts,
            is_constant=len(counts) == 1,
        )

    minimum = min(values)
    maximum = max(values)
    text = f"min {format_number(minimum)}, max {format_number(maximum)}"
    if not _MIN_UNIX_MILLISECONDS < minimum <= maximum < _MAX_UNIX_MILLISECONDS:
        text += f", sum {format_number(compute_exact_sum(values))}"
    if column.unit:
        text += f" (in {column.unit})"
    text += _describe_nulls(column)
    if frequencies.has_value_counts:
        text = f"{frequencies.text}; {text}"
    lower_fence, upper_fence = _compute_outlier_fences(values)
    for value in (minimum, maximum):
        if not lower_fence <= float(Decimal(value)) <= upper_fence:
            unusual_rows.append(column.values.index(value))
    line = format_inline(f"{label}: {text}", 900)
    return FieldStatistics(line, unusual_rows, is_informative=True, is_constant=False)


def _describe_nulls(column: Column) -> str:
    unreadable_count = sum(column.unreadable_cells.values())
    empty_count = column.null_count - unreadable_count
    text = f", {empty_count} empty" if empty_count else ""
    if unreadable_count:
        example = format_inline(next(iter(column.unreadable_cells)), 40)
        text += f", without {unreadable_count} such as {example}"
    return text


def _describe_frequencies(cells: list[str], counts: Counter[str]) -> _Frequencies:
    row_count = len(cells)
    ranked = counts.most_common(2 * _MAX_LISTED_VALUES)
    mode, mode_count = ranked[0]
    # The exceptions to a dominant value, such as a status, are worth more tokens.
    is_dominant = mode_count >= _DOMINANT_FRACTION * row_count
    max_listed_count = 2 * _MAX_LISTED_VALUES if is_dominant else _MAX_LISTED_VALUES
    has_few_values = len(counts) <= min(max_listed_count, row_count / 2)
    if has_few_values and all(len(value) < 80 for value in counts):
        text = ", ".join(f"{format_inline(value, 80) or 'empty'} ×{n}" for value, n in ranked)
        max_rare_count = max(row_count * _RARE_FRACTION, 1)
        rare_values = [value for value, n in reversed(ranked) if n <= max_rare_count]
        rankings = [_find_rows(cells, value.__eq__) for value in rare_values]
        return _Frequencies(text, tuple(interleave_rankings(*rankings)), has_value_counts=True)

    text = f"{len(counts)} distinct"
    if mode_count <= row_count / 2:
        return _Frequencies(text)
    text += f", {format_inline(mode, 40) or 'empty'} ×{mode_count}"
    other_rows = _find_rows(cells, mode.__ne__)
    return _Frequencies(text, tuple(other_rows if is_dominant else other_rows[:2]), True)


def _find_rows(cells: list[str], predicate: Callable[[str], bool]) -> list[int]:
    return list(islice(compress(count(), map(predicate, cells)), _MAX_RARE_ROWS))


def _compute_outlier_fences(values: list[Decimal | int]) -> tuple[float, float]:
    """Return the quartiles of a sample of `values`, extended by three interquartile ranges."""
    sample = sorted(float(Decimal(value)) for value in values[:: len(values) // _SAMPLE_SIZE + 1])
    lower_quartile = sample[len(sample) // 4]
    upper_quartile = sample[len(sample) * 3 // 4]
    margin = 3 * (upper_quartile - lower_quartile)
    return lower_quartile - margin, upper_quartile + margin
