"""Parses cells as numbers, quantities with a unit, or clock values.

Each function takes normalized cells that are either empty or of its type.
"""

import re
from collections.abc import Mapping
from decimal import Decimal

from langchain_continuity.tables.cells import map_distinct
from langchain_continuity.tables.columns import (
    SHORT_DECIMAL_PLACES,
    Column,
    ColumnType,
    build_ambiguous_column,
    build_text_column,
)
from langchain_continuity.tables.numbers import ParsedNumbers, Values, split_number_unit
from langchain_continuity.tables.table import Table
from langchain_continuity.tables.units import find_unit_scale, parse_clock, parse_quantity

INT64_RANGE = range(-(2**63), 2**63)
LONG_DECIMAL = re.compile(rf"\.[0-9]{{{SHORT_DECIMAL_PLACES + 1}}}|[0-9.]{{17}}|[0-9]{{16}}|[eE]")
_FLOAT_DIGITS = 15


def build_number_column(values: Values, unit: str = "", note: str = "") -> Column:
    """Return `values` as a column of the narrowest type that represents each of them exactly."""
    numbers = list(filter(None, values))
    if set(map(type, values)) <= {int, type(None)}:
        extremes = (min(numbers, default=0), max(numbers, default=0))
        is_exact = all(number in INT64_RANGE for number in extremes)
        return Column(
            ColumnType.INTEGER if is_exact else ColumnType.DECIMAL, values, unit, note=note
        )
    long_texts = [
        text
        for text in map(str, numbers)
        # The pattern is slow, and matches a short text only if it has an exponent.
        if (len(text) > SHORT_DECIMAL_PLACES + 1 or "E" in text or "e" in text)
        and LONG_DECIMAL.search(text)
    ]
    column_type = (
        ColumnType.REAL if all(map(_is_exact_as_float, long_texts)) else ColumnType.DECIMAL
    )
    return Column(column_type, values, unit, has_long_decimals=bool(long_texts), note=note)


def _is_exact_as_float(text: str) -> bool:
    """Return whether `text` is the shortest or the 17-digit notation of a float."""
    value = float(text)
    if abs(value) > 10**_FLOAT_DIGITS:
        return Decimal(text) == Decimal(repr(value))
    return Decimal(text) in (Decimal(repr(value)), Decimal(f"{value:.17g}"))


def parse_number_column(table: Table, cells: list[str]) -> Column:
    """Parse `cells` as numbers, optionally with a currency or percent sign."""
    numbers = table.parse_numbers(cells)
    if not numbers.parse_error:
        return build_number_column(numbers.values, numbers.unit)
    if numbers.alternatives:
        return _build_separator_alternatives(cells, numbers)
    amounts, units = zip(*map_distinct(split_number_unit, cells), strict=True)
    if len(set(units) - {""}) > 1:
        return _build_unit_alternatives(table, cells, list(amounts), list(units))
    return build_ambiguous_column(cells, "it mixes decimal points and decimal commas")


def _build_separator_alternatives(cells: list[str], numbers: ParsedNumbers) -> Column:
    point_values, comma_values = numbers.alternatives
    return build_ambiguous_column(
        cells,
        numbers.parse_error,
        decimal_point=build_number_column(point_values, numbers.unit),
        decimal_comma=build_number_column(comma_values, numbers.unit),
    )


def _build_unit_alternatives(
    table: Table, cells: list[str], amounts: list[str], units: list[str]
) -> Column:
    reason = f"it mixes units ({', '.join(sorted(set(units) - {''})[:5])})"
    numbers = table.parse_numbers(amounts)
    if numbers.parse_error:
        return build_ambiguous_column(cells, reason)
    return build_ambiguous_column(
        cells, reason, number=build_number_column(numbers.values), unit=build_text_column(units)
    )


def parse_quantity_column(table: Table, cells: list[str]) -> Column:
    """Parse `cells` as quantities. If they have several units, convert them to the base unit."""
    terms_by_cell = {cell: parse_quantity(cell) for cell in dict.fromkeys(cells) if cell}
    all_terms = [*terms for terms in terms_by_cell.values()]
    units = {unit for _, unit in all_terms}
    factors: Mapping[str, Decimal | int]
    if len(units) == 1:
        (base_unit,) = units
        factors = {base_unit: 1}
    elif scale := find_unit_scale(units):
        base_unit, factors = scale
    elif max(map(len, terms_by_cell.values())) == 1:
        terms = [(terms_by_cell.get(cell) or [(cell, "")])[0] for cell in cells]
        return _build_unit_alternatives(
            table, cells, [amount for amount, _ in terms], [unit for _, unit in terms]
        )
    else:
        return build_ambiguous_column(cells, f"it mixes units ({', '.join(sorted(units)[:5])})")

    amount_texts = list(dict.fromkeys(amount for amount, _ in all_terms))

    def convert_amounts(amounts: Values) -> Values:
        amounts_by_text = dict(zip(amount_texts, amounts, strict=True))
        values_by_cell = {
            cell: sum((amounts_by_text[amount] or 0) * factors[unit] for amount, unit in terms)
            for cell, terms in terms_by_cell.items()
        }
        return list(map(values_by_cell.get, cells))

    numbers = table.parse_numbers(amount_texts)
    if numbers.parse_error:
        reason = "its numbers do not show which character is the decimal separator"
        if not numbers.alternatives:
            return build_ambiguous_column(cells, reason)
        alternatives = tuple(map(convert_amounts, numbers.alternatives))
        parsed = ParsedNumbers([], reason, alternatives=alternatives, unit=base_unit)
        return _build_separator_alternatives(cells, parsed)
    if base_unit == "b" and len(units) > 1:
        note = "1 kB is taken as 1,000 bytes and 1 KiB as 1,024"
        return build_number_column(convert_amounts(numbers.values), "bytes", note)
    unit = _find_unit_spelling(base_unit, next(filter(parse_quantity, terms_by_cell)))
    return build_number_column(convert_amounts(numbers.values), unit)


def _find_unit_spelling(unit: str, cell: str) -> str:
    """Return the lowercase `unit` in the letter case that it has at the end of `cell`."""
    suffix = cell[-len(unit) :]
    return suffix if suffix.casefold() == unit else unit


def parse_clock_column(table: Table, cells: list[str]) -> Column:
    """Parse `cells` as times of day or durations, in seconds."""
    clocks = map_distinct(parse_clock, cells)
    distinct_clocks = set(filter(None, clocks))

    def convert_clocks(*, minutes_first: bool) -> Column:
        seconds = {clock: clock.to_seconds(minutes_first) for clock in distinct_clocks}
        return build_number_column([seconds[clock] if clock else None for clock in clocks], "s")

    short_clocks = [clock for clock in distinct_clocks if len(clock.parts) == 2]
    if not short_clocks or any(clock.has_meridiem for clock in distinct_clocks):
        return convert_clocks(minutes_first=False)
    has_long_clocks = len(short_clocks) < len(distinct_clocks)
    # Only seconds have a fraction.
    if any(clock.parts[1] % 1 or (has_long_clocks and clock.is_minutes) for clock in short_clocks):
        return convert_clocks(minutes_first=True)
    example = next(cell for cell in cells if cell.count(":") == 1)
    return build_ambiguous_column(
        cells,
        f"{example!r} may be h:mm or m:ss",
        h_mm=convert_clocks(minutes_first=False),
        m_ss=convert_clocks(minutes_first=True),
    )
