"""Infers the type of a table's field, and parses its cells as that type."""

import re
from collections import Counter
from collections.abc import Callable
from copy import replace
from decimal import Decimal
from itertools import compress
from types import NoneType
from typing import NamedTuple

from packaging.version import Version

from langchain_continuity.tables.cells import map_distinct, normalize_cells, normalize_unicode
from langchain_continuity.tables.columns import (
    Column,
    ColumnType,
    build_ambiguous_column,
    build_text_column,
)
from langchain_continuity.tables.date_columns import parse_date_column
from langchain_continuity.tables.numbers import MISSING_VALUES, is_number
from langchain_continuity.tables.numeric_columns import (
    build_number_column,
    parse_clock_column,
    parse_number_column,
    parse_quantity_column,
)
from langchain_continuity.tables.table import Table, TableFormat, is_id_field
from langchain_continuity.tables.units import find_unit_scale, parse_clock, parse_quantity
from langchain_continuity.text.dates import is_date
from langchain_continuity.text.languages import build_phrase_pattern
from langchain_continuity.text.serialization import dump_compact_json

_SAMPLE_SIZE = 200
_MAX_UNREADABLE_SPELLINGS = 5
_MAX_UNREADABLE_FRACTION = 0.1
_MAX_TYPICAL_MINOR_VERSION = 39
_BOOLEANS = frozendict(true=1, false=0)
_VERSION_FIELD_NAME = re.compile(rf"(?i:{build_phrase_pattern('versions')})\W*$")
_PREFIXED_OR_THREE_PART_VERSION = re.compile(
    r"[vV][0-9]{1,9}\b.{0,40}|[0-9]{1,9}(?:\.[0-9]{1,9}){2}.{0,40}"
)
_TWO_PART_VERSION = re.compile(r"[0-9]{1,4}(?:\.(?:0|[1-9][0-9]{0,2}))?")
_DATE_OR_VERSION = re.compile(r"[1-9][0-9]?\.[1-9][0-9]?\.[1-9]?[0-9]")
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,58}")
_ZERO_PADDED_INTEGER = re.compile(r"0[0-9]+")
_NUMBER_WITH_REMARK = re.compile(r"^([0-9]+) \([^()]*\)$")


class _CellParser(NamedTuple):
    accepts_cell: Callable[[str], object]
    parse_column: Callable[[Table, list[str]], Column]
    """Takes cells that are either empty or accepted."""


def get_column(table: Table, name: str) -> Column:
    """Return the field `name` of `table` as a cached column of the type that most cells have."""
    if name not in table.typed_columns:
        table.typed_columns[name] = _parse_field(table, name)
    return table.typed_columns[name]


def get_text_values(table: Table, name: str) -> list[str | None]:
    """Return the cells of the field `name` as text, with None for each missing one."""
    cells = table.get_text_column(name)
    if table.format is not TableFormat.JSON:
        return [cell or None for cell in normalize_cells(cells)]
    # In JSON, whitespace is data, and an empty string differs from null.
    if all(cells) and all(map(str.isascii, cells)):
        return list(cells)
    pairs = zip(table.columns[name], cells, strict=True)
    return [None if value is None else normalize_unicode(cell) for value, cell in pairs]


def _parse_field(table: Table, name: str) -> Column:
    values = table.columns[name]
    value_types = set(map(type, values)) - {NoneType}
    if value_types == {bool}:
        return Column(ColumnType.BOOLEAN, values)
    if value_types & {list, dict}:
        texts = [None if value is None else dump_compact_json(value) for value in values]
        return Column(ColumnType.JSON, [text and normalize_unicode(text) for text in texts])
    if value_types and value_types <= {int, Decimal}:
        return build_number_column(values)

    cells = normalize_cells(table.get_text_column(name))
    if table.format is TableFormat.ALIGNED:  # such as kubectl's "3 (2d ago)"
        cells = map_distinct(lambda cell: _NUMBER_WITH_REMARK.sub(r"\1", cell), cells)
    column = parse_cells(table, name, cells)
    if column is None:
        return Column(ColumnType.TEXT, get_text_values(table, name))
    return _count_unreadable_cells(column, cells)


def parse_cells(table: Table, name: str, cells: list[str]) -> Column | None:
    """Return `cells`, the field `name` of `table`, as a typed column, or None if they are text."""
    distinct_cells = dict.fromkeys(cells)
    spellings = [cell for cell in distinct_cells if cell.casefold() not in MISSING_VALUES]
    parser = _select_parser(name, spellings) if spellings else None
    if parser is None:
        return None
    if parser.parse_column is parse_number_column:
        numbers = table.parse_numbers(cells)  # much faster than testing each cell
        if not numbers.parse_error:
            return build_number_column(numbers.values, numbers.unit)
    accepted = [cell for cell in spellings if parser.accepts_cell(cell)]
    rejected_count = len(spellings) - len(accepted)
    if rejected_count > max(_MAX_UNREADABLE_SPELLINGS, _MAX_UNREADABLE_FRACTION * len(spellings)):
        return None
    if len(accepted) < len(distinct_cells):
        accepted_set = set(accepted)
        cells = [cell if cell in accepted_set else "" for cell in cells]
    return parser.parse_column(table, cells)


