"""Read a tool's parameters from its JSON schema or its pydantic model.

A pydantic model is read directly, because generating its JSON schema is slow.
"""

from collections.abc import Iterator
from typing import Any

_MAX_SCHEMA_DEPTH = 4


def iter_parameter_texts(schema: Any, depth: int = 0) -> Iterator[str]:
    """Yield the parameter names, descriptions and enum values in `schema`, nested at `depth`."""
    if isinstance(schema, dict) and depth < _MAX_SCHEMA_DEPTH:
        yield str(schema.get("description", ""))
        yield from map(str, schema.get("enum") or ())
        yield from iter_parameter_texts(schema.get("items"), depth + 1)
        for name, property_schema in (schema.get("properties") or {}).items():
            yield name
            yield from iter_parameter_texts(property_schema, depth + 1)
    for name, field in getattr(schema, "model_fields", {}).items():
        yield f"{name} {field.description or ''}"


def get_required_parameters(schema: Any) -> list[str]:
    """Return the names of the required top-level parameters in `schema`."""
    if isinstance(schema, dict):
        required = schema.get("required")  # a boolean in early drafts of JSON Schema
        return list(map(str, required)) if isinstance(required, list | tuple) else []
    fields = getattr(schema, "model_fields", {})
    return [name for name, field in fields.items() if field.is_required()]
