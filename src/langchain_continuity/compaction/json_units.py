"""Splits parsed JSON into units that keep each value with its record."""

import re
from typing import Any

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.text_units import split_document
from langchain_continuity.compaction.units import NO_PARENT, Unit, append_units, create_unit
from langchain_continuity.tables.compact_json import format_records, format_value
from langchain_continuity.text.exception_clauses import EXCEPTION_PHRASES, has_exception_clause

_IDENTIFYING_FIELD = re.compile(r"(?:id|number|code|key|name|title)$", re.IGNORECASE)


def split_json(data: Any) -> list[Unit]:
    """Return a unit for each field of a record, and for each row of a list of like records.

    A field's parent is its record's identifying field. A row's parent names the fields once.
    """
    splitter = _JsonSplitter()
    splitter.add_value("", data, NO_PARENT, "\n")
    return splitter.units


class _JsonSplitter:
    def __init__(self) -> None:
        self.units: list[Unit] = []

    def add_value(self, name: str, value: Any, parent_index: int, separator: str) -> None:
        """Add the units of `value`, which stands in the field `name`, if it has one."""
        if isinstance(value, dict) and name in value.values():
            value = {key: item for key, item in value.items() if item != name}  # a keyed record
        table = format_records(value) if isinstance(value, list) else None
        if table and max(map(len, table.rows)) <= PARAMETERS.max_unit_chars:
            heading_index = self._add_unit(
                f"{name} [{table.header}]:".lstrip(), parent_index, separator
            )
            for row in table.rows:
                self._add_unit(row, heading_index, f"{separator} ")
        elif isinstance(value, dict) and value and not name:
            self._add_record(value, parent_index, separator)
        elif len(text := format_value(value)) <= PARAMETERS.short_chars:
            self._add_field(name, value, text, parent_index, separator)
        else:
            if name:
                parent_index = self._add_unit(f"{name}:", parent_index, separator)
                separator += " "
            self._add_contents(name, value, parent_index, separator)

    def _add_contents(self, name: str, value: Any, parent_index: int, separator: str) -> None:
        if isinstance(value, dict):
            self._add_record(value, parent_index, separator)
        elif isinstance(value, list):
            for item in value:
                self.add_value("", item, parent_index, separator if _is_nested(item) else ", ")
        else:
            units = split_document(str(value))
            if _is_exception_field(name):
                units = [unit._replace(is_exception=True) for unit in units]
            append_units(self.units, units, parent_index, " ")

    def _add_record(self, record: dict[Any, Any], parent_index: int, separator: str) -> None:
        """Add the identifying field, then the other short fields, then the nested ones."""
        short_names = [name for name, value in record.items() if not _is_nested(value)]
        if short_names:
            identifying_names = filter(_IDENTIFYING_FIELD.search, short_names)
            key_name = next(identifying_names, short_names[0])
            short_names.remove(key_name)
            self.add_value(key_name, record[key_name], parent_index, separator)
            parent_index = len(self.units) - 1
        for name in short_names:
            self.add_value(name, record[name], parent_index, ", ")
        for name, value in record.items():
            if _is_nested(value):
                self.add_value(name, value, parent_index, separator)

    def _add_field(
        self, name: str, value: Any, text: str, parent_index: int, separator: str
    ) -> None:
        unit = create_unit(f"{name}={text}" if name else text, parent_index, separator)
        if isinstance(value, str) and " " in value:
            unit = unit._replace(
                is_exception=has_exception_clause(value) or _is_exception_field(name)
            )
        self.units.append(unit)

    def _add_unit(self, text: str, parent_index: int, separator: str) -> int:
        self.units.append(create_unit(text, parent_index, separator))
        return len(self.units) - 1


def _is_nested(value: Any) -> bool:
    """Return whether `value` takes lines of its own."""
    if isinstance(value, str):
        return len(value) > PARAMETERS.short_chars // 2
    return isinstance(value, dict | list) and bool(value)


def _is_exception_field(name: str) -> bool:
    return any(phrase in name.lower() for phrase in EXCEPTION_PHRASES)
