"""The column-oriented table that the parsers produce."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from functools import cached_property
from itertools import compress, count
from typing import Any

from langchain_continuity.tables.columns import Column
from langchain_continuity.tables.errors import LimitError
from langchain_continuity.tables.numbers import ParsedNumbers, detect_decimal_comma, parse_numbers
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import dump_compact_json

MAX_FIELDS = 2_000
OTHER_FIELDS = "(other fields)"
"""The name of the column with the fields that have no column of their own."""

_MAX_HEADER_FIELDS = 8
_SPARSE_EMPTY_FRACTION = 0.8
_MAX_ITEMS_AT_ANY_DENSITY = 400_000
_MIN_CHARS_PER_ITEM = 12
_CELL_DELIMITER = re.compile(r" \| |; \S+=")
_ID_FIELD = re.compile(r"(?i:(?:^|[._ ])id$|^key$)|[a-z]I[dD]$")
_JSON_LITERALS = frozendict({None: "null", True: "true", False: "false"})


class TableFormat(StrEnum):
    """The format that a table was parsed from. The values are shown to the model."""

    CSV = "CSV"
    JSON = "JSON"
    ALIGNED = "column-aligned"


def format_cell(value: Any) -> str:
    """Return a parsed JSON `value` as text, without quotes if it is a string."""
    if value is None or type(value) is bool:
        return _JSON_LITERALS[value]
    if type(value) in (list, dict):
        return dump_compact_json(value) if value else str(value)
    return str(value)


def is_id_field(name: str) -> bool:
    """Return whether the field `name` contains identifiers, whose magnitude is meaningless."""
    return _ID_FIELD.search(name) is not None


def make_default_column_name(column_index: int) -> str:
    """Return the name of a column without a header: `column1` for `column_index` 0."""
    return f"column{column_index + 1}"


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with defaults for empty ones, and the column number appended to duplicates."""
    unique_names: dict[str, None] = {}
    for column_index, original_name in enumerate(names):
        name = original_name or make_default_column_name(column_index)
        while name in unique_names:
            name += f" ({column_index + 1})"
        unique_names[name] = None
    return list(unique_names)


