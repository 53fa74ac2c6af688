"""Removes the rows that total other rows, which would double every sum.

A row is a total if it has two of three signals: a total's label, a shape unlike the data rows, and
values that equal the sum. A last row with one signal is kept, and reported as a suspected total.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, DecimalException
from functools import cache, partial
from itertools import compress, count, filterfalse
from operator import not_

from langchain_continuity.tables.column_types import parse_cells
from langchain_continuity.tables.columns import NUMERIC_TYPES
from langchain_continuity.tables.numbers import MISSING_VALUES, Values, is_number
from langchain_continuity.tables.table import Table, is_id_field
from langchain_continuity.tables.units import parse_clock, parse_quantity
from langchain_continuity.text.languages import build_phrase_pattern, get_phrases

_MAX_LABEL_COLUMNS = 3
_MAX_CHECKED_COLUMNS = 60
_RELATIVE_TOLERANCE = Decimal("0.002")
_MIN_ADDENDS = 3
_MAX_SUMMARY_ROWS_BELOW_TOTAL = 5

_TOTAL_WORD = re.compile(build_phrase_pattern("totals"), re.IGNORECASE)
_TOTAL_LABEL = re.compile(rf"\W*(?:{_TOTAL_WORD.pattern})\W*", re.IGNORECASE)
_EMPHASIS = re.compile(
    r"(?P<marker>\*\*?|__|`)(?=[^\s*])(?P<markdown>[^*`]*[^\s*`])(?P=marker)"
    r"|<(?P<tag>b|strong)>(?P<html>.*)</(?P=tag)>"
)
_NUMERIC_PREFIX = re.compile(r"\W{0,3}[0-9]|[A-Z]{3} [0-9]")


def remove_total_rows(table: Table, *, is_markdown: bool = False) -> Table:
    """Return `table` without its total rows, and with `suspected_total_rows` set.

    Args:
        table: The table as parsed.
        is_markdown: Whether to strip emphasis from the cells, and treat it as a label.
    """
    bold_rows: list[int] = []
    if is_markdown:
        table, bold_rows = _strip_emphasis(table)
    total_rows = _find_total_rows(table, bold_rows)
    last_row = table.row_count - 1
    if not 0 < len(total_rows) < table.row_count:
        table.suspected_total_rows = _find_suspected_totals(
            table, is_last_bold=last_row in bold_rows
        )
        return table

    keep_mask = [row not in total_rows for row in range(table.row_count)]
    table = copy.replace(
        table,
        columns={name: list(compress(cells, keep_mask)) for name, cells in table.columns.items()},
        removed_totals=[" ".join(filter(None, table.get_row(row))) for row in sorted(total_rows)],
    )
    last_total = max(total_rows)
    table.suspected_total_rows = _find_suspected_totals(
        table, rows_below_total=last_row - last_total if last_total > 0 else None
    )
    return table


def find_labelled_totals(table: Table) -> list[int]:
    """Return the rows that have only a word for "total" and numbers."""
    return [row for row in _find_labelled_rows(table) if _get_total_label(table, row)]


def _find_total_rows(table: Table, bold_rows: list[int]) -> set[int]:
    labelled_rows = _find_labelled_rows(table)
    edge_rows = [0, table.row_count - 1]
    total_rows = {row for row in labelled_rows if _is_evident_total(table, row)}

    def add_if_sums(rows: list[int], *, is_labelled: bool = False) -> None:
        """Add `rows` if they all are sums, and also test a first or last row on its own."""
        if not total_rows.issuperset(rows) and _has_sums(table, rows, total_rows, is_labelled):
            total_rows.update(rows)
        for row in edge_rows:
            if row in rows and row not in total_rows and _has_sums(table, [row], total_rows):
                total_rows.add(row)

    add_if_sums(labelled_rows, is_labelled=True)
    add_if_sums(bold_rows, is_labelled=True)
    for name in table.fields[:_MAX_LABEL_COLUMNS]:
        add_if_sums(_find_empty_cells(table, name))
    for row in edge_rows:
        if _is_sparse_row(table, row):
            add_if_sums([row])
    return total_rows


def _find_suspected_totals(
    table: Table, *, rows_below_total: int | None = None, is_last_bold: bool = False
) -> list[int]:
    """Return the indexes of the rows that may summarize the others.

    Args:
        table: The table without its total rows.
        rows_below_total: The number of rows that followed the last total, if one was removed.
        is_last_bold: Whether the last row had emphasis.
    """
    last_row = table.row_count - 1
    suspects = {row for row in (0, last_row) if _has_sums(table, [row], set())}
    if is_last_bold or _resembles_total(table, last_row):
        suspects.add(last_row)
    # An average or a count is often adjacent to the total.
    if last_row in suspects and _is_average_row(table, last_row - 1):
        suspects.add(last_row - 1)
    if rows_below_total == 0:
        if _is_average_row(table, last_row):
            suspects.add(last_row)
    elif rows_below_total and rows_below_total <= min(_MAX_SUMMARY_ROWS_BELOW_TOTAL, last_row):
        suspects.update(range(table.row_count - rows_below_total, table.row_count))
    return sorted(suspects)


def _resembles_total(table: Table, row: int) -> bool:
    """Return whether `row` has only numbers and no first cell, or has a total's label."""
    cells = table.get_row(row)
    is_numeric = all(map(_NUMERIC_PREFIX.match, filter(None, cells)))
    if not cells[0] and is_numeric and _is_sparse_row(table, row):
        return True
    has_total_word = any(map(_TOTAL_WORD.search, cells[:_MAX_LABEL_COLUMNS]))
    return has_total_word and row in _find_labelled_rows(table)


