"""Extracts identifiers from a parsed message."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from langchain_continuity.messages.parsed_message import ParsedMessage, memoize_by_message
from langchain_continuity.tables.errors import TooDeepError
from langchain_continuity.tables.json_parser import iter_leaves, try_parse_json
from langchain_continuity.text.identifiers import FieldValue, extract_field_values

_MAX_VALUE_CHARS = 80
"""A longer JSON value is scanned for identifiers instead of being treated as one."""
_MAX_VALUE_COUNT = 600
"""Applies separately to a message's text and to each of its tool calls."""
_VALUE_OVERHEAD_BYTES = 250
_EMPTY_VALUES = frozenset({"", "null", "[]", "{}"})
_MAX_IDENTIFIER_JSON_CHARS = 40_000


def _extract_identifiers(message: ParsedMessage) -> tuple[FieldValue, ...]:
    """Return the distinct values in the tool call arguments of `message`, then in its text."""
    values: list[FieldValue] = []
    with suppress(TooDeepError):
        for tool_call in message.tool_calls:
            for value in islice(_iter_json_values(tool_call["args"]), _MAX_VALUE_COUNT):
                values.append(FieldValue(value.field, value.text, is_argument=True))
        values += islice(_iter_text_values(message), _MAX_VALUE_COUNT)
    return tuple(dict.fromkeys(values))


def _estimate_value_bytes(values: tuple[FieldValue, ...]) -> int:
    return sum(_VALUE_OVERHEAD_BYTES + len(value.text) for value in values)


extract_message_identifiers = memoize_by_message(_extract_identifiers, _estimate_value_bytes)


def _iter_text_values(message: ParsedMessage) -> Iterator[FieldValue]:
    """Iterate over the values in `message.text`, parsing a tool result as JSON if possible."""
    if message.tool_call and len(message.text) < _MAX_IDENTIFIER_JSON_CHARS:
        parsed_json = try_parse_json(message.text)
        if parsed_json:
            return _iter_json_values(parsed_json[0])
    return extract_field_values(message.text)


def _iter_json_values(data: object) -> Iterator[FieldValue]:
    """Yield each short leaf of `data`, and the identifiers within each longer one."""
    for path, text in iter_leaves(data):
        field_name = path.rpartition(".")[2]
        if len(text) > _MAX_VALUE_CHARS or "\n" in text:
            yield from extract_field_values(text, field_name)
        elif text not in _EMPTY_VALUES:
            yield FieldValue(field_name, text)
