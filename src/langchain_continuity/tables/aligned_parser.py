"""Parses tables as command-line tools print them: in aligned columns, or with box borders."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from langchain_continuity.tables.csv_parser import parse_csv
from langchain_continuity.tables.errors import MalformedError
from langchain_continuity.tables.header_detection import (
    MAX_SURROUNDING_ROWS,
    Row,
    get_value_mask,
    is_data_row,
)
from langchain_continuity.tables.table import Table, TableFormat, deduplicate_names
from langchain_continuity.tables.total_rows import remove_total_rows

type _Span = tuple[int, int]
"""The start and end offset of a column within a line."""

_SAMPLE_CHARS = 30_000
_SAMPLE_ROWS = 40
_MIN_ROWS = 3
_MAX_HEADER_CHARS = 1_000
_BATCH_ROWS = 2_000
_GAP = re.compile(r"(?<=\S) {2,}(?=\S)")
_WORD = re.compile(r"\S+")
_COLUMN_NAME = re.compile(r"(?=.{1,40}$)[\w%#][\w%#/().+-]*(?: [\w%#/()$+-]+){0,3}")
_RULE = re.compile(r"(?=.*[-=─━═]{2})[-=+|: \u2500-\u257f]+")
_BOX_TO_PIPE = str.maketrans("│┃║", "|||")
_ELLIPSIS_ROW = re.compile(r"\.{2,3}(?: +\.{3})+")


def parse_aligned(text: str) -> Table | None:
    """Return the table in `text`, or None if `text` is not a printed table.

    Raises:
        MalformedError: The program that printed the table omitted some of its rows.
    """
    sample = text[:_SAMPLE_CHARS].splitlines()[: MAX_SURROUNDING_ROWS + _SAMPLE_ROWS]
    leading_lines = sample[:MAX_SURROUNDING_ROWS]
    if _has_borders(leading_lines):
        lines = (line for line in text.splitlines() if not _RULE.fullmatch(line))
        return parse_csv("\n".join(lines).translate(_BOX_TO_PIPE))
    for header_index in _iter_header_candidates(leading_lines):
        # The sample rejects most other texts before all their lines are split.
        if _parse_lines(sample, header_index):
            return _parse_lines(text.splitlines(), header_index)
    return None


def _has_borders(lines: list[str]) -> bool:
    """Return whether `lines` start a table that is drawn like those of `mysql` or `duckdb`."""
    return any(
        _RULE.fullmatch(line) and line[0] in "+┌┏╔╭" and next_line.startswith(tuple("|│┃║"))
        for line, next_line in pairwise(lines)
    )


def _iter_header_candidates(lines: list[str]) -> Iterator[int]:
    """Yield the index of each line with column names that does not continue another table."""
    for index, line in enumerate(lines):
        is_first = index == 0 or not _GAP.search(lines[index - 1])
        if not is_first or len(line) > _MAX_HEADER_CHARS or re.search("[\t,;|]", line):
            continue
        words = line.split()
        if len(words) > 1 and (_GAP.search(line) or line.isupper()):
            yield index


def _parse_lines(lines: list[str], header_index: int) -> Table | None:
    header = lines[header_index].rstrip()
    body = [line.rstrip() for line in lines[header_index + 1 :]]
    footer = _remove_footer(body)
    body = [line for line in body if line != header and not _RULE.fullmatch(line)]
    if len(body) < _MIN_ROWS or "" in body:  # Another table may follow a blank line.
        return None
    rows = _split_rows(header, body)
    if rows is None:
        return None
    names = rows[0]
    sample = rows[1:_SAMPLE_ROWS]
    if not _is_header(names, sample):
        return None
    if any(map(_ELLIPSIS_ROW.fullmatch, body)):
        raise MalformedError("the program that printed it replaced some rows by an ellipsis")
    names = deduplicate_names([names[0] or "index", *names[1:]])
    columns = [[row[index] for row in rows[1:]] for index in range(len(names))]
    table = Table(
        dict(zip(names, columns, strict=True)),
        TableFormat.ALIGNED,
        surrounding_text=" / ".join(filter(None, map(str.strip, lines[:header_index] + footer))),
    )
    return remove_total_rows(table)


def _remove_footer(body: list[str]) -> list[str]:
    """Remove the last lines of `body` that have no columns, in place, and return them."""
    footer: list[str] = []
    has_gaps = any(map(_GAP.search, body[:_MIN_ROWS]))
    while body and len(footer) < MAX_SURROUNDING_ROWS:
        if body[-1] and (not has_gaps or _GAP.search(body[-1]) or _continues_table(body)):
            break
        footer.insert(0, body.pop())
    return footer


def _continues_table(body: list[str]) -> bool:
    """Return whether the last line of `body` has as many words as the line above it."""
    return len(body) > 1 and len(body[-1].split()) == len(body[-2].split()) > 2


def _is_header(names: Row, rows: list[Row]) -> bool:
    """Return whether `names` are column names for `rows`, as opposed to code, prose or a log."""
    named_columns = names if names[0] else names[1:]  # A data frame's index has no name.
    if len(named_columns) < 2 or not all(map(_COLUMN_NAME.fullmatch, named_columns)):
        return False
    if any(get_value_mask(names)) or is_data_row(names, rows):
        return False
    return all(row[0] and any(row[1:]) for row in rows)


def _split_rows(header: str, body: list[str]) -> list[Row] | None:
    """Return the cells of `header` and of each line of `body`, or None if they are not aligned."""
    lines = [header, *body]
    spans = _merge_spans(_find_spans(lines), header, body)
    names = [header[start:end].strip() for start, end in spans]
    words = header.split()
    # `ps` separates columns by one space, and lets a long value shift the rest of its line.
    if list(filter(None, names)) != words and _are_words_aligned(header, body[:_SAMPLE_ROWS]):
        rows = [line.split(maxsplit=len(words) - 1) for line in lines]
        if all(len(row) == len(words) for row in rows):
            return rows
    if len(spans) > 1 and not any(map(_GAP.search, names)):
        starts = [0, *(start for start, _ in spans[1:])]
        slices = list(map(slice, starts, [*starts[1:], None], strict=True))
        return [[line[cell].strip() for cell in slices] for line in lines]
    # Wide characters align on the screen, but not by their offsets.
    rows = [_GAP.split(line.strip()) for line in lines]
    return rows if len(set(map(len, rows))) == 1 else None


def _find_spans(lines: list[str]) -> list[_Span]:
    """Return the runs of offsets at which some of `lines` has a character other than a space."""
    width = min(max(map(len, lines), default=0), 2 * _MAX_HEADER_CHARS) + 1
    is_filled = np.zeros(width, bool)
    for start in range(0, len(lines), _BATCH_ROWS):
        batch = np.array(lines[start : start + _BATCH_ROWS], f"U{width}")
        is_filled |= (batch.view(np.uint32).reshape(-1, width) > ord(" ")).any(axis=0)
    return [match.span() for match in re.finditer(b"\1+", is_filled.tobytes())]


def _merge_spans(spans: list[_Span], header: str, body: list[str]) -> list[_Span]:
    """Join the `spans` that are only a word of a column's name or of its cells."""
    merged = spans[:1]
    joins_next = False
    for index, (start, end) in enumerate(spans[1:], 1):
        left_gap = start - spans[index - 1][1]
        right_gap = spans[index + 1][0] - end if index + 1 < len(spans) else left_gap
        is_fragment = not header[start:end].strip() or (
            min(left_gap, right_gap) == 1 and not any(line[start:end].strip() for line in body)
        )
        # A right-aligned column extends to the left, so a fragment joins the nearer span.
        if joins_next or (is_fragment and left_gap <= right_gap):
            merged[-1] = (merged[-1][0], end)
            joins_next = joins_next and is_fragment
        else:
            merged.append((start, end))
            joins_next = is_fragment
    return merged


def _are_words_aligned(header: str, lines: list[str]) -> bool:
    """Return whether, in many `lines`, each word starts or ends with its word of `header`."""
    names = list(_WORD.finditer(header))

    def is_aligned(line: str) -> bool:
        pairs = zip(names, _WORD.finditer(line), strict=False)
        return all(name.start() == word.start() or name.end() == word.end() for name, word in pairs)

    return sum(map(is_aligned, lines)) >= len(lines) / 4