def _is_close(stated: Decimal | int, computed: Decimal | int) -> bool:
    return abs(Decimal(stated) - computed) <= abs(Decimal(stated)) * _RELATIVE_TOLERANCE


def _is_average_row(table: Table, row: int) -> bool:
    """Return whether, in some column, `row` is the mean of the rows above it."""
    for name in filterfalse(is_id_field, table.fields[:_MAX_CHECKED_COLUMNS]):
        if not is_number(table.get_text_column(name)[row]):
            continue
        values = table.get_numbers(name).values
        values_above = [value for value in values[: max(row, 0)] if value is not None]
        if len(set(values_above)) <= 1:
            continue
        stated = values[row]
        with suppress(DecimalException):
            mean = Decimal(sum(values_above)) / len(values_above)
            if stated is not None and _is_close(stated, mean):
                return True
    return False


def _strip_emphasis(table: Table) -> tuple[Table, list[int]]:
    """Return `table` with `**5**` as `5`, and the bold rows unless they are the majority."""
    columns = dict(table.columns)
    bold_rows = set()
    for name, cells in table.columns.items():
        joined = "".join(cells)
        if not any(marker in joined for marker in ("*", "__", "`", "</")):
            continue
        columns[name] = list(cells)
        for row, match in enumerate(map(_EMPHASIS.fullmatch, cells)):
            # __init__ is a name, but __Total__ and __5__ are bold.
            if not match or (match["marker"] == "__" and match["markdown"].islower()):
                continue
            columns[name][row] = match["markdown"] or match["html"]
            if match["marker"] != "`":
                bold_rows.add(row)

    names = []
    for name in columns:
        match = _EMPHASIS.fullmatch(name)
        names.append((match["markdown"] or match["html"]) if match else name)
    if len(set(names)) == len(names):
        columns = dict(zip(names, columns.values(), strict=True))
    if len(bold_rows) > table.row_count / 2:
        bold_rows.clear()
    return copy.replace(table, columns=columns), sorted(bold_rows)