def check_density(item_count: int, char_count: int) -> None:
    """Raise `LimitError` if `item_count` is out of proportion to the text's `char_count`.

    Time and memory grow with the number of lines or rows, not with the number of characters.
    """
    if item_count > max(_MAX_ITEMS_AT_ANY_DENSITY, char_count // _MIN_CHARS_PER_ITEM):
        raise LimitError("too many tiny lines or records")


@dataclass(eq=False)
class Table:
    """Rows with named fields, stored by column so that built-ins can process a whole column."""

    columns: dict[str, list[Any]]
    """The cells by field name, all of one length. A cell is None if its row lacks the field."""
    format: TableFormat
    surrounding_text: str = ""
    """The text outside the rows: a title, a footer, or the other fields of a JSON object."""
    path: str = ""
    """The dotted path of the rows within a JSON document."""
    ambiguous_separators: str = ","
    """The characters that may be either a decimal or a thousands separator in this file."""
    removed_totals: Sequence[str] = ()
    """The text of each row that was removed because it totals other rows."""
    suspected_total_rows: Sequence[int] = ()
    """The indexes of rows that may be totals, but are kept because they may also be data."""
    typed_columns: dict[str, Column] = field(default_factory=dict, init=False)
    """The cache of `get_column`."""
    child_tables: dict[str, Table] | None = field(default=None, init=False)
    """The cache of `get_child_tables`."""
    _numbers: dict[str, ParsedNumbers] = field(default_factory=dict, init=False)
    _text_columns: dict[str, list[str]] = field(default_factory=dict, init=False)

    @cached_property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values())))

    @cached_property
    def fields(self) -> list[str]:
        return list(self.columns)

    @property
    def title(self) -> str:
        """The description for the model, such as "JSON records under data.items"."""
        location = f" under {format_inline(self.path, 80)}" if self.path else ""
        return f"{self.format} records{location}"

    @property
    def header(self) -> str:
        """The header line for `render_row`. Empty for a wide table, whose rows name their cells."""
        if len(self.fields) > _MAX_HEADER_FIELDS:
            return ""
        return "# " + " | ".join(format_inline(name, 60) for name in self.fields)

    def get_text_column(self, name: str) -> list[str]:
        """Return the column `name` as text, with an empty string for a missing value."""
        if name not in self._text_columns:
            cells = self.columns[name]
            cell_types = set(map(type, cells))
            if not cell_types <= {str, int, Decimal}:
                cells = ["" if cell is None else format_cell(cell) for cell in cells]
            elif cell_types & {int, Decimal}:
                cells = list(map(str, cells))
            self._text_columns[name] = cells
        return self._text_columns[name]

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a table for display with only the columns `names`, as text."""
        return Table({name: self.get_text_column(name) for name in names}, self.format)

    def get_row(self, row: int) -> list[str]:
        """Return the cells at index `row` as text."""
        return [self.get_text_column(name)[row] for name in self.columns]

    def build_search_texts(self) -> list[str]:
        """Return the text to index for each row.

        It includes the names of sparse fields, since having a rare field distinguishes a row.
        """
        dense_columns = []
        sparse_parts_by_row: dict[int, list[str]] = defaultdict(list)
        for name in self.fields:
            cells = self.get_text_column(name)
            if cells.count("") <= _SPARSE_EMPTY_FRACTION * self.row_count:
                dense_columns.append(cells)
                continue
            for row in compress(count(), cells):
                sparse_parts_by_row[row] += name.removesuffix(OTHER_FIELDS), cells[row]
        texts = list(map(" ".join, zip(*dense_columns, strict=True))) or [""] * self.row_count
        for row, parts in sparse_parts_by_row.items():
            texts[row] = " ".join([texts[row], *parts])
        return texts

    def get_numbers(self, name: str) -> ParsedNumbers:
        """Return the column `name` parsed as numbers."""
        if name not in self._numbers:
            self._numbers[name] = self.parse_numbers(self.columns[name])
        return self._numbers[name]

    def parse_numbers(self, cells: Sequence[Any]) -> ParsedNumbers:
        """Parse `cells` as numbers. If they are ambiguous, use the table's decimal separator."""
        numbers = parse_numbers(cells, self.ambiguous_separators)
        if not numbers.alternatives or self._uses_decimal_comma is None:
            return numbers
        point_values, comma_values = numbers.alternatives
        values = comma_values if self._uses_decimal_comma else point_values
        return ParsedNumbers(values, unit=numbers.unit)

    @cached_property
    def _uses_decimal_comma(self) -> bool | None:
        """Whether a sample of the cells uses a decimal comma. None if it is inconclusive."""
        columns = list(self.columns.values())[:200]
        cells = {cell for column in columns for cell in column[:200] if isinstance(cell, str)}
        detections = set(map(detect_decimal_comma, cells)) - {None}
        return detections.pop() if len(detections) == 1 else None

    def render_row(
        self,
        row: int,
        max_cell_chars: int = 200,
        *,
        include_urls: bool = True,
        include_names: bool = False,
    ) -> str:
        """Return one row as a line for the model, starting with its 1-based number.

        Args:
            row: The row's index.
            max_cell_chars: The length at which a cell is truncated.
            include_urls: If false, a cell that is a URL is replaced by an ellipsis.
            include_names: Whether to write `name=value` even if the table has a `header`.
        """

        def render_cell(cell: str) -> str:
            text = format_inline(cell, max_cell_chars)
            if not include_urls and text.startswith(("http://", "https://")):
                return "…"
            return dump_compact_json(text) if _CELL_DELIMITER.search(text) else text

        cells = self.get_row(row)
        if len(cells) <= _MAX_HEADER_FIELDS and not include_names:
            return f"#{row + 1} " + " | ".join(map(render_cell, cells))
        pairs = []
        previous_parent = ""
        for name, cell in zip(self.fields, cells, strict=True):
            if not cell:
                continue
            # Of consecutive fields with the same parent, only the first has its full path.
            parent, dot, key = name.rpartition(".")
            label = dot + key if parent == previous_parent else name
            pairs.append(f"{format_inline(label, 60)}={render_cell(cell)}")
            previous_parent = parent
        return f"#{row + 1} " + "; ".join(pairs)
