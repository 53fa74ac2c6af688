"""The functions and collations that queries use in place of, or in addition to, SQLite's."""

import math
import re
import sqlite3
import statistics
from collections.abc import Callable
from decimal import Context, Decimal
from functools import cache, partial
from typing import Any

from langchain_continuity.tables.column_types import try_parse_version
from langchain_continuity.tables.columns import SHORT_DECIMAL_PLACES
from langchain_continuity.tables.numbers import format_number, parse_numbers
from langchain_continuity.tables.numeric_columns import INT64_RANGE

type _Number = Decimal | int

PLAIN_NUMBER = re.compile(
    r"[-+]?(?:[0-9]{1,99}(?:\.[0-9]{1,99})?|\.[0-9]{1,99})(?:[eE][-+]?[0-9]{1,3})?"
)
NUMBER_COLLATION = "number"
VERSION_COLLATION = "version"
CHECK_NUMBER = "_check_number"
CHECK_NUMBER_PREFIX = "_check_number_prefix"
"""For a cast, which reads '12 items' as 12."""

_NUMBER_TEXT = re.compile(rf"\s*{PLAIN_NUMBER.pattern}\s*\Z", re.ASCII)
_NUMBER_PREFIX = re.compile(rf"\s*(?>{PLAIN_NUMBER.pattern})(?!,[0-9])", re.ASCII)
_ISO_DATE_PREFIX = re.compile(r"[0-9]{4}-[0-9]{2}\b")
_CONTEXT = Context(prec=200, traps=[])
_MAX_BUFFERED_VALUES = 2_000_000
_ABSOLUTE_TOLERANCE = 1e-9
_RELATIVE_TOLERANCE = 4e-16
_SHORT_DECIMAL_SCALE = 10**SHORT_DECIMAL_PLACES
_MIN_LARGE_MAGNITUDE = 1e9
"""From here on, a float cannot hold `SHORT_DECIMAL_PLACES` decimal places."""


class Arithmetic:
    """Converts between SQLite's binary floats and decimals, for one query."""

    def __init__(self) -> None:
        self.error = ""
        """The message of the last failed function, which `sqlite3` does not propagate."""
        self.has_short_decimals = False
        """Whether no input has more than `SHORT_DECIMAL_PLACES` decimal places. If so, a float that
        differs from such a decimal only by a rounding error, like `3 * 0.1`, is that decimal."""
        self._exact_results: dict[float, Decimal] = {}

    def to_decimal(self, value: Any) -> _Number:
        """Return the SQL `value` as an exact number. Raise `ValueError` if it is not a number."""
        if type(value) is int:
            return value
        if type(value) is float:
            if value in self._exact_results:
                return self._exact_results[value]
            return Decimal(repr(self._remove_rounding_error(value)))
        return Decimal(self.check_number(_NUMBER_TEXT, value))

    def check_number(self, pattern: re.Pattern[str], value: Any) -> Any:
        """Return the SQL `value`. Raise `ValueError` for text that does not match `pattern`."""
        if not isinstance(value, str | bytes) or (type(value) is str and pattern.match(value)):
            return value
        if type(value) is str and _ISO_DATE_PREFIX.match(value):
            advice = "For a date x, use julianday(x) to subtract, date(x, '+1 day') or date(x)."
        else:
            advice = "Exclude such rows with WHERE, or use number(x), which is NULL for them."
        self.error = f"{value[:40]!r} is not a number. {advice}"
        raise ValueError(self.error)

    def _remove_rounding_error(self, value: float) -> float:
        if not self.has_short_decimals:
            return value
        rounded = float(f"{round(value, SHORT_DECIMAL_PLACES):.15g}")
        tolerance = max(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * abs(value))
        return rounded if rounded and abs(rounded - value) <= tolerance else value

    def to_sql(self, number: _Number) -> int | float:
        """Return `number` as a SQL value. `to_decimal` restores any digits that a float drops."""
        if isinstance(number, int) and number in INT64_RANGE:
            return number
        value = float(Decimal(number))
        if self.to_decimal(value) != number and abs(value) >= _MIN_LARGE_MAGNITUDE:
            self._exact_results[value] = Decimal(number)
        return value

    def format_float(self, value: float) -> str:
        """Return `value` in decimal notation, without a fraction if it is whole."""
        if not math.isfinite(value):
            return str(value)
        return format_number(_CONTEXT.normalize(self.to_decimal(value)))

    def check_value_count(self, value_count: int) -> None:
        """Raise `ValueError` if an aggregate that holds `value_count` values is at its limit."""
        if value_count >= _MAX_BUFFERED_VALUES:
            self.error = f"An aggregate has over {_MAX_BUFFERED_VALUES:,} values. Filter the rows."
            raise ValueError(self.error)