def _find_labelled_rows(table: Table) -> list[int]:
    """Return the rows that have a word for "total" in one of their first cells."""
    labelled_rows: set[int] = set()
    for cells in map(table.get_text_column, table.fields[:_MAX_LABEL_COLUMNS]):
        lowercase = "\n".join(cells).lower()
        if not any(word in lowercase for word in get_phrases("totals")):
            continue
        labels = {cell for cell in set(cells) if len(cell) < 60 and _TOTAL_WORD.search(cell)}
        rows = list(compress(count(), map(labels.__contains__, cells)))
        if len(rows) <= max(table.row_count // 2, 1):  # otherwise it is an ordinary value
            labelled_rows.update(rows)
    return sorted(labelled_rows)


def _find_empty_cells(table: Table, name: str) -> list[int]:
    """Return the rows in which the field `name` is empty, unless they are the majority."""
    cells = table.get_text_column(name)
    if cells.count("") > table.row_count / 2:
        return []
    return list(compress(count(), map(not_, cells)))


def _is_sparse_row(table: Table, row: int) -> bool:
    """Return whether `row` lacks a field that most other rows have."""
    for cells in map(table.get_text_column, table.fields[:_MAX_CHECKED_COLUMNS]):
        if cells[row] in MISSING_VALUES:
            sample = cells[:200]
            if sample.count(cells[row]) <= max(len(sample) / 4, 1):
                return True
    return False


def _get_total_label(table: Table, row: int) -> str:
    """Return the label of `row` if it has only that and numbers, unlike a firm named Total."""
    label, *other_cells = (cell for cell in table.get_row(row) if cell not in MISSING_VALUES)
    is_total = _TOTAL_LABEL.fullmatch(label) and all(map(_NUMERIC_PREFIX.match, other_cells))
    return label if is_total else ""


def _is_evident_total(table: Table, row: int) -> bool:
    """Return whether `row` has a total's label, and also its position or shape."""
    label = _get_total_label(table, row)
    if not label:
        return False
    is_last = row == table.row_count - 1
    return is_last or label.lower().startswith("sub") or _is_sparse_row(table, row)


def _has_sums(
    table: Table, rows: Sequence[int], total_rows: set[int], is_labelled: bool = False
) -> bool:
    """Return whether, in some column, each of `rows` is the sum of its section or of all rows.

    Args:
        table: The table to test.
        rows: The candidate rows, in ascending order.
        total_rows: The known totals, which are excluded from the sums.
        is_labelled: Whether `rows` have a label or emphasis, so that even one may be a subtotal.
    """
    excluded_rows = total_rows.union(rows)
    if not rows or table.row_count - len(excluded_rows) < _MIN_ADDENDS:
        return False
    for name in filterfalse(is_id_field, table.fields[:_MAX_CHECKED_COLUMNS]):
        for values in _parse_column_values(table, name, rows[0]):
            with suppress(DecimalException):
                if values and _has_sums_in_column(values, rows, excluded_rows, is_labelled):
                    return True
    return False


def _parse_column_values(table: Table, name: str, row: int) -> Sequence[Values]:
    """Return each numeric interpretation of the column `name`, if it has a number in `row`."""
    cells = table.get_text_column(name)
    cell = cells[row]
    if is_number(cell):
        numbers = table.get_numbers(name)
        return numbers.alternatives or [numbers.values]
    # Units are slow to parse, so this is only done for a row that is already unlike the others.
    if not ((parse_quantity(cell) or parse_clock(cell)) and _is_sparse_row(table, row)):
        return []
    column = parse_cells(table, name, cells)
    options = (column, *column.alternatives.values()) if column else ()
    return [option.values for option in options if option.type in NUMERIC_TYPES]


def _has_sums_in_column(
    values: Values, rows: Sequence[int], excluded_rows: set[int], is_labelled: bool
) -> bool:
    # A single row may equal the sum of a few others by chance. Several rows do not.
    min_addends = _MIN_ADDENDS if len(rows) == 1 else 1
    allows_subtotals = len(rows) > 1 or is_labelled
    sum_all_rows = cache(partial(_sum_range, values, 0, len(values), excluded_rows))

    def is_sum(row: int, total: Decimal | int, addend_count: int) -> bool:
        stated = values[row]
        return bool(stated and addend_count >= min_addends and _is_close(stated, total))

    section_start = 0
    for row in rows:
        is_subtotal = allows_subtotals and is_sum(
            row, *_sum_range(values, section_start, row, excluded_rows)
        )
        is_edge_row = row in (0, len(values) - 1)
        if not (is_subtotal or (is_edge_row and is_sum(row, *sum_all_rows()))):
            return False
        section_start = row
    return True


def _sum_range(
    values: Values, start: int, stop: int, excluded_rows: set[int]
) -> tuple[Decimal | int, int]:
    """Return the sum and the count of the nonzero `values[start:stop]` outside `excluded_rows`."""
    section = values[start:stop]
    # Iterating over the smaller collection keeps many short sections from being quadratic.
    rows_to_check = excluded_rows if len(excluded_rows) < len(section) else range(start, stop)
    for row in rows_to_check:
        if start <= row < stop and row in excluded_rows:
            section[row - start] = None
    addends = list(filter(None, section))
    return sum(addends), len(addends)
