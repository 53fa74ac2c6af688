"""Finds the comparisons of a column that SQLite would evaluate to a wrong value without an error.

SQLite compares any text as greater than any number. The checks read the tokens next to each column
name. They refuse such a comparison, or convert a literal that is spelled like a cell to that cell's
value.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from langchain_continuity.sql.functions import PLAIN_NUMBER
from langchain_continuity.sql.schema import SqlColumn, SqlTable
from langchain_continuity.sql.tokenizer import (
    Token,
    TokenType,
    format_name,
    quote_name,
    quote_string,
)
from langchain_continuity.tables.cells import fold_spelling, normalize_cell
from langchain_continuity.tables.columns import DATE_TYPES, ColumnType
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.tables.numeric_columns import INT64_RANGE
from langchain_continuity.tables.table import TableFormat

type Candidates = list[tuple[SqlTable, SqlColumn]]
"""The columns that one name may refer to, each with its table."""

_EQUALITY_OPERATORS = frozenset({"=", "==", "!=", "<>", "in", "is"})
_MIRRORED_OPERATORS = frozendict({"<": ">", "<=": ">=", ">": "<", ">=": "<="})
_PATTERN_OPERATORS = frozenset({"like", "glob"})
_ARITHMETIC_OPERATORS = frozenset("+-*/%")
_ISO_PREFIX = re.compile(r"[0-9]{4}(?:-[0-9]{2}){0,2}")
_MAX_LISTED_VALUES = 12


class _Comparison(NamedTuple):
    operator: str
    """The operator, as it is written with the column on its left."""
    operand: Token


class TypeChecker:
    """Checks one statement.

    Args:
        tokens: The statement's tokens.
        columns: By lowercase name, each column with that name in the statement's tables.
    """

    def __init__(self, tokens: Sequence[Token], columns: Mapping[str, Candidates]) -> None:
        self.replacements: dict[Token, str] = {}
        """The SQL text to execute in place of a token."""
        self.notes: list[str] = []
        self._tokens = tokens
        self._columns = columns

    def check_statement(self) -> None:
        """Fill `replacements` and `notes`, or raise a `QueryError` that says what to write."""
        aliases = {
            token.value
            for index, token in enumerate(self._tokens)
            if token.type is TokenType.NAME and self._get_syntax(index - 1) == "as"
        }
        for index, token in enumerate(self._tokens):
            if token.type is TokenType.NUMBER and _is_oversized_integer(token.value):
                self._check_oversized_integer(index)
            candidates = self._columns.get(token.value) if token.type is TokenType.NAME else None
            if not candidates or self._get_syntax(index + 1) in ("(", "."):
                continue
            if self._get_syntax(index - 1) == "as":
                continue
            for _, column in candidates:
                _check_unambiguous(column)
            candidates = [pair for pair in candidates if not pair[1].data.is_empty]
            types = {column.data.type for _, column in candidates}
            if len(types) != 1 and types != {ColumnType.INTEGER, ColumnType.REAL}:
                continue
            # A name that is also an alias may refer to an expression of another type.
            if token.value not in aliases or self._precedes_aliases(index):
                for comparison in self._iter_comparisons(index):
                    self._check_comparison(token, comparison, candidates)

    def _get_syntax(self, index: int) -> str:
        return self._tokens[index].syntax if 0 <= index < len(self._tokens) else ""

    def _get_index_before(self, index: int) -> int:
        """Return the index of the token before the column at `index` and its table name."""
        return index - 3 if self._get_syntax(index - 1) == "." else index - 1

    def _precedes_aliases(self, index: int) -> bool:
        """Return whether the name at `index` is in the first `SELECT`, before any `HAVING`."""
        preceding = [token.syntax for token in self._tokens[:index]]
        return preceding.count("select") == 1 and "having" not in preceding

    def _check_oversized_integer(self, index: int) -> None:
        """Quote an integer that is compared with text columns, as a float would round it."""
        types = {column.data.type for pairs in self._columns.values() for _, column in pairs}
        if ColumnType.DECIMAL in types and self._get_syntax(index - 1) != "-":
            self.replacements[self._tokens[index]] = quote_string(self._tokens[index].value)

    def _iter_comparisons(self, index: int) -> Iterator[_Comparison]:
        """Yield each single token that the column at `index` is directly compared with."""
        tokens = self._tokens
        before_index = self._get_index_before(index)
        before = self._get_syntax(before_index)
        if before in _ARITHMETIC_OPERATORS or before == "||":
            return
        follows_operator = before in _MIRRORED_OPERATORS or before in _EQUALITY_OPERATORS
        if follows_operator and self._is_whole_operand(before_index - 1, -1):
            yield _Comparison(_MIRRORED_OPERATORS.get(before, before), tokens[before_index - 1])

        position = index + 2 if self._get_syntax(index + 1) == "not" else index + 1
        operator = self._get_syntax(position)
        operands: list[tuple[str, int]] = []
        if operator == "between":
            operands = [(">=", position + 1)]
            if self._get_syntax(position + 2) == "and":
                operands.append(("<=", position + 3))
        elif operator == "in":
            while self._get_syntax(position + 1) in ("(", ","):
                position += 2
                operands.append(("in", position))
        elif operator in _EQUALITY_OPERATORS | _PATTERN_OPERATORS | _MIRRORED_OPERATORS.keys():
            operands = [(operator, position + 1)]
        for operator, position in operands:
            if self._get_syntax(position + 1) == ".":
                position += 2
            if position < len(tokens) and self._is_whole_operand(position, 1):
                yield _Comparison(operator, tokens[position])

    def _is_whole_operand(self, index: int, direction: int) -> bool:
        neighbor = self._get_syntax(index + direction)
        is_call = direction > 0 and neighbor == "("
        return not (is_call or neighbor in _ARITHMETIC_OPERATORS or neighbor in ("||", "collate"))

    def _check_comparison(
        self, token: Token, comparison: _Comparison, candidates: Candidates
    ) -> None:
        operator, operand = comparison
        column = candidates[0][1]
        column_type = column.data.type
        if operator == "=" and not operand.value and column.data.null_count:
            self.notes.append(f"= '' does not match the NULL values of {format_name(column.name)}.")
        if operand.type is TokenType.NAME:
            other_types = {other.data.type for _, other in self._columns.get(operand.value, ())}
            if column_type is ColumnType.DATETIME and other_types == {ColumnType.DATE}:
                name = format_name(column.name)
                self.notes.append(f"{name} has a time of day. date({name}) compares whole days.")
        elif operand.type is TokenType.SYNTAX:
            return
        elif column_type is ColumnType.TEXT:
            self._check_text_operand(comparison, candidates)
        elif column_type in (ColumnType.VERSION, ColumnType.DECIMAL):
            if operand.type is TokenType.NUMBER and operator not in _PATTERN_OPERATORS:
                self.replacements[operand] = quote_string(operand.value)  # 3.10 is not 3.1
        elif column_type is not ColumnType.JSON:
            self._convert_operand(token, comparison, candidates)

    def _check_text_operand(self, comparison: _Comparison, candidates: Candidates) -> None:
        operator, operand = comparison
        columns = [column for _, column in candidates]
        name = format_name(columns[0].name)
        if operand.type is TokenType.NUMBER and operator in _MIRRORED_OPERATORS:
            raise QueryError(
                f"{name} is TEXT, which is compared alphabetically. "
                f"Use number({name}), or CAST({name} AS INTEGER) for zero-padded digits."
            )
        text = operand.value
        if all(table.table.format is not TableFormat.JSON for table, _ in candidates):
            text = normalize_cell(text)  # as their cells are
        if text != operand.value or operand.type is TokenType.NUMBER:  # 02134 is not 2134
            self.replacements[operand] = quote_string(text)
        if operator in _EQUALITY_OPERATORS and text:
            self.notes += _describe_unmatched_values(columns, text)

    def _convert_operand(
        self, token: Token, comparison: _Comparison, candidates: Candidates
    ) -> None:
        """Convert a literal that is compared with a number, a boolean or a date."""
        operator, operand = comparison
        column = candidates[0][1]
        name = format_name(column.name)
        is_date = column.data.type in DATE_TYPES
        if operator in _PATTERN_OPERATORS:
            if not is_date and column.data.unit and column.text_name:
                self.replacements[token] = quote_name(column.text_name)
            return
        if not is_date and PLAIN_NUMBER.fullmatch(operand.value):
            return
        is_date_literal = is_date and operand.type is TokenType.STRING
        if is_date_literal and (literal := _convert_date_literal(column, comparison)):
            self.replacements[operand] = quote_string(literal)
            return
        value = _find_cell_value(candidates, operand.value)
        if value is not None:
            self.replacements[operand] = quote_string(value) if is_date else f"({value:f})"
            return
        is_single_equality = operator in _EQUALITY_OPERATORS - {"in"}
        is_unreadable_cell = not operand.value or any(
            operand.value in other.data.unreadable_cells for _, other in candidates
        )
        if is_single_equality and is_unreadable_cell and column.text_name:
            self.replacements[token] = quote_name(column.text_name)
            return
        unit = f" in {column.data.unit}" if column.data.unit else ""
        expected = "an ISO date in quotes, such as '2026-03-01'" if is_date else "a plain number"
        original = f" {format_name(column.text_name)} has the original cells."
        raise QueryError(
            f"{name} is {column.data.type}{unit}, so compare it with {expected}, not "
            f"{operand.value[:40]!r}.{original if column.text_name else ''}"
        )


def format_counts(counts: Mapping[str, int]) -> str:
    """Return the most frequent texts in `counts` with their counts, as in `'n/a' ×3`."""
    most_common = Counter(counts).most_common(_MAX_LISTED_VALUES)
    listed = ", ".join(f"{text[:40]!r} ×{count:,}" for text, count in most_common)
    return listed if len(counts) <= _MAX_LISTED_VALUES else f"{listed} and others"


def _describe_unmatched_values(columns: list[SqlColumn], text: str) -> Iterator[str]:
    """Yield a note if `columns` have other spellings of `text`, or few values and not `text`."""
    name = format_name(columns[0].name)
    counts = Counter([*filter(None, column.data.values) for column in columns])
    folded_text = fold_spelling(text)
    similar_counts = {
        value: count
        for value, count in counts.items()
        if value != text and fold_spelling(value) == folded_text
    }
    if similar_counts:
        yield (
            f"Text is compared exactly: {text[:40]!r} does not match "
            f"{format_counts(similar_counts)} in {name}."
        )
    elif text not in counts and 0 < len(counts) <= _MAX_LISTED_VALUES:
        yield f"{name} has no {text[:40]!r}, only {format_counts(counts)}."


def _is_oversized_integer(text: str) -> bool:
    return text.isdigit() and len(text) < 100 and int(text) not in INT64_RANGE


def _check_unambiguous(column: SqlColumn) -> None:
    if column.data.type is not ColumnType.AMBIGUOUS:
        return
    names = [f"{column.name}_{suffix}" for suffix in column.data.alternatives] + [column.text_name]
    raise QueryError(
        f"{format_name(column.name)} is ambiguous: {column.data.note}. "
        f"Use one of these columns instead: {', '.join(map(format_name, names))}."
    )


def _find_cell_value(candidates: Candidates, text: str) -> Any:
    """Return the value of the first cell that is spelled `text`, or None."""
    for table, column in candidates:
        if column.data.type is ColumnType.BOOLEAN and text.lower() in ("true", "false"):
            return Decimal(text.lower() == "true")
        if text_column := table.find_column(column.text_name.lower()):
            with suppress(ValueError):
                value = column.data.values[text_column.data.values.index(text)]
                return Decimal(value) if isinstance(value, int) else value
    return None


def _convert_date_literal(column: SqlColumn, comparison: _Comparison) -> str | None:
    """Return an ISO literal in the notation of `column`, or None if it is not an ISO date."""
    operator, operand = comparison
    text = operand.value
    name = format_name(column.name)
    if _ISO_PREFIX.fullmatch(text):
        is_day = len(text) == len("2026-03-01")
        # As text, a period is less than every value within it, and equal to none of them.
        if (is_day and column.data.type is ColumnType.DATE) or operator in (">=", "<"):
            return text
        if operator == ">" and is_day:
            return text
        raise QueryError(
            f"{name} is a {column.data.type}, which is more precise than {text!r}. "
            f"Compare substr({name}, 1, {len(text)}) with it, or use >= and <."
        )
    try:
        instant = datetime.fromisoformat(text)
        if instant.tzinfo:
            instant = instant.astimezone(UTC).replace(tzinfo=None)
    except ValueError, OverflowError:
        return None
    literal = instant.isoformat(" ")
    return literal.removesuffix(" 00:00:00") if column.data.type is ColumnType.DATE else literal
