"""Executes one `SELECT` statement on the tables that it names.

Each statement gets a new database with only the columns that it mentions, so that no state is
shared between queries or threads.
"""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from langchain_continuity.sql import database
from langchain_continuity.sql.functions import Arithmetic, register_functions
from langchain_continuity.sql.operand_checks import add_operand_checks, remove_operand_checks
from langchain_continuity.sql.schema import ROW_COLUMN, SqlColumn, SqlTable
from langchain_continuity.sql.tokenizer import (
    Token,
    TokenType,
    format_name,
    replace_tokens,
    tokenize,
)
from langchain_continuity.sql.type_checks import Candidates, TypeChecker, format_counts
from langchain_continuity.tables.cells import normalize_unicode
from langchain_continuity.tables.columns import NUMERIC_TYPES, ColumnType
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.tables.numeric_columns import LONG_DECIMAL
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import dump_compact_json

MAX_SQL_CHARS = 10_000

_MAX_START = 10_000_000
_MAX_PAGE_ROWS = 1_000
_MAX_PAGE_CHARS = 400_000
_MAX_COUNTED_ROWS = 10_000
_MAX_CELL_CHARS = 2_000
_MAX_TABLES = 100
_MAX_LISTED_COLUMNS = 100
_MAX_LISTED_ROWS = 10
_AMBIGUOUS_CELL = re.compile(r"(?:^| )\|(?: |$)|^(?:NULL)?$|^\"")


class QueryResult(NamedTuple):
    """The rows of a statement from an offset on, formatted for the model."""

    header: str
    rows: list[str]
    row_count: int
    """The number of rows from offset 0. A lower bound unless `is_count_exact`."""
    is_count_exact: bool
    tables: tuple[SqlTable, ...] = ()
    notes: tuple[str, ...] = ()
    """What the model must know to interpret the values. They are not escaped."""


def execute_query(sql: str, resolve_table: Callable[[str], SqlTable], start: int) -> QueryResult:
    """Return the rows of `sql` from the offset `start`.

    Args:
        sql: One `SELECT` statement from the model.
        resolve_table: Returns the table with a name, or raises a `QueryError`.
        start: The number of rows to skip.

    Raises:
        QueryError: `sql` is invalid, exceeds a limit, or would return a wrong value.
    """
    if len(sql) > MAX_SQL_CHARS:
        raise QueryError(f"sql has {len(sql):,} characters. The limit is {MAX_SQL_CHARS:,}.")
    if not 0 <= start <= _MAX_START:
        raise QueryError(f"start must be from 0 to {_MAX_START:,}.")
    with closing(database.Database()) as private_database:
        query = _Query(normalize_unicode(sql), private_database)
        try:
            return query.execute(resolve_table, start)
        except (sqlite3.Error, UnicodeError) as error:
            raise QueryError(query.describe_error(error)) from None
        except RecursionError:
            raise QueryError("sql has too many levels of parentheses.") from None


