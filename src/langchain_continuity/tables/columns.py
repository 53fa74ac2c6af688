"""A column whose cells are normalized to one type, for SQL and for statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

SHORT_DECIMAL_PLACES = 6


class ColumnType(StrEnum):
    """The type of a column. The values are shown to the model."""

    TEXT = "TEXT"
    INTEGER = "INTEGER"
    REAL = "REAL"
    DECIMAL = "DECIMAL"
    """Numbers that do not fit in 64 bits. SQLite stores them as text."""
    BOOLEAN = "BOOLEAN"
    DATE = "DATE"
    DATETIME = "DATETIME"
    VERSION = "VERSION"
    JSON = "JSON"
    AMBIGUOUS = "AMBIGUOUS"
    """The cells have several interpretations. `values` has their text."""


NUMERIC_TYPES = frozenset({ColumnType.INTEGER, ColumnType.REAL, ColumnType.DECIMAL})
DATE_TYPES = frozenset({ColumnType.DATE, ColumnType.DATETIME})


@dataclass(frozen=True, eq=False)
class Column:
    """The normalized values of one field."""

    type: ColumnType
    values: list[Any]
    """An `int`, `Decimal` or `str` for each row. None if its cell is empty or unreadable."""
    unit: str = ""
    """The unit of all `values`, such as "$", "s" or "UTC"."""
    unreadable_cells: Mapping[str, int] = field(default_factory=dict)
    """The number of occurrences of each non-empty cell whose value is None."""
    has_long_decimals: bool = False
    """Whether a number has over `SHORT_DECIMAL_PLACES` decimal places or over 15 digits."""
    note: str = ""
    """An assumption about the cells, or the reason why they are ambiguous."""
    alternatives: Mapping[str, Column] = field(default_factory=dict)
    """The unambiguous interpretations of an ambiguous column, by the suffix of their SQL name."""

    @cached_property
    def null_count(self) -> int:
        """The number of rows without a value. `list.count` would compare each `Decimal` slowly."""
        return len([value for value in self.values if value is None])

    @property
    def is_empty(self) -> bool:
        """Whether no row has a value, so that `type` is arbitrary."""
        return all(value is None for value in self.values)


def build_text_column(cells: list[str], column_type: ColumnType = ColumnType.TEXT) -> Column:
    """Return a column with `cells` as its values, and None for each empty one."""
    return Column(column_type, [cell or None for cell in cells])


def build_ambiguous_column(cells: list[str], reason: str, **alternatives: Column) -> Column:
    """Return a column that queries can use only through one of its `alternatives`."""
    values = [cell or None for cell in cells]
    return Column(ColumnType.AMBIGUOUS, values, note=reason, alternatives=alternatives)
