"""Resolves the table names in a SQL query to the results of one thread."""

from collections.abc import Mapping
from itertools import islice

from langchain_continuity.excerpts.document import read_document
from langchain_continuity.excerpts.sql_tables import find_sql_table, iter_sql_tables
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.sql.schema import SqlTable
from langchain_continuity.sql.tokenizer import format_name
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES

_MAX_LISTED_TABLES = 20
_MAX_SCANNED_RESULTS = 40


class ThreadTables:
    """The tables that one thread's queries can read.

    Args:
        transcript: The thread's messages.
        evidence: By ref, the messages of other threads that a handoff or a subagent cites.
    """

    def __init__(self, transcript: Transcript, evidence: Mapping[str, str]) -> None:
        self._transcript = transcript
        self._evidence = evidence

    def resolve_table(self, name: str) -> SqlTable:
        """Return the table called `name`, or raise a `QueryError` that lists the alternatives."""
        ref = name.lower().partition("_")[0]
        index = self._transcript.resolve_ref(ref)
        if index is not None:
            text = self._transcript.parsed_messages[index].text
        elif ref in self._evidence:
            text = self._evidence[ref]
        else:
            raise QueryError(f"There is no table {name}. {self._describe_recent_tables()}")

        document = read_document(text)
        if table := find_sql_table(document, ref, name):
            if not table.table.row_count:
                raise QueryError(f"{name} has no rows, and so no columns. Omit it from the query.")
            return table
        tables = islice(iter_sql_tables(document, ref), _MAX_LISTED_TABLES)
        if listed := ", ".join(map(_format_table, tables)):
            raise QueryError(f"There is no table {name}. {ref} has: {listed}.")
        reason = f": {document.parse_error}" if document.parse_error else ""
        raise QueryError(
            f"{ref} is not a whole table{reason}. Search it with query and ref. "
            + self._describe_recent_tables()
        )

    def _describe_recent_tables(self) -> str:
        """Return the first table of each recent result, whose ref the model may not have seen."""
        descriptions = []
        for index in self._transcript.find_indexes("tool")[-_MAX_SCANNED_RESULTS:]:
            result = self._transcript.parsed_messages[index]
            if result.tool_name in BUILTIN_TOOL_NAMES:
                continue
            tables = iter_sql_tables(read_document(result.text), self._transcript.get_ref(index))
            if table := next(tables, None):
                descriptions.append(f"{_format_table(table)} from {result.tool_name}")
        if not descriptions:
            return "No recent result has a table."
        return f"Recent tables: {', '.join(descriptions[-_MAX_LISTED_TABLES:])}."


def _format_table(table: SqlTable) -> str:
    return f"{format_name(table.name)} ({table.table.row_count:,} rows)"
