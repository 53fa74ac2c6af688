"""Distinguishes the data rows of a CSV file from its headers, comments and footers."""

import re
from itertools import compress, count, zip_longest

from langchain_continuity.tables.numbers import is_number
from langchain_continuity.text.dates import is_full_date
from langchain_continuity.text.languages import get_phrases

type Row = list[str]

MAX_SURROUNDING_ROWS = 10
"""The maximum number of title rows above a table, and of footer rows below it."""

_TOTAL_LABELS = frozenset(
    convert_case(label) + suffix
    for label in get_phrases("totals")
    for convert_case in (str.lower, str.upper, str.title, str.capitalize)
    for suffix in ("", ":")
)
_COMMENT = re.compile(r"#+(?: |$)")
_INVALID_COLUMN_NAME = re.compile(r"^.{81}|[{}=\"]|[0-9]{2}:[0-9]{2}")
_YEAR = re.compile(r"(19|20)[0-9]{2}")


def count_filled_cells(row: Row) -> int:
    """Return the number of non-empty cells in `row`."""
    return sum(map(bool, row))


def get_value_mask(row: Row) -> list[bool]:
    """Return, for each cell of `row`, whether it is a date or a number other than a year."""
    return [is_full_date(cell) or (is_number(cell) and not _YEAR.fullmatch(cell)) for cell in row]


def is_data_row(row: Row, rows_below: list[Row]) -> bool:
    """Return whether `row` resembles `rows_below`, and is therefore not their header."""
    value_mask = get_value_mask(row)
    # A column's name is not also one of its common values.
    shared_cell_count = sum(other != row and _has_shared_cell(row, other) for other in rows_below)
    same_mask_count = 0
    if any(value_mask):
        same_mask_count = sum(get_value_mask(other) == value_mask for other in rows_below)
    return max(shared_cell_count, same_mask_count) > len(rows_below) / 4


def _has_shared_cell(row: Row, other_row: Row) -> bool:
    return any(cell and cell == other for cell, other in zip(row, other_row, strict=False))


def is_header_continuation(header: Row, row: Row, rows_below: list[Row]) -> bool:
    """Return whether `row` has the units for `header`, or the names under its group titles."""
    if len(row) != len(header) or any(get_value_mask(row)):
        return False
    column_masks = zip_longest(*map(get_value_mask, rows_below), fillvalue=False)
    value_columns = [sum(mask) > len(rows_below) / 2 for mask in column_masks]
    if all(row):
        group_title_count = len(set(header) - {""})
        return any(value_columns) and group_title_count < len(header) - 1 < len(set(row))
    # Only the columns of values have units.
    return all(has_values for cell, has_values in zip(row, value_columns, strict=False) if cell)


def is_plausible_data_row(row: Row) -> bool:
    """Return whether `row` can start a table without a header, as opposed to prose."""
    return all(len(cell) < 80 for cell in row) and (len(row) > 2 or " " not in "".join(row))


def is_plausible_header(header: Row) -> bool:
    """Return whether `header` has column names, as opposed to prose, code or a log line."""
    prose_cell_count = sum(cell.count(" ") > 3 or cell.endswith((".", ":")) for cell in header)
    return not any(map(_INVALID_COLUMN_NAME.search, header)) and prose_cell_count * 2 < len(header)


def is_note_row(row: Row) -> bool:
    """Return whether a non-empty `row` starts with a total's label, or is a single phrase."""
    cells = list(filter(None, row))
    return cells[0].strip() in _TOTAL_LABELS or (len(cells) == 1 and " " in cells[0])


def remove_non_data_rows(columns: list[list[str]], header: Row) -> list[Row]:
    """Remove footers, comments and repetitions of `header` from `columns`, in place.

    Returns:
        The footers and the comments, in order.
    """
    row_count = len(columns[0])

    def get_row(index: int) -> Row:
        return [column[index] for column in columns]

    footer_start = row_count
    min_footer_start = max(row_count - MAX_SURROUNDING_ROWS, 2)
    while footer_start > min_footer_start and _is_footer(get_row(footer_start - 1), get_row(0)):
        footer_start -= 1
    note_indexes = set(range(footer_start, row_count))

    if len(columns) > 1 and "\n#" in "\n".join(["", *columns[0]]):
        candidates = compress(count(), map(_COMMENT.match, columns[0]))
        note_indexes.update(i for i in candidates if count_filled_cells(get_row(i)) == 1)

    removed_indexes = set(note_indexes)
    if header and header[-1] in columns[-1]:
        candidates = compress(count(), map(header[-1].__eq__, columns[-1]))
        removed_indexes.update(i for i in candidates if get_row(i) == header)

    notes = [get_row(index) for index in sorted(note_indexes)]
    if removed_indexes:
        keep_mask = [index not in removed_indexes for index in range(row_count)]
        columns[:] = [list(compress(column, keep_mask)) for column in columns]
    return notes


def _is_footer(row: Row, first_row: Row) -> bool:
    return (
        count_filled_cells(row) == 1
        and is_note_row(row)
        and count_filled_cells(first_row) > 1
        and not any(get_value_mask(row))
    )