class _Query:
    def __init__(self, sql: str, private_database: database.Database) -> None:
        self._sql = sql
        self._database = private_database
        self._tokens = tokenize(sql)
        self._tables: dict[str, SqlTable] = {}
        self._arithmetic = Arithmetic()
        has_window = any(token.syntax == "over" for token in self._tokens)
        self._aggregate_names = register_functions(
            private_database.connection, self._arithmetic, has_window=has_window
        )

    def execute(self, resolve_table: Callable[[str], SqlTable], start: int) -> QueryResult:
        if not self._tokens or self._tokens[0].syntax not in ("select", "with", "values"):
            raise QueryError("sql must be one SELECT statement. The tables are read-only.")
        self._resolve_tables(resolve_table)

        named_columns = self._find_named_columns(self._tokens)
        checker = TypeChecker(self._tokens, named_columns)
        checker.check_statement()
        sql = replace_tokens(self._sql, checker.replacements)
        tokens = tokenize(sql)
        columns_by_table = {name: self._select_columns(name, tokens) for name in self._tables}
        for name, columns in columns_by_table.items():
            self._database.create_table(name, columns)
            self._database.insert_rows(name, columns)
        self._arithmetic.has_short_decimals = _has_short_decimals(columns_by_table, tokens)

        result = self._fetch_page(sql, start)
        notes = [
            *checker.notes,
            *_describe_columns(self._find_named_columns(tokens)),
            *self._check_integer_division(sql, tokens, start, result),
            *self._check_suspected_totals(sql, columns_by_table, start, result),
        ]
        return result._replace(
            tables=tuple(self._tables.values()), notes=tuple(dict.fromkeys(notes))
        )

    def _resolve_tables(self, resolve_table: Callable[[str], SqlTable]) -> None:
        """Create each table that SQLite reports as missing, until the statement compiles."""
        for _ in range(_MAX_TABLES + 1):
            try:
                with self._database.open_cursor(f"EXPLAIN {self._sql}"):
                    return
            except sqlite3.OperationalError as error:
                name = str(error).removeprefix("no such table: ")
                if name == str(error) or name in self._tables:
                    raise
            self._tables[name] = resolve_table(name)
            self._database.create_table(name, self._select_columns(name, self._tokens))
        raise QueryError(f"A statement can read at most {_MAX_TABLES} tables.")

    def _find_named_columns(self, tokens: list[Token]) -> dict[str, Candidates]:
        columns = defaultdict(list)
        for spelling in _get_names(tokens):
            for table in self._tables.values():
                if column := table.find_column(spelling):
                    columns[spelling].append((table, column))
        return dict(columns)

    def _select_columns(self, table_name: str, tokens: list[Token]) -> list[SqlColumn]:
        """Return the columns of a table that a statement with `tokens` can read."""
        table = self._tables[table_name]
        named_spellings = _get_names(tokens)
        spellings = []
        if _reads_all_columns(tokens):
            # Pages with the same fields get the same column order, because UNION is positional.
            field_names = table.fields_by_name.keys()
            first = next(
                other
                for other in self._tables.values()
                if other.fields_by_name.keys() == field_names
            )
            spellings = [name.lower() for name in first.fields_by_name]
        columns = []
        for spelling in dict.fromkeys([*spellings, *named_spellings]):
            column = table.find_column(spelling)
            if not column:
                continue
            # If only `SELECT *` reads a column, it shows the unreadable cells instead of NULL.
            shows_cells = column.data.unreadable_cells and spelling not in named_spellings
            if shows_cells and (original := table.find_column(column.text_name.lower())):
                column = column._replace(data=original.data)
            columns.append(column)
        return columns or list(filter(None, [table.find_column(ROW_COLUMN)]))

    def _fetch_page(self, sql: str, start: int) -> QueryResult:
        with self._database.open_cursor(add_operand_checks(sql, self._aggregate_names)) as cursor:
            names = (remove_operand_checks(column[0]) for column in cursor.description)
            header = " | ".join(format_inline(name, 60) for name in names)
            skipped_count = sum(1 for _ in islice(cursor, start))
            rows = []
            char_count = 0
            for row in cursor:
                rows.append(" | ".join(map(self._format_value, row)))
                char_count += len(rows[-1])
                if len(rows) == _MAX_PAGE_ROWS or char_count > _MAX_PAGE_CHARS:
                    break
            remaining_count = sum(1 for _ in islice(cursor, _MAX_COUNTED_ROWS))
        row_count = skipped_count + len(rows) + remaining_count
        return QueryResult(header, rows, row_count, remaining_count < _MAX_COUNTED_ROWS)

    def _format_value(self, value: Any) -> str:
        if value is None:
            return "NULL"
        if isinstance(value, float):
            return self._arithmetic.format_float(value)
        text = format_inline(
            value.hex() if isinstance(value, bytes) else str(value), _MAX_CELL_CHARS
        )
        return dump_compact_json(text) if _AMBIGUOUS_CELL.search(text) else text

    def _check_integer_division(
        self, sql: str, tokens: list[Token], start: int, result: QueryResult
    ) -> Iterator[str]:
        """Yield a note if `result` would differ with real division."""
        replacements = {token: "* 1.0 /" for token in tokens if token.syntax == "/"}
        if not replacements or any(token.syntax == "random" for token in tokens):
            return
        with suppress(sqlite3.Error):
            other = self._fetch_page(replace_tokens(sql, replacements), start)
            if (result.rows, result.row_count) != (other.rows, other.row_count):
                yield (
                    "Dividing integers dropped the remainder. "
                    f"With 1.0 * a / b, {_describe_other_result(other)}"
                )

    def _check_suspected_totals(
        self,
        sql: str,
        columns_by_table: Mapping[str, list[SqlColumn]],
        start: int,
        result: QueryResult,
    ) -> Iterator[str]:
        """Yield a note if `result` would differ without the rows that may total the others."""
        labels = []
        for name, table in self._tables.items():
            if rows := table.table.suspected_total_rows:
                self._database.insert_rows(name, columns_by_table[name], rows)
                row_numbers = ", ".join(str(row + 1) for row in rows[:_MAX_LISTED_ROWS])
                ellipsis = ", …" if len(rows) > _MAX_LISTED_ROWS else ""
                labels.append(f"{format_name(name)}.{ROW_COLUMN} IN ({row_numbers}{ellipsis})")
        if labels and (other := self._fetch_page(sql, start)) != result:
            yield (
                f"Counted, but may be a total or summary of the other rows: {', '.join(labels)}. "
                f"Without that, {_describe_other_result(other)}"
            )

    def describe_error(self, error: Exception) -> str:
        """Return the message for the model about `error`, which executing the statement raised."""
        message = str(error).rstrip(".")
        if self._arithmetic.error:
            return self._arithmetic.error
        if message == "interrupted":
            return (
                f"The query exceeded {database.TIMEOUT_SECONDS:g} seconds. Filter the rows first, "
                "and give each join an equality condition and each recursion a limit."
            )
        if "not authorized" in message:
            return "sql must be one SELECT statement. That operation or function is not allowed."
        if message.startswith("no such table"):
            return f"SQLite: {message}. Put a name that has a dot in double quotes."
        if "too big" in message:
            return "A value or row is too long. Select fewer rows, or shorten it with substr."
        if message.startswith("no such column"):
            definitions = "; ".join(map(_format_columns, self._tables.values()))
            return f"SQLite: {message}. Tables: {definitions}"
        return f"SQLite: {message}."


