"""Detects a change in any field of the runtime context."""

from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr

from langchain_continuity.text.serialization import compute_digest

_MAX_DEPTH = 6
"""Bounds the traversal of a context that refers to itself."""


def compute_context_digest(context: Any) -> str:
    """Return a digest of the data in `context`.

    A nested object that is not plain data, such as a database client, contributes only its `repr`.
    """
    if hasattr(context, "__dict__") and not isinstance(context, Mapping | BaseModel):
        context = vars(context)
    return compute_digest(_convert_to_json(context, _MAX_DEPTH))


def _convert_to_json(value: Any, depth: int) -> Any:
    if depth == 0:
        return None
    if isinstance(value, SecretStr | SecretBytes):
        return repr(value.get_secret_value())
    if isinstance(value, BaseModel):
        value = dict(value)
    elif isinstance(value, SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}

    if isinstance(value, Mapping):
        return {repr(key): _convert_to_json(item, depth - 1) for key, item in value.items()}
    if isinstance(value, Set):
        # The iteration order of a set differs between processes.
        return sorted(repr(_convert_to_json(item, depth - 1)) for item in value)
    if isinstance(value, list | tuple):
        return [_convert_to_json(item, depth - 1) for item in value]
    return repr(value)
