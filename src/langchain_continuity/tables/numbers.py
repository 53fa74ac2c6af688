"""Parses a column as exact numbers in any common format. It never guesses the decimal separator."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, DecimalException, Inexact, localcontext
from typing import Any, NamedTuple

type Values = list[Decimal | int | None]

MISSING_VALUES = frozenset({"", "-", "–", "—", "n/a", "na", "#n/a", "null", "none", "nan"})
_MAX_NUMBER_CHARS = 60

# The shape of a cell is its text with every nonzero digit replaced by 1, such as $1,101.10.
_DIGITS_TO_SHAPE = bytes.maketrans(b"23456789", b"1" * 8)
_FULLWIDTH_DIGIT = re.compile("[０-９]")
_FULLWIDTH_TO_ASCII = str.maketrans("０１２３４５６７８９．，－％￥", "0123456789.,-%¥")
_FORMATTED_NUMBER = re.compile(
    r"(?P<parenthesis>\()?(?P<sign>[-+−])?\s?(?P<prefix>[A-Z]{0,2}[$€£¥₹]|[A-Z]{3}(?=\s))?\s?"
    r"(?P<inner_minus>[-−])?(?P<digits>[0-9.,][0-9.,'’ \u00a0\u202f]*?(?:[eE][-+]?[0-9]{1,3})?)"
    r"(?P<trailing_minus>-)?\s?(?P<suffix>[%€元]|(?<=\s)[A-Z]{3})?(?(parenthesis)\))"
)
_NEUTRAL_GROUP_SEPARATORS = "'’ \u00a0\u202f"


def _compile_digits_pattern(decimal_separator: str, group_separator: str) -> re.Pattern[str]:
    group = f"[{group_separator}{_NEUTRAL_GROUP_SEPARATORS}]"
    integer = rf"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}}"
    fraction = f"[{decimal_separator}][0-9]+"
    return re.compile(rf"(?:(?:{integer})(?:{fraction})?|{fraction})(?:[eE][-+]?[0-9]+)?")


# Both tables are keyed by decimal separator.
_DIGITS_PATTERNS = frozendict(
    {".": _compile_digits_pattern(".", ","), ",": _compile_digits_pattern(",", ".")}
)
_TO_DECIMAL_LITERAL = frozendict(
    {
        ".": str.maketrans("", "", "," + _NEUTRAL_GROUP_SEPARATORS),
        ",": str.maketrans(",", ".", "." + _NEUTRAL_GROUP_SEPARATORS),
    }
)


class ParsedNumbers(NamedTuple):
    """The result of parsing a column as numbers."""

    values: Values
    """One value per row, None for an empty cell. The list is empty if there is a `parse_error`."""
    parse_error: str = ""
    alternatives: tuple[Values, ...] = ()
    """If only the decimal separator is unknown: the values with a point, and with a comma."""
    unit: str = ""
    """The currency or percent sign of the cells."""


def _match_number(cell: str) -> re.Match[str] | None:
    return _FORMATTED_NUMBER.fullmatch(cell) if len(cell) < _MAX_NUMBER_CHARS else None


def _find_decimal_separators(match: re.Match[str] | None) -> set[str]:
    """Return the decimal separators with which `match` is a valid number."""
    if not match:
        return set()
    digits = match["digits"]
    return {key for key, pattern in _DIGITS_PATTERNS.items() if pattern.fullmatch(digits)}


def detect_decimal_comma(cell: str) -> bool | None:
    """Return whether the decimal separator of `cell` is a comma, or None if it does not say."""
    separators = _find_decimal_separators(_match_number(cell.strip()))
    return "," in separators if len(separators) == 1 else None


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, optionally with a currency or percent sign."""
    if not cell.isascii():
        cell = cell.translate(_FULLWIDTH_TO_ASCII)
    return bool(_find_decimal_separators(_match_number(cell.strip())))


def split_number_unit(cell: str) -> tuple[str, str]:
    """Return the signed digits of the number `cell`, and its currency or percent sign."""
    match = _match_number(cell)
    if not match:
        return "", ""
    return _get_sign(match) + match["digits"], match["prefix"] or match["suffix"] or ""


def parse_numbers(cells: Sequence[Any], ambiguous_separators: str) -> ParsedNumbers:
    """Parse a column as numbers.

    Args:
        cells: The column's values, as strings or as parsed JSON.
        ambiguous_separators: If the column is valid with either decimal separator, and contains
            one of these characters, the result has a `parse_error` and `alternatives`.
    """
    cell_types = set(map(type, cells))
    if cell_types <= {int, Decimal, type(None)}:
        return ParsedNumbers(list(cells))
    if cell_types == {str}:
        return _parse_strings(list(map(str.strip, cells)), ambiguous_separators)
    if type(cells[0]) in (list, dict, bool):  # fails on the first cell, so stringify no other
        return _parse_strings([str(cells[0])], ambiguous_separators)

    numeric_mask = [type(cell) in (int, Decimal) for cell in cells]
    strings = [
        "" if is_numeric or cell is None else str(cell).strip()
        for cell, is_numeric in zip(cells, numeric_mask, strict=True)
    ]

    def restore_numeric_cells(values: Values) -> Values:
        rows = zip(cells, numeric_mask, values, strict=False)
        return [cell if is_numeric else value for cell, is_numeric, value in rows]

    parsed = _parse_strings(strings, ambiguous_separators)
    return parsed._replace(
        values=restore_numeric_cells(parsed.values),
        alternatives=tuple(map(restore_numeric_cells, parsed.alternatives)),
    )


