"""An in-memory SQLite database that executes untrusted `SELECT` statements within limits."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from langchain_continuity.sql.functions import NUMBER_COLLATION, VERSION_COLLATION
from langchain_continuity.sql.schema import SqlColumn
from langchain_continuity.sql.tokenizer import quote_name
from langchain_continuity.tables.columns import Column, ColumnType
from langchain_continuity.tables.numbers import format_number

TIMEOUT_SECONDS = 15.0

_MIN_VALUE_BYTES = 500_000
_MIN_COLUMN_LIMIT = 200
_MAX_PATTERN_BYTES = 500
_MAX_BYTES_PER_CHAR = 4
_ALLOWED_ACTIONS = frozenset(
    {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
)
_DENIED_FUNCTIONS = frozenset({"load_extension", "fts3_tokenizer", "zeroblob", "randomblob"})
_DECLARATIONS = frozendict(
    {
        ColumnType.INTEGER: "INTEGER",
        ColumnType.BOOLEAN: "INTEGER",
        ColumnType.REAL: "REAL",
        ColumnType.DECIMAL: f"TEXT COLLATE {NUMBER_COLLATION}",
        ColumnType.VERSION: f"TEXT COLLATE {VERSION_COLLATION}",
    }
)


class Database:
    """A private connection. Only `open_cursor` accepts SQL from the model."""

    def __init__(self) -> None:
        self.connection = sqlite3.connect(":memory:", autocommit=True, cached_statements=0)
        # Otherwise a misspelled "column" is a string.
        self.connection.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, False)
        # A sort that outgrows the page cache then uses an unlinked file instead of memory.
        self.connection.execute("PRAGMA temp_store = FILE")
        # Some versions write to the schema at the first use of a table-valued function.
        self.connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')")
        self._column_count = 0
        self._max_row_bytes = 0

    def close(self) -> None:
        self.connection.close()

    def create_table(self, name: str, columns: Sequence[SqlColumn]) -> None:
        """Create the empty table `name`, replacing any table of that name."""
        definitions = ", ".join(map(_format_declaration, columns))
        self.connection.execute(f"DROP TABLE IF EXISTS {quote_name(name)}")
        self.connection.execute(f"CREATE TABLE {quote_name(name)} ({definitions})")
        self._column_count += len(columns)

    def insert_rows(
        self, name: str, columns: Sequence[SqlColumn], excluded_rows: Iterable[int] = ()
    ) -> None:
        """Replace the rows of the table `name` by `columns`, without the `excluded_rows`."""
        values = [_convert_values(column.data) for column in columns]
        for cells in values:
            if str in set(map(type, cells)):
                self._max_row_bytes += _MAX_BYTES_PER_CHAR * max(
                    map(len, filter(None, cells)), default=0
                )
        rows: Iterable[tuple[Any, ...]] = zip(*values, strict=True)
        if excluded := set(excluded_rows):
            rows = (row for index, row in enumerate(rows) if index not in excluded)
        placeholders = ", ".join("?" * len(columns))
        self.connection.execute("BEGIN")
        self.connection.execute(f"DELETE FROM {quote_name(name)}")
        self.connection.executemany(f"INSERT INTO {quote_name(name)} VALUES ({placeholders})", rows)
        self.connection.execute("COMMIT")

    @contextmanager
    def open_cursor(self, sql: str) -> Iterator[sqlite3.Cursor]:
        """Execute `sql` read-only and yield its cursor. The limits apply until the block exits."""
        connection = self.connection
        limits = {
            sqlite3.SQLITE_LIMIT_LENGTH: _MIN_VALUE_BYTES + self._max_row_bytes,
            sqlite3.SQLITE_LIMIT_COLUMN: _MIN_COLUMN_LIMIT + 2 * self._column_count,
            sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: _MAX_PATTERN_BYTES,
        }
        previous_limits = {key: connection.setlimit(key, limit) for key, limit in limits.items()}
        connection.set_authorizer(_authorize_action)
        is_finished = Event()
        watchdog = Thread(target=_interrupt_on_timeout, args=(connection, is_finished))
        watchdog.start()
        cursor = connection.cursor()
        try:
            yield cursor.execute(sql)
        finally:
            is_finished.set()
            watchdog.join()
            cursor.close()
            connection.set_authorizer(None)
            for key, limit in previous_limits.items():
                connection.setlimit(key, limit)


def _interrupt_on_timeout(connection: sqlite3.Connection, is_finished: Event) -> None:
    """Interrupt `connection` every `TIMEOUT_SECONDS` until `is_finished` is set.

    SQLite ignores an interrupt that precedes the start of the statement, so one may not suffice.
    """
    while not is_finished.wait(TIMEOUT_SECONDS):
        connection.interrupt()


def _authorize_action(action: int, table: str | None, name: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_FUNCTION and name in _DENIED_FUNCTIONS:
        return sqlite3.SQLITE_DENY
    return sqlite3.SQLITE_OK if action in _ALLOWED_ACTIONS else sqlite3.SQLITE_DENY


def _format_declaration(column: SqlColumn) -> str:
    # An empty column gets no affinity, which a UNION would impose on the other tables' values.
    sql_type = "" if column.data.is_empty else _DECLARATIONS.get(column.data.type, "TEXT")
    return f"{quote_name(column.name)} {sql_type}"


def _convert_values(column: Column) -> list[Any]:
    """Return the values of `column` as types that `sqlite3` can bind."""
    if column.type is ColumnType.REAL:
        return [None if value is None else float(value) for value in column.values]
    if column.type is ColumnType.DECIMAL:
        return [None if value is None else format_number(value) for value in column.values]
    return column.values