class _Sum:
    """The exact `sum`, which refuses text instead of counting it as 0."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._integer_total = 0
        self._scaled_total = 0
        self._decimal_total = Decimal()
        self._is_integer = True
        self._count = 0

    def step(self, value: Any) -> None:
        if value is None:
            return
        self._count += 1
        if type(value) is int:
            self._integer_total += value
            return
        self._is_integer = False
        if type(value) is float and abs(value) < _MIN_LARGE_MAGNITUDE:
            scaled_value = round(value * _SHORT_DECIMAL_SCALE)
            if scaled_value / _SHORT_DECIMAL_SCALE == value:  # much faster than a `Decimal`
                self._scaled_total += scaled_value
                return
        self._decimal_total = _CONTEXT.add(self._decimal_total, self._arithmetic.to_decimal(value))

    def compute_total(self) -> _Number:
        if self._is_integer:
            return self._integer_total
        scaled_total = self._scaled_total + self._integer_total * _SHORT_DECIMAL_SCALE
        return _CONTEXT.add(
            self._decimal_total, _CONTEXT.divide(scaled_total, _SHORT_DECIMAL_SCALE)
        )

    def finalize(self) -> int | float | None:
        return self._arithmetic.to_sql(self.compute_total()) if self._count else None


class _Average(_Sum):
    def finalize(self) -> float | None:
        return float(_CONTEXT.divide(self.compute_total(), self._count)) if self._count else None


class _Statistic:
    """An aggregate that applies `compute` to all its values, if there are `min_count` or more."""

    def __init__(
        self, arithmetic: Arithmetic, compute: Callable[[list[float]], float], min_count: int
    ) -> None:
        self._arithmetic = arithmetic
        self._compute = compute
        self._min_count = min_count
        self._values: list[float] = []

    def step(self, value: Any) -> None:
        if value is not None:
            self._arithmetic.check_value_count(len(self._values))
            is_number = type(value) in (int, float)
            self._values.append(value if is_number else float(self._arithmetic.to_decimal(value)))

    def finalize(self) -> float | None:
        return self._compute(self._values) if len(self._values) >= self._min_count else None


def register_functions(
    connection: sqlite3.Connection, arithmetic: Arithmetic, *, has_window: bool
) -> list[str]:
    """Add the functions and collations to `connection`, and return the names of the aggregates.

    With `has_window`, SQLite's own aggregates are kept, because they support `OVER`. A window
    function written in Python crashes the interpreter on an empty frame.
    """
    aggregates: dict[str, Callable[[], Any]] = {
        "sum": partial(_Sum, arithmetic),
        "avg": partial(_Average, arithmetic),
        "median": partial(_Statistic, arithmetic, statistics.median, 1),
        "stddev": partial(_Statistic, arithmetic, statistics.stdev, 2),
    }
    names = [name for name in aggregates if not (has_window and _has_function(connection, name))]
    for name in names:
        connection.create_aggregate(name, 1, aggregates[name])
    for name, pattern in ((CHECK_NUMBER, _NUMBER_TEXT), (CHECK_NUMBER_PREFIX, _NUMBER_PREFIX)):
        check = partial(arithmetic.check_number, pattern)
        connection.create_function(name, 1, check, deterministic=True)
    connection.create_function("number", 1, _parse_number, deterministic=True)
    # SQLite's own functions convert only ASCII letters.
    for convert in (str.lower, str.upper):
        function = partial(_convert_case, convert)
        connection.create_function(convert.__name__, 1, function, deterministic=True)
    connection.create_collation(NUMBER_COLLATION, _make_collation(_try_parse_decimal))
    connection.create_collation(VERSION_COLLATION, _make_collation(try_parse_version))
    return names


def _has_function(connection: sqlite3.Connection, name: str) -> bool:
    try:
        connection.execute(f"SELECT {name}(1)")
    except sqlite3.OperationalError:
        return False
    return True


def _parse_number(value: Any) -> Any:
    """Return a formatted number such as "$1,200.50" as a float, and None for other text."""
    if not isinstance(value, str):
        return value
    numbers = parse_numbers([value], ",").values
    return None if not numbers or numbers[0] is None else float(numbers[0])


def _convert_case(convert: Callable[[str], str], value: Any) -> str | None:
    return None if value is None else convert(str(value))


def _try_parse_decimal(text: str) -> Decimal | None:
    return Decimal(text) if PLAIN_NUMBER.fullmatch(text) else None


def _make_collation(try_parse: Callable[[str], Any]) -> Callable[[str, str], int]:
    """Return a collation that orders by `try_parse`, with the texts that it rejects last."""

    @cache
    def compute_key(text: str) -> tuple[bool, Any]:
        parsed = try_parse(text)
        return (True, text) if parsed is None else (False, parsed)

    def compare(left: str, right: str) -> int:
        left_key, right_key = compute_key(left), compute_key(right)
        return (left_key > right_key) - (left_key < right_key)

    return compare
