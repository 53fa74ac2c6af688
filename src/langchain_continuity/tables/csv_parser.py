"""Parses CSV and its dialects, including spreadsheet exports and Markdown tables."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice, pairwise, tee, zip_longest
from typing import Any, NamedTuple

from langchain_continuity.tables.errors import MalformedError
from langchain_continuity.tables.header_detection import (
    MAX_SURROUNDING_ROWS,
    Row,
    count_filled_cells,
    get_value_mask,
    is_data_row,
    is_header_continuation,
    is_note_row,
    is_plausible_data_row,
    is_plausible_header,
    remove_non_data_rows,
)
from langchain_continuity.tables.table import MAX_FIELDS, Table, TableFormat, deduplicate_names
from langchain_continuity.tables.total_rows import remove_total_rows

_DELIMITERS = "\t;|,"
_SAMPLE_CHARS = 200_000
_SAMPLE_ROWS = 60
_BATCH_ROWS = 500
_MAX_CHECKED_BLANK_ROWS = 20
_MIN_REGULARITY = 0.7
_MARKDOWN_DELIMITER_ROW = re.compile(r"\n[|+: ]*+--[-|+: ]*+(?![^\r\n])")
_NUMBERED_LINE = re.compile(r"(?P<padding> *)(?P<number>[0-9]{1,9})\t(?P<text>.*)")
_PREAMBLE = re.compile(r"\A(?:sep=.|```\w*)\r?\n")


class _Layout(NamedTuple):
    """The result of splitting the first rows by one delimiter."""

    regularity: float = 0
    """The fraction of the rows that fit under the header, minus a penalty for title rows."""
    header_index: int = 0
    """The index of the table's first row."""


def parse_csv(text: str) -> Table | None:
    """Return the table in `text`, or None if `text` is not delimited data.

    Raises:
        MalformedError: `text` starts as a table, and is then invalid or truncated.
    """
    text = _PREAMBLE.sub("", text).rstrip("\x1a\r\n").removesuffix("```")
    if not text or _is_numbered_listing(text):
        return None
    samples = {delimiter: _read_sample(text, delimiter) for delimiter in _DELIMITERS}
    layouts = {delimiter: _detect_layout(rows) for delimiter, rows in samples.items()}
    delimiter = max(layouts, key=lambda candidate: layouts[candidate].regularity)
    regularity, header_index = layouts[delimiter]
    sample = samples[delimiter]
    if regularity < _MIN_REGULARITY or len(sample[header_index]) > MAX_FIELDS:
        return None

    header = sample[header_index]
    has_header = not is_data_row(header, sample[header_index + 1 :])
    if not (is_plausible_header(header) if has_header else is_plausible_data_row(header)):
        return None
    surrounding_rows = sample[:header_index]
    data_start = header_index + 1 if has_header else header_index
    if has_header and is_header_continuation(header, sample[data_start], sample[data_start + 1 :]):
        second_header = sample[data_start]
        data_start += 1
        if all(second_header):  # the column names, under group titles
            surrounding_rows.append(header)
            header = second_header
        else:  # the units
            surrounding_rows.append(second_header)

    _check_single_table(text, delimiter, sample[:data_start])
    rows = islice(_read_nonblank_rows(text, delimiter), data_start, None)
    try:
        columns = _transpose_rows(rows, len(header), len(text))
    except csv.Error as error:
        raise MalformedError(f"its CSV is malformed or cut off ({error})") from None
    if not columns[0]:
        return None
    surrounding_rows += remove_non_data_rows(columns, header if has_header else [])
    if not columns[0]:
        return None

    names = deduplicate_names(header if has_header else [""] * len(header))
    surrounding_rows = surrounding_rows[: 2 * MAX_SURROUNDING_ROWS]
    table = Table(
        {
            name: cells
            for name, cells, header_cell in zip(names, columns, header, strict=True)
            if header_cell or any(cells)
        },
        TableFormat.CSV,
        surrounding_text=" / ".join(" ".join(filter(None, row)) for row in surrounding_rows),
        # If commas do not delimit cells they may be decimal separators, and points group digits.
        ambiguous_separators="," if delimiter == "," else ".,",
    )
    return remove_total_rows(table, is_markdown=delimiter == "|")


def _read_rows(text: str, delimiter: str) -> Iterator[Row]:
    def create_reader(**options: Any) -> Iterator[Row]:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)

    # With tabs and pipes a quote is often a literal character, and must not consume later rows.
    if delimiter in "\t|" and '"' in text:
        try:
            deque(create_reader(strict=True), maxlen=0)
        except csv.Error:
            return create_reader(quoting=csv.QUOTE_NONE)
    return create_reader(strict=True)


def _read_nonblank_rows(text: str, delimiter: str) -> Iterator[Row]:
    if delimiter == "|":
        text = _MARKDOWN_DELIMITER_ROW.sub("", text)
    rows, rows_to_test = tee(_read_rows(text, delimiter))
    return compress(rows, map(str.strip, map("".join, rows_to_test)))


def _read_sample(text: str, delimiter: str) -> list[Row]:
    """Return the first non-blank rows of `text`, with their cells stripped."""
    rows: list[Row] = []
    with suppress(csv.Error):  # the sample may end inside a quoted cell
        rows += islice(_read_nonblank_rows(text[:_SAMPLE_CHARS], delimiter), _SAMPLE_ROWS)
    return [[cell.strip() for cell in row] for row in rows]


