"""Rewrites JSON in fewer tokens without losing a value."""

import json
import re
from decimal import Decimal
from typing import Any, NamedTuple

from langchain_continuity.text.serialization import dump_compact_json

type _Schema = dict[str, _Schema | None] | list[_Schema]
"""The structure that several values share: a schema for each key, or one for all list items."""

_UNQUOTED_STRING = re.compile(r"(?!(?:true|false|null)$)[^\W\d][\w./@ -]*(?<! )|[0-9]{4}-[0-9-]+")


class _NumberLiteral(str):
    """A number in its original spelling."""


def minify_json(text: str) -> str | None:
    """Return `text` in a shorter notation, or None if it is not a JSON object or array.

    Plain words are unquoted, and a list of objects with the same keys names those keys once.
    """
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        data = json.loads(
            text,
            parse_int=_NumberLiteral,
            parse_float=_NumberLiteral,
            object_pairs_hook=_build_object,
        )
        return format_value(data)
    except ValueError, RecursionError:
        return None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a duplicate key would lose a value")
    return result


class FormattedRecords(NamedTuple):
    header: str
    rows: list[str]


def format_records(values: list[Any]) -> FormattedRecords | None:
    """Return the field names and a row for each of `values`, if several share their fields."""
    schema = _infer_schema(values) if len(values) > 1 else None
    if not schema:
        return None
    return FormattedRecords(_format_schema(schema), [_format_row(item, schema) for item in values])


def format_value(value: Any) -> str:
    """Return parsed JSON in the notation of `minify_json`."""
    if isinstance(value, dict):
        members = (f"{format_value(key)}:{format_value(item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        if records := format_records(value):
            return f"[fields {records.header}; {'; '.join(records.rows)}]"
        return "[" + "|".join(map(format_value, value)) + "]"
    is_plain_word = type(value) is str and _UNQUOTED_STRING.fullmatch(value)
    if is_plain_word or isinstance(value, _NumberLiteral | Decimal):
        return str(value)
    return dump_compact_json(value)


def _infer_schema(values: list[Any]) -> _Schema | None:
    """Return the schema that all `values` share, or None if they share none."""
    first = values[0]
    if isinstance(first, dict) and all(
        isinstance(value, dict) and list(value) == list(first) for value in values
    ):
        return {key: _infer_schema([value[key] for value in values]) for key in first}
    if all(isinstance(value, list) for value in values):
        items = [*value for value in values]
        if items and (item_schema := _infer_schema(items)):
            return [item_schema]
    return None


def _format_schema(schema: _Schema) -> str:
    if isinstance(schema, list):
        return f"[{_format_schema(schema[0])}]"
    fields = []
    for key, field_schema in schema.items():
        field = format_value(key)
        if field_schema:
            field += _parenthesize_object(_format_schema(field_schema), field_schema)
        fields.append(field)
    return "|".join(fields)


def _format_row(value: Any, schema: _Schema) -> str:
    """Return `value` without its keys, in the order of `schema`."""
    if isinstance(schema, list):
        return "[" + "; ".join(_format_row(item, schema[0]) for item in value) + "]"
    cells = []
    for key, field_schema in schema.items():
        if field_schema:
            cells.append(_parenthesize_object(_format_row(value[key], field_schema), field_schema))
        else:
            cells.append(format_value(value[key]))
    return "|".join(cells)


def _parenthesize_object(text: str, schema: _Schema) -> str:
    """Return `text` in parentheses, unless `schema` is that of a list, which has brackets."""
    return text if isinstance(schema, list) else f"({text})"
