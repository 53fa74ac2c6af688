"""Finds the collections in nested data, at any depth, and flattens one into a table."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from langchain_continuity.tables.errors import TooDeepError
from langchain_continuity.tables.json_parser import MAX_NESTING_DEPTH
from langchain_continuity.tables.table import (
    MAX_FIELDS,
    OTHER_FIELDS,
    Table,
    TableFormat,
    check_density,
    deduplicate_names,
    make_default_column_name,
)
from langchain_continuity.tables.total_rows import remove_total_rows
from langchain_continuity.text.serialization import dump_compact_json

type Path = tuple[Any, ...]
type _NamedColumn = tuple[str, list[Any]]

_MAX_FIELD_DEPTH = 6
_MIN_CELL_BUDGET = 500_000
_MAX_CELLS_PER_ROW = 30
_MIN_PAGE_ROWS = 20
_MAX_PAGE_METADATA_CHARS = 300
_HEADER_KEYS = ("columns", "headers", "header", "fields")
_NUMERIC_PREFIX = re.compile(r"\W{0,2}[0-9]")


class Collection(NamedTuple):
    """A list, or an object whose values are rows or columns."""

    path: Path
    items: Any
    parent: Any

    @property
    def name(self) -> str:
        """The dotted path."""
        return ".".join(map(str, self.path))


def find_collections(
    data: Any, path: Path = (), parent: Any = None, *, min_items: int = 2
) -> Iterator[Collection]:
    """Yield the outermost collections in `data`, which is at `path` and a child of `parent`.

    A list with fewer than `min_items` items is searched instead of yielded.

    Raises:
        TooDeepError: The nesting exceeds `MAX_NESTING_DEPTH`.
    """
    if len(path) > MAX_NESTING_DEPTH:
        raise TooDeepError
    if _is_collection(data, min_items):
        yield Collection(path, data, parent)
        return
    children = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in children:
        if type(value) in (list, dict):
            yield from find_collections(value, (*path, key), data, min_items=min_items)


def remove_path(data: Any, path: Path) -> Any:
    """Return a copy of `data` without the value at `path` and any ancestor that becomes empty."""
    if not path:
        return None
    key = path[0]
    result = data.copy()
    if remainder := remove_path(data[key], path[1:]):
        result[key] = remainder
    else:
        del result[key]
    return result


def build_table(
    collection: Collection, char_count: int, surrounding_text: str = ""
) -> Table | None:
    """Return `collection` as a table, or None if it has no fields or too many.

    Args:
        collection: The rows or columns.
        char_count: The length of the source text, which bounds the number of cells.
        surrounding_text: The text outside `collection`.

    Raises:
        LimitError: There are too many rows for `char_count`.
    """
    path, items, parent = collection
    if not items:
        return Table({"value": []}, TableFormat.JSON, path=collection.name)
    named_columns: list[_NamedColumn] = []
    if isinstance(items, dict) and _is_column_oriented(items):
        for name, cells in items.items():
            named_columns.append((name, list(cells.values()) if isinstance(cells, dict) else cells))
    else:
        if isinstance(items, dict):
            named_columns.append(("key", list(items)))
            items = list(items.values())
        elif pages := _merge_pages(items):
            subpath, items, page_metadata = pages
            path += subpath
            if any(page_metadata):
                named_columns.append(("in", page_metadata))
        check_density(len(items), char_count)
        flattener = _Flattener(max(char_count // 3, _MIN_CELL_BUDGET))
        named_columns += flattener.flatten_values(_apply_header(items, parent), "", 0)
    if not 0 < len(named_columns) <= 3 * MAX_FIELDS:
        return None

    names, columns = zip(*named_columns, strict=True)
    check_density(len(columns[0]), char_count)
    table = Table(
        dict(zip(deduplicate_names(names), columns, strict=True)),
        TableFormat.JSON,
        surrounding_text=surrounding_text,
        path=".".join(map(str, path)),
    )
    return remove_total_rows(table)


def flatten_rows(rows: list[Any]) -> dict[str, list[Any]]:
    """Return the columns of any `rows`, by name. An item that is not an object is a `value`."""
    flattener = _Flattener(max(_MIN_CELL_BUDGET, _MAX_CELLS_PER_ROW * len(rows)))
    named_columns = list(flattener.flatten_values(rows, "", 1)) or [("value", [None] * len(rows))]
    names, columns = zip(*named_columns, strict=True)
    return dict(zip(deduplicate_names(names), columns, strict=True))


def _is_collection(data: Any, min_items: int) -> bool:
    if isinstance(data, list):
        return len(data) >= min_items
    return _is_column_oriented(data) or _is_keyed_rows(data)


def _is_keyed_rows(data: dict[str, Any]) -> bool:
    """Return whether the values of `data` are rows, as in `{"A1": {...}, "A2": {...}}`."""
    first = next(iter(data.values()), None)
    if len(data) <= 2 or not isinstance(first, dict):
        return False
    return all(isinstance(row, dict) and not first.keys().isdisjoint(row) for row in data.values())


def _is_column_oriented(data: dict[str, Any]) -> bool:
    """Return whether the values of `data` are whole columns, as a data frame serializes them."""
    columns = data.values()
    first = next(iter(columns), None)
    if not isinstance(first, list | dict) or not 1 < len(data) < len(first):
        return False
    if isinstance(first, dict):
        has_same_keys = all(
            isinstance(column, dict) and list(column) == list(first) for column in columns
        )
        return has_same_keys and all(map(str.isdigit, first))
    return all(
        isinstance(column, list)
        and len(column) == len(first)
        and not isinstance(column[0], list | dict)
        for column in columns
    )


def _merge_pages(items: list[Any]) -> tuple[Path, list[Any], list[str]] | None:
    """Concatenate `items` if they are a few pages of many rows each, or else return None.

    Returns:
        The path of the rows within a page, all the rows, and for each row the other fields of
        its page as JSON.
    """
    first = items[0]
    min_rows = max(len(items), _MIN_PAGE_ROWS)
    candidates = first.items() if isinstance(first, dict) else [(None, first)]
    for key, value in candidates:
        if not (isinstance(value, list) and len(value) >= min_rows and isinstance(value[0], dict)):
            continue
        pages: list[Any] = [item.get(key) if isinstance(item, dict) else item for item in items]
        if not all(isinstance(page, list) for page in pages):
            continue
        metadata = [_dump_page_metadata(item, key) for item in items]
        if max(map(len, metadata)) < _MAX_PAGE_METADATA_CHARS:
            rows = [*page for page in pages]
            metadata_by_row = [
                *repeat(text, len(page)) for text, page in zip(metadata, pages, strict=True)
            ]
            return (key,) if key else (), rows, metadata_by_row
    return None


def _dump_page_metadata(page: Any, rows_key: str | None) -> str:
    """Return the other fields of `page` as one text, so that its numbers are not summed per row."""
    if not isinstance(page, dict):
        return ""
    return dump_compact_json({key: value for key, value in page.items() if key != rows_key})


def _apply_header(rows: list[Any], parent: Any) -> list[Any]:
    """Convert `rows` from lists to objects, if `parent` or the first row has the column names."""
    if set(map(type, rows)) != {list}:
        return rows
    width = max(map(len, rows))

    def is_header(names: Any) -> bool:
        return isinstance(names, list) and len(names) == width and all(map(_is_column_name, names))

    if isinstance(parent, dict):
        for names in map(parent.get, _HEADER_KEYS):
            if is_header(names):
                return _build_objects(names, rows)
    if len(rows) > 1 and is_header(rows[0]) and not all(map(_is_column_name, rows[1])):
        return _build_objects(rows[0], rows[1:])
    return rows


def _build_objects(names: Any, rows: list[list[Any]]) -> list[dict[str, Any]]:
    keys = deduplicate_names(names)
    return [dict(zip(keys, row, strict=False)) for row in rows]


def _is_column_name(cell: Any) -> bool:
    return isinstance(cell, str) and not _NUMERIC_PREFIX.match(cell)


class _Flattener:
    """Gives each nested field a column, up to `max_cells`, since rows may share no fields."""

    def __init__(self, max_cells: int) -> None:
        self._remaining_cells = max_cells
        self._remaining_fields = MAX_FIELDS

    def flatten_values(self, values: list[Any], name: str, depth: int) -> Iterator[_NamedColumn]:
        """Yield the columns for the field `name`, which has one of `values` in each row."""
        value_types = set(map(type, values))
        if depth == 0 and value_types == {list} and (columns := _transpose_lists(values)):
            for index, cells in enumerate(columns):
                # An object that ends each row, as in a key-value pair, supplies its own names.
                has_own_names = index == len(columns) - 1 and type(cells[0]) is dict
                column_name = "" if has_own_names else make_default_column_name(index)
                yield from self.flatten_values(cells, column_name, 1)
            return
        if dict not in value_types or depth > _MAX_FIELD_DEPTH:
            yield name or "value", values
            return
        if value_types - {dict, type(None)}:
            yield name or "value", [None if type(value) is dict else value for value in values]

        rows = values
        if value_types != {dict}:
            empty_row: dict[str, Any] = {}
            rows = [value if type(value) is dict else empty_row for value in values]
        key_counts = Counter(chain.from_iterable(rows))
        selected_keys = self._allocate_columns(key_counts, len(rows))
        prefix = f"{name[-120:]}." if name else ""
        for key in key_counts:
            if key in selected_keys:
                cells = list(map(dict.get, rows, repeat(key)))
                yield from self.flatten_values(cells, prefix + key, depth + 1)
        if len(selected_keys) < len(key_counts):
            remainders = [
                {key: row[key] for key in row if key not in selected_keys} or None for row in rows
            ]
            yield prefix + OTHER_FIELDS, remainders

    def _allocate_columns(self, key_counts: Counter[str], row_count: int) -> set[str]:
        """Return the keys that get a column, and subtract those columns from the limits."""
        max_columns = max(min(self._remaining_cells // row_count, self._remaining_fields), 0)
        keys = set(key_counts)
        if len(keys) > max_columns:
            keys = {key for key, count in key_counts.most_common(max_columns) if count > 1}
        self._remaining_cells -= len(keys) * row_count
        self._remaining_fields -= len(keys)
        return keys


def _transpose_lists(rows: list[list[Any]]) -> list[list[Any]]:
    """Return the columns of `rows`, or an empty list if they are too wide or too ragged."""
    width = max(map(len, rows))
    if width > MAX_FIELDS or width * len(rows) > 2 * sum(map(len, rows)):
        return []
    if min(map(len, rows)) < width:
        rows = [row + [None] * (width - len(row)) for row in rows]
    return [list(map(itemgetter(index), rows)) for index in range(width)]