def _format_columns(table: SqlTable) -> str:
    definitions = islice(table.iter_definitions(), _MAX_LISTED_COLUMNS)
    return f"{format_name(table.name)}({', '.join(definitions)})"


def _get_names(tokens: list[Token]) -> dict[str, None]:
    """Return the distinct names in `tokens` that are not calls, in order."""
    call_offsets = {token.start for token, following in pairwise(tokens) if following.syntax == "("}
    names = (token for token in tokens if token.type is TokenType.NAME)
    return dict.fromkeys(token.value for token in names if token.start not in call_offsets)


def _reads_all_columns(tokens: list[Token]) -> bool:
    return any(
        token.syntax == "natural"
        or (token.syntax == "*" and previous.syntax in ("select", "distinct", "all", ",", "."))
        for previous, token in pairwise(tokens)
    )


def _has_short_decimals(
    columns_by_table: Mapping[str, list[SqlColumn]], tokens: list[Token]
) -> bool:
    """Return whether no column and no literal has a long decimal."""
    if any(column.data.has_long_decimals for column in chain(*columns_by_table.values())):
        return False
    literals = (token.value for token in tokens if token.type is TokenType.NUMBER)
    return not any(map(LONG_DECIMAL.search, literals))


def _describe_other_result(result: QueryResult) -> str:
    if result.row_count == len(result.rows) == 1:
        return f"the row is: {result.rows[0][:200]}"
    return "the result differs."


def _describe_columns(columns: Mapping[str, Candidates]) -> Iterator[str]:
    """Yield the units, the assumptions and the unreadable cells of the named `columns`."""
    units = []
    for candidates in columns.values():
        has_mixed_units = len({column.data.unit for _, column in candidates}) > 1
        for table, column in candidates:
            name = format_name(column.name)
            qualified_name = f"{format_name(table.name)}.{name}"
            data = column.data
            if data.unit:
                units.append(f"{qualified_name if has_mixed_units else name} in {data.unit}")
            if data.note:
                yield f"In {name}, {data.note}."
            if data.type is ColumnType.DECIMAL:
                yield f"{name} exceeds 64 bits, so only its comparisons and sums are exact."
            if data.unreadable_cells:
                expected = "a number" if data.type in NUMERIC_TYPES else f"a valid {data.type}"
                yield (
                    f"{qualified_name} is NULL where the cell is not {expected}: "
                    f"{format_counts(data.unreadable_cells)}. See {format_name(column.text_name)}."
                )
        if has_mixed_units:
            yield f"The tables have different units for {name}, and nothing was converted."
    if units:
        yield f"Units: {', '.join(dict.fromkeys(units))}."