def _parse_strings(cells: list[str], ambiguous_separators: str) -> ParsedNumbers:
    if not (cells[0].casefold() in MISSING_VALUES or is_number(cells[0])):
        return _reject_cell(cells, 0)
    joined = "\0".join(cells)
    if not joined.isascii() and _FULLWIDTH_DIGIT.search(joined):
        cells = [cell.translate(_FULLWIDTH_TO_ASCII) for cell in cells]
        joined = "\0".join(cells)
    # A long column has few distinct shapes, and only those are matched against the patterns.
    shapes = joined.encode(errors="replace").translate(_DIGITS_TO_SHAPE).decode().split("\0")
    if len(shapes) != len(cells):
        return _reject_cell(cells, next(row for row, cell in enumerate(cells) if "\0" in cell))

    matches_by_shape: dict[str, re.Match[str]] = {}
    separators = set(_DIGITS_PATTERNS)
    has_missing_values = False
    for shape in dict.fromkeys(shapes):
        if shape.casefold() in MISSING_VALUES:
            has_missing_values = True
            continue
        match = _match_number(shape)
        separators &= _find_decimal_separators(match)
        if not (match and separators):
            return _reject_cell(cells, shapes.index(shape))
        matches_by_shape[shape] = match

    units = {match["prefix"] or match["suffix"] or "" for match in matches_by_shape.values()} - {""}
    if len(units) > 1:
        error = f"it mixes units ({', '.join(sorted(units)[:5])})"
        return ParsedNumbers([], error)
    unit = "".join(units)

    def convert_cells(separator: str) -> Values:
        if not has_missing_values and _is_unformatted(matches_by_shape, separator):
            return _convert_unformatted(cells, matches_by_shape, separator)
        return _convert_formatted(cells, shapes, matches_by_shape, separator)

    if len(separators) == 2:
        for shape, match in matches_by_shape.items():
            if any(separator in match["digits"] for separator in ambiguous_separators):
                row = shapes.index(shape)
                error = f"{cells[row]!r} in record {row + 1} may have a decimal or a thousands mark"
                alternatives = (convert_cells("."), convert_cells(","))
                return ParsedNumbers([], error, alternatives=alternatives, unit=unit)
    return ParsedNumbers(convert_cells("." if "." in separators else ","), unit=unit)


def _reject_cell(cells: list[str], row: int) -> ParsedNumbers:
    return ParsedNumbers([], f"record {row + 1} holds {cells[row][:40]!r}, unlike a number here")


def _is_unformatted(shapes: Iterable[str], decimal_separator: str) -> bool:
    """Return whether all `shapes` consist of only a minus sign, digits and `decimal_separator`."""
    return all(map(re.compile(rf"-?[01]*[{decimal_separator}]?[01]*").fullmatch, shapes))


def _convert_unformatted(cells: list[str], shapes: Iterable[str], decimal_separator: str) -> Values:
    """Convert `cells` that satisfy `_is_unformatted`. Faster than `_convert_formatted`."""
    if not any(decimal_separator in shape for shape in shapes):
        return list(map(int, cells))
    if decimal_separator == ",":
        cells = "\0".join(cells).replace(",", ".").split("\0")
    return list(map(Decimal, cells))


def _convert_formatted(
    cells: list[str],
    shapes: list[str],
    matches_by_shape: dict[str, re.Match[str]],
    decimal_separator: str,
) -> Values:
    """Convert `cells`, taking the sign and the position of the digits from each cell's shape."""
    layouts = {
        shape: (_get_sign(match), slice(*match.span("digits")))
        for shape, match in matches_by_shape.items()
    }
    signed_digits = [
        layout[0] + cell[layout[1]] if layout else ""
        for cell, layout in zip(cells, map(layouts.get, shapes), strict=True)
    ]
    joined = "\0".join(signed_digits).translate(_TO_DECIMAL_LITERAL[decimal_separator])
    return [Decimal(literal) if literal else None for literal in joined.split("\0")]


def _get_sign(match: re.Match[str]) -> str:
    if match["parenthesis"] or match["inner_minus"] or match["trailing_minus"]:
        return "-"
    return "-" if match["sign"] in ("-", "−") else ""


def compute_exact_sum(values: Iterable[Decimal | int | None]) -> Decimal | None:
    """Return the sum of `values`, or None if it needs more than 100 significant digits."""
    with localcontext(prec=100) as context:
        context.traps[Inexact] = True
        try:
            return +Decimal(sum(filter(None, values)))
        except DecimalException:
            return None


def format_number(number: Decimal | int | None) -> str:
    """Return `number` as text. None is the result of `compute_exact_sum` on overflow."""
    if number is None:
        return "too long to write"
    number = Decimal(number)
    return f"{number:f}" if abs(number.adjusted()) < 100 else f"{number:.6e}"