def _count_unreadable_cells(column: Column, cells: list[str]) -> Column:
    """Return `column` with `unreadable_cells` set, in its alternatives too."""
    counts = Counter(compress(cells, [value is None for value in column.values]))
    del counts[""]
    alternatives = {
        suffix: _count_unreadable_cells(alternative, cells)
        for suffix, alternative in column.alternatives.items()
    }
    return replace(column, unreadable_cells=counts, alternatives=alternatives)


def _select_parser(name: str, spellings: list[str]) -> _CellParser | None:
    """Return the parser for most of the distinct cells of the field `name`, or None for text."""
    sample = spellings[:: len(spellings) // _SAMPLE_SIZE + 1]

    def compute_fraction(predicate: Callable[[str], object]) -> float:
        return sum(map(bool, map(predicate, sample))) / len(sample)

    if is_id_field(name):
        is_integer = all(map(_CANONICAL_INTEGER.fullmatch, spellings))
        return _CellParser(is_number, parse_number_column) if is_integer else None
    if all(cell.casefold() in _BOOLEANS for cell in spellings):
        return _CellParser(bool, _parse_boolean_column)
    if _is_version_field_name(name) and compute_fraction(lambda cell: "." in cell) > 0.5:
        return _select_version_parser(spellings)
    if all(_DATE_OR_VERSION.fullmatch(cell) and is_date(cell) for cell in spellings):
        return _CellParser(bool, _parse_date_or_version_column)
    if (
        compute_fraction(is_date) > 0.5
        and compute_fraction(lambda cell: _is_version(cell) and not is_date(cell)) < 0.1
    ):
        return _CellParser(bool, parse_date_column)
    # A smaller fraction of versions among numbers is more likely to be typos.
    if compute_fraction(_is_version) >= 0.1:
        return _select_version_parser(spellings)
    if compute_fraction(is_number) >= 0.5:
        if any(map(_ZERO_PADDED_INTEGER.fullmatch, spellings)):  # such as postal codes
            return None
        if _may_be_versions(spellings):
            return _CellParser(bool, _parse_number_or_version_column)
        return _CellParser(is_number, parse_number_column)
    if compute_fraction(parse_clock) > 0.5 and not any(map(_has_known_unit, sample)):
        return _CellParser(parse_clock, parse_clock_column)
    if compute_fraction(parse_quantity) > 0.5:
        units = {unit for cell in sample for _, unit in parse_quantity(cell)}
        if len(units) == 1 or compute_fraction(_has_known_unit) > 0.5 or find_unit_scale(units):
            return _CellParser(
                lambda cell: cell == "0" or parse_quantity(cell), parse_quantity_column
            )
    return None


def _parse_boolean_column(table: Table, cells: list[str]) -> Column:
    return Column(ColumnType.BOOLEAN, map_distinct(lambda cell: _BOOLEANS.get(cell.lower()), cells))


def try_parse_version(text: str) -> Version | None:
    """Return `text` as a version, or None if it is not one."""
    try:
        return Version(text)
    except ValueError:
        return None


def _select_version_parser(spellings: list[str]) -> _CellParser | None:
    """Return a parser only if every cell is a version, so that no tag such as "latest" is lost."""
    if not all(map(try_parse_version, spellings)):
        return None
    return _CellParser(bool, lambda table, cells: build_text_column(cells, ColumnType.VERSION))


def _parse_date_or_version_column(table: Table, cells: list[str]) -> Column:
    dates = parse_date_column(table, cells)
    return build_ambiguous_column(
        cells,
        f"{next(filter(None, cells))!r} may be a date or a version",
        **(dates.alternatives or {"date": dates}),
        version=build_text_column(cells, ColumnType.VERSION),
    )


def _parse_number_or_version_column(table: Table, cells: list[str]) -> Column:
    return build_ambiguous_column(
        cells,
        "it may hold numbers or versions, in which 3.10 follows 3.9",
        number=build_number_column([Decimal(cell) if cell else None for cell in cells]),
        version=build_text_column(cells, ColumnType.VERSION),
    )


def _may_be_versions(spellings: list[str]) -> bool:
    """Return whether numbers are spelled like versions, as 3.9 beside 3.10 is.

    Decimals are either all padded with zeros or not padded at all, and a column of them soon has
    a fraction such as .05 or .75.
    """
    if not all(map(_TWO_PART_VERSION.fullmatch, spellings)):
        return False
    minors = {cell.partition(".")[2] for cell in spellings} - {""}
    if len(set(map(len, minors))) < 2 or max(map(int, minors)) > _MAX_TYPICAL_MINOR_VERSION:
        return False
    # Versions reach .10 by way of .9, whereas rates such as 0.1, 0.15 and 0.2 do not.
    return any(minor in ("7", "8", "9", "10", "20", "30") for minor in minors)


def _is_version_field_name(name: str) -> bool:
    """Return whether the last word of `name`, in snake or camel case, means "version"."""
    return bool(_VERSION_FIELD_NAME.search(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name)))


def _is_version(cell: str) -> bool:
    return bool(_PREFIXED_OR_THREE_PART_VERSION.fullmatch(cell)) and not is_number(cell)


def _has_known_unit(cell: str) -> bool:
    terms = parse_quantity(cell)
    return bool(terms and find_unit_scale([terms[0][1]])) and not parse_clock(cell)
