"""Gives the tables and columns of one tool result their SQL names, and describes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from langchain_continuity.sql.tokenizer import format_name
from langchain_continuity.tables.column_types import get_column, get_text_values
from langchain_continuity.tables.columns import Column, ColumnType
from langchain_continuity.tables.nested import INDEX_COLUMN, PARENT_COLUMN, get_child_tables
from langchain_continuity.tables.table import Table
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import replace_surrogates

ROW_COLUMN = "_row"
TEXT_SUFFIX = "_text"

_MAX_NAME_CHARS = 80
_MAX_CHILD_DEPTH = 4


def make_sql_name(path: str) -> str:
    """Return the SQL name of a field or list: its dotted `path` with underscores, on one line."""
    text = replace_surrogates(path[-4 * _MAX_NAME_CHARS :]).replace("\0", "")
    return format_inline(" ".join(text.split())[-_MAX_NAME_CHARS:], _MAX_NAME_CHARS).replace(
        ".", "_"
    )


def assign_sql_names(paths: Iterable[str]) -> dict[str, str]:
    """Return each of `paths` by a SQL name that is unique regardless of case."""
    paths_by_name = {}
    used_names = {ROW_COLUMN, ""}
    for position, path in enumerate(paths, 1):
        name = make_sql_name(path)
        while name.lower() in used_names:
            name += f"_{position}"
        used_names.add(name.lower())
        paths_by_name[name] = path
    return paths_by_name


class SqlColumn(NamedTuple):
    """A column under one of its SQL names."""

    name: str
    data: Column
    text_name: str = ""
    """The name of the column with the original cells. Empty if there is none."""


@dataclass(eq=False)
class SqlTable:
    """A parsed table under its SQL name."""

    name: str
    table: Table
    parent: SqlTable | None = None
    """The table whose rows contain the lists that this table concatenates."""
    sibling_names: tuple[str, ...] = ()
    """If `name` is a bare ref, the tables of the result's other lists, which it does not cover."""

    @cached_property
    def fields_by_name(self) -> dict[str, str]:
        """The table's fields, by the name of their column in `SELECT *`."""
        return assign_sql_names(self.table.fields)

    @cached_property
    def _names_by_spelling(self) -> dict[str, str]:
        """Each column's name, by its lowercase name and by its field's lowercase dotted path."""
        names = self.fields_by_name
        return {field.lower(): name for name, field in names.items() if "\0" not in field} | {
            name.lower(): name for name in names
        }

    def find_column(self, spelling: str) -> SqlColumn | None:
        """Return the column that the lowercase `spelling` names, including hidden columns."""
        if name := self._names_by_spelling.get(spelling):
            field = self.fields_by_name[name]
            name = name if name.lower() == spelling else field
            return SqlColumn(name, get_column(self.table, field), name + TEXT_SUFFIX)
        if spelling == ROW_COLUMN:
            row_numbers = list(range(1, self.table.row_count + 1))
            return SqlColumn(ROW_COLUMN, Column(ColumnType.INTEGER, row_numbers))
        for offset in (offset for offset, char in enumerate(spelling) if char == "_"):
            if not (name := self._names_by_spelling.get(spelling[:offset])):
                continue
            field = self.fields_by_name[name]
            prefix = name if name.lower() == spelling[:offset] else field
            suffix = spelling[offset:]
            if suffix == TEXT_SUFFIX:
                text_column = Column(ColumnType.TEXT, get_text_values(self.table, field))
                return SqlColumn(prefix + suffix, text_column)
            if alternative := get_column(self.table, field).alternatives.get(suffix[1:]):
                return SqlColumn(prefix + suffix, alternative, prefix + TEXT_SUFFIX)
        return None

    def iter_descendants(self, prefix: str, depth: int = 0) -> Iterator[SqlTable]:
        """Yield a table for each nested list, named `prefix`, an underscore and the list's path."""
        if depth == _MAX_CHILD_DEPTH:
            return
        children = get_child_tables(self.table)
        for name, field in self.fields_by_name.items():
            if field in children:
                child = SqlTable(f"{prefix}_{name}", children[field], self)
                yield child
                yield from child.iter_descendants(child.name, depth + 1)

    def iter_definitions(self) -> Iterator[str]:
        """Yield the name, type and unit of each column, as the model reads them."""
        for name, field in self.fields_by_name.items():
            if self.parent and field == PARENT_COLUMN:
                yield f"{name} = {format_name(self.parent.name)}.{ROW_COLUMN}"
            elif self.parent and field == INDEX_COLUMN:
                yield f"{name} from 0"
            elif (column := get_column(self.table, field)).alternatives:
                yield " or ".join(
                    _format_definition(f"{name}_{suffix}", alternative)
                    for suffix, alternative in column.alternatives.items()
                )
            else:
                yield _format_definition(name, column)


def _format_definition(name: str, column: Column) -> str:
    unit = f" in {format_inline(column.unit, 20)}" if column.unit else ""
    return f"{format_name(name)} {column.type}{unit}"
