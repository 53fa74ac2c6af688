"""Turns the lists inside a table's cells into child tables."""

from langchain_continuity.tables.flatten import flatten_rows
from langchain_continuity.tables.table import Table, TableFormat
from langchain_continuity.tables.total_rows import find_labelled_totals

PARENT_COLUMN = "_parent"
"""The 1-based number of the row that contains the list."""
INDEX_COLUMN = "_index"
"""The 0-based position of an item in its list."""


def get_child_tables(table: Table) -> dict[str, Table]:
    """Return, by field, a cached table with the items of all lists in that field of `table`."""
    if table.child_tables is None:
        children = {}
        for name, cells in table.columns.items():
            if table.format is TableFormat.JSON and list in set(map(type, cells)):
                children[name] = _build_child_table(cells)
        table.child_tables = children
    return table.child_tables


def _build_child_table(cells: list[object]) -> Table:
    lists = {number: cell for number, cell in enumerate(cells, 1) if isinstance(cell, list)}
    columns = flatten_rows([*items for items in lists.values()])
    keys = {
        PARENT_COLUMN: [*[number] * len(items) for number, items in lists.items()],
        INDEX_COLUMN: [*range(len(items)) for items in lists.values()],
    }
    renamed_columns = {f"_{name}" if name in keys else name: columns[name] for name in columns}
    child = Table(keys | renamed_columns, TableFormat.JSON)
    if len(columns) > 1:
        child.suspected_total_rows = find_labelled_totals(Table(columns, TableFormat.JSON))
    return child
