"""Reads a run's user and tenant from the runtime context, and resolves Store namespaces."""

import re
import string
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from pydantic import SecretStr

from langchain_continuity.errors import ScopeError

_UNESCAPED_LABEL_CHARS = frozenset(string.ascii_letters + string.digits + "_-@")
_TEMPLATE_LABEL_PATTERN = re.compile(r"\{\w+\}|[^{}.\0]+")


def format_context_value(value: Any) -> str:
    """Return `value`, an ID or a role, as a string that differs for different values.

    Raises:
        ScopeError: `value` has only the default `repr`. That is a memory address, which Python
            reuses for other objects.
    """
    if isinstance(value, Enum):
        return str(value.value)
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    text = str(value)
    if text == object.__repr__(value):
        raise ScopeError(
            f"A {type(value).__name__} in the runtime context has no stable string representation. "
            "Use a string, a number or a UUID."
        )
    return text


def get_context_field(context: Any, field_name: str) -> str | None:
    """Return the field `field_name` of `context` as a string, or None if it is missing or blank.

    Args:
        context: A dataclass, a pydantic model or a mapping.
        field_name: The attribute name or key.
    """
    value = _get_raw_field(context, field_name)
    if value is None:
        return None
    text = format_context_value(value)
    return text if text.strip() else None


def _get_raw_field(context: Any, field_name: str) -> Any:
    if isinstance(context, Mapping):
        return context.get(field_name)
    return getattr(context, field_name, None)


def get_scope(context: Any) -> dict[str, str]:
    """Return the `tenant_id` and `user_id` of `context`, omitting a missing one."""
    scope = {}
    for field_name in ("tenant_id", "user_id"):
        if value := get_context_field(context, field_name):
            scope[field_name] = value
    return scope


def escape_namespace_label(value: str) -> str:
    """Encode `value` injectively as a Store namespace label, which cannot contain a dot or NUL."""
    return "".join(char if char in _UNESCAPED_LABEL_CHARS else f"~{ord(char):x}~" for char in value)


def validate_namespace_template(template: Sequence[str]) -> tuple[str, ...]:
    """Return `template` as a tuple, after checking that each label is a literal or one `{field}`.

    A label such as `user-{user_id}` is rejected. It would not be substituted, so all users would
    share it.
    """
    if isinstance(template, str):
        raise TypeError(f"namespace must be a list of labels, such as [{template!r}]")
    if not template:
        raise ValueError("namespace must have at least one label")
    for label in template:
        if not _TEMPLATE_LABEL_PATTERN.fullmatch(label):
            raise ValueError(
                f"The namespace label {label!r} must be a literal without dots or braces, "
                'or a single placeholder such as "{tenant_id}"'
            )
    return tuple(template)


def resolve_namespace(template: Sequence[str], context: Any) -> tuple[str, ...] | None:
    """Return `template` with its `{field}` labels read from `context`, or None if one is unset."""
    labels = []
    for label in template:
        if not label.startswith("{"):
            labels.append(label)
            continue
        value = get_context_field(context, label[1:-1])
        if value is None:
            return None
        labels.append(escape_namespace_label(value))
    return tuple(labels)