def _detect_layout(rows: list[Row]) -> _Layout:
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    if len(rows) < 3 or not width_counts:
        return _Layout()
    common_width, common_width_count = width_counts.most_common(1)[0]
    filled_counts = Counter(count_filled_cells(row) for row in rows if len(row) >= common_width)
    common_filled_count = filled_counts.most_common(1)[0][0]
    header_index = _find_header_index(rows, common_filled_count)
    body = rows[header_index + 1 :]
    if (
        header_index > MAX_SURROUNDING_ROWS
        or len(body) < 2
        or common_filled_count < 2
        or common_width_count < len(body) / 2
    ):
        return _Layout()
    # Decimal commas also split the rows evenly, but not the header above them.
    header_width = len(rows[header_index])
    regular_count = sum(len(row) > 1 and not any(row[header_width:]) for row in body)
    return _Layout(regular_count / len(body) - header_index / 100, header_index)


def _find_header_index(rows: list[Row], common_filled_count: int) -> int:
    """Return the index of the table's first row, given the usual number of filled cells."""
    # A spreadsheet pads a title with delimiters, so a header is recognized by its filled cells.
    min_filled_count = common_filled_count - 1 if common_filled_count > 3 else common_filled_count
    candidates = [i for i, row in enumerate(rows) if count_filled_cells(row) >= min_filled_count]
    # "Exported, 2026-03-01" is as full as a narrow table's header, but a header has no values.
    if any(get_value_mask(rows[candidates[0]])):
        without_values = [i for i in candidates if not any(get_value_mask(rows[i]))]
        if len(without_values) == 1:
            index = without_values[0]
            is_full = count_filled_cells(rows[index]) >= common_filled_count
            if index <= MAX_SURROUNDING_ROWS and is_full:
                return index
    return candidates[0]


def _is_numbered_listing(text: str) -> bool:
    """Return whether `text` has line numbers, as from `cat -n`, as opposed to an ID column."""
    lines = text[:_SAMPLE_CHARS].splitlines()[:_SAMPLE_ROWS]
    matches = list(filter(None, map(_NUMBERED_LINE.match, lines)))
    numbers = [int(match["number"]) for match in matches]
    consecutive_count = sum(second - first == 1 for first, second in pairwise(numbers))
    if consecutive_count <= _MIN_REGULARITY * len(lines):
        return False
    if _NUMBERED_LINE.match(lines[0]) and any(not match["text"] for match in matches):
        return True
    return any(match["padding"] or match["text"].startswith("  ") for match in matches)


def _check_single_table(text: str, delimiter: str, leading_rows: list[Row]) -> None:
    """Raise `MalformedError` if a second table follows a blank row: its rows would be counted.

    A repetition of one of `leading_rows`, the first table's titles and header, is allowed.
    """
    line_break = "\n" if "\n" in text else "\r"
    blank_rows = re.finditer(line_break + r"[,;|\t ]*+[\r\n]", text)
    offsets = [match.end() for match in islice(blank_rows, _MAX_CHECKED_BLANK_ROWS + 1)]
    if len(offsets) > _MAX_CHECKED_BLANK_ROWS:
        return
    for offset in offsets:
        rows = _read_sample(text[offset : offset + _SAMPLE_CHARS], delimiter)
        regularity, header_index = _detect_layout(rows)
        if regularity < _MIN_REGULARITY:
            continue
        header = rows[header_index]
        is_inside_quotes = text.count('"', 0, offset) % 2 == 1
        if is_inside_quotes or header in leading_rows:
            continue
        body = rows[header_index + 1 :]
        has_values = sum(any(get_value_mask(row)) for row in body) > len(body) / 2
        if has_values and not re.search("[0-9]", "".join(header)) and not is_data_row(header, body):
            header_text = delimiter.join(header)[:60]
            raise MalformedError(f"it holds a second table, under the header {header_text!r}")


def _transpose_rows(rows: Iterator[Row], width: int, char_count: int) -> list[list[str]]:
    """Return `rows` as `width` columns. `char_count`, the text's length, bounds the cell count."""
    columns: list[list[str]] = [[] for _ in range(width)]
    width_counts: Counter[int] = Counter()
    last_row: Row = []
    # In batches, because the garbage collector would traverse a million live rows many times.
    while batch := list(islice(rows, _BATCH_ROWS)):
        last_row = batch[-1]
        row_widths = list(map(len, batch))
        width_counts.update(row_widths)
        if max(row_widths) > width:
            for row_number, row in enumerate(batch, len(columns[0]) + 1):
                if "".join(row[width:]).strip():
                    raise MalformedError(
                        f"record {row_number} has {len(row)} cells, but the header has {width}"
                    )
                del row[width:]
        for column, cells in zip_longest(columns, zip_longest(*batch, fillvalue="")):
            column.extend(map(str.strip, cells or [""] * len(batch)))
        if len(columns[0]) * width > char_count + 100_000:
            raise MalformedError("most of its rows are far shorter than the header")

    short_row_count = sum(count for row_width, count in width_counts.items() if row_width < width)
    is_last_shortest = len(last_row) < min(set(width_counts) - {len(last_row)}, default=0)
    if short_row_count == 1 and is_last_shortest and not is_note_row(last_row):
        raise MalformedError(f"record {len(columns[0])} is cut off")
    return columns
