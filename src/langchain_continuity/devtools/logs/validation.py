"""Accessors for untrusted JSON values, whose errors name the location in the log."""

import json
from typing import Any

type LocatedValue = tuple[str, Any]
"""A location such as `line 3, message 2`, and the JSON value at that location."""


class ReadError(ValueError):
    """A log is unreadable or invalid. The message names the location and the cause."""


def format_preview(value: Any) -> str:
    """Return the first 40 characters of `value` as JSON, for an error message."""
    return json.dumps(value, default=str)[:40]


def require_object(value: Any, location: str, description: str) -> dict[str, Any]:
    """Return the non-null fields of a JSON object, with lowercase keys.

    Args:
        value: The value to validate.
        location: The location of `value`, for the error message.
        description: What `value` should be, such as `a message`, for the error message.

    Raises:
        ReadError: `value` is not an object.
    """
    if not isinstance(value, dict):
        raise ReadError(f"{location}: expected {description}, found {format_preview(value)}")
    return get_fields(value)


def require_list(value: Any, location: str, field_name: str) -> list[Any]:
    """Return `value`. If it is not a list, raise a `ReadError` that names `field_name`."""
    if not isinstance(value, list):
        raise ReadError(f"{location}: {field_name} must be a list")
    return value


def get_fields(value: Any) -> dict[str, Any]:
    """Return the non-null fields of `value` with lowercase keys, or `{}` for a non-object."""
    if not isinstance(value, dict):
        return {}
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def has_any_field(value: Any, *names: str) -> bool:
    """Return whether `value` is an object with a non-null field among `names`."""
    return not get_fields(value).keys().isdisjoint(names)


def get_first_string(fields: dict[str, Any], *names: str) -> str:
    """Return the first non-empty string or integer among `names` as a string, or `""`."""
    for name in names:
        value = fields.get(name)
        if isinstance(value, str | int) and value != "":
            return str(value)
    return ""


def locate_items(values: list[Any], location: str, label: str) -> list[LocatedValue]:
    """Pair each of `values` with the location `{location}, {label} {number}`, counting from 1."""
    return [(f"{location}, {label} {number}", value) for number, value in enumerate(values, 1)]
