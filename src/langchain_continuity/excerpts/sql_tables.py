"""Lists the SQL tables of a document, and renders their schema for the model."""

from collections.abc import Iterator
from itertools import islice

from langchain_continuity.excerpts.document import Document, JsonDocument
from langchain_continuity.sql.schema import SqlTable, assign_sql_names, make_sql_name
from langchain_continuity.sql.tokenizer import format_name
from langchain_continuity.tables.table import Table
from langchain_continuity.text.token_budget import TokenBudget

_ROOT_SUFFIX = "root"
_SCHEMA_FRACTION = 0.5
_MIN_LISTED_ROWS = 10
_MAX_LISTED_TABLES = 12
_HEADING = "SQL tables:"


def iter_sql_tables(document: Document, ref: str) -> Iterator[SqlTable]:
    """Yield the tables of `document`, each before its child tables.

    The main table is named `ref`. Each other list is named `ref`, an underscore and its path. The
    fields outside all lists are one row, named `ref` if there is no list, and else `ref_root`.
    """
    tables_by_path = dict(document.nested_tables) if isinstance(document, JsonDocument) else {}
    main_table = document.table or document.changed_files or _pop_main_table(tables_by_path)
    if "" in tables_by_path:
        tables_by_path.setdefault(_ROOT_SUFFIX, tables_by_path.pop(""))
    others = {
        f"{ref}_{name}": tables_by_path[path]
        for name, path in assign_sql_names(tables_by_path).items()
    }
    tables = [SqlTable(name, table) for name, table in others.items()]
    tables.sort(key=lambda table: -table.table.row_count)
    if main_table:
        sibling_names = tuple(table.name for table in tables if table.table.row_count > 1)
        tables.insert(0, SqlTable(ref, main_table, sibling_names=sibling_names))
    for table in tables:
        yield table
        for child in table.iter_descendants(table.name):
            if child.name not in others:
                yield child


def _pop_main_table(tables_by_path: dict[str, Table]) -> Table | None:
    """Remove and return the only list of objects, or without one, the top-level fields."""
    paths = [path for path, table in tables_by_path.items() if path and table.fields != ["value"]]
    if not paths:
        # An empty page has no rows. Its other fields must not be counted as one.
        paths = [path for path, table in tables_by_path.items() if not table.row_count] or [""]
    return tables_by_path.pop(paths[0], None) if len(paths) == 1 else None


def find_sql_table(document: Document, ref: str, name: str) -> SqlTable | None:
    """Return the table of `document` called `name`. The main table also answers to its path."""
    for table in iter_sql_tables(document, ref):
        names = [table.name]
        if table.name == ref and table.table.path:
            names.append(f"{ref}_{make_sql_name(table.table.path)}")
        if name.lower() in map(str.lower, names):
            return table
    return None


def render_schema(document: Document, ref: str, token_budget: TokenBudget) -> list[str]:
    """Return a line with the columns of each table of `document`, if it has one worth a query."""
    if document.changed_files:
        return []
    tables = [table for table in iter_sql_tables(document, ref) if table.table.row_count]
    if not (document.table or any(table.table.row_count >= _MIN_LISTED_ROWS for table in tables)):
        return []
    tables = tables[:_MAX_LISTED_TABLES]
    lines = []
    with token_budget.allocate_child(_SCHEMA_FRACTION * token_budget.total_tokens) as budget:
        if not budget.try_consume(_HEADING):
            return []
        for index, table in enumerate(tables):
            # A wide table leaves some tokens for the tables after it.
            fraction = 0.8 if index < len(tables) - 1 else 1
            with budget.allocate_child(fraction * budget.remaining_tokens) as table_budget:
                lines += _render_table(table, table_budget)
    return [_HEADING, *lines] if lines else []


def _render_table(table: SqlTable, token_budget: TokenBudget) -> list[str]:
    """Return the line for `table` with as many columns as fit, or nothing if none fits."""
    prefix = f"| {format_name(table.name)}("
    suffix = f"), {table.table.row_count:,} rows" if table.table.row_count > 1 else "), 1 row"
    if not token_budget.try_consume(f"{prefix}…{suffix}"):
        return []
    definitions = []
    for definition in islice(table.iter_definitions(), token_budget.remaining_tokens):
        if not token_budget.try_consume(f" {definition}"):
            break
        definitions.append(definition)
    if len(definitions) < len(table.table.fields):
        definitions.append("…")
    return [prefix + ", ".join(definitions) + suffix]
