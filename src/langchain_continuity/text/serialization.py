"""Converts text and JSON to forms that can be sent, stored and compared."""

import json
from decimal import Decimal
from typing import Any

from xxhash import xxh3_64_hexdigest

dump_compact_json = json.JSONEncoder(
    ensure_ascii=False,
    separators=(",", ":"),
    default=lambda value: float(value) if isinstance(value, Decimal) else str(value),
).encode
"""Return a value as JSON without whitespace. Values that JSON lacks become strings."""


def replace_surrogates(text: str) -> str:
    """Return `text` with each lone surrogate replaced by `?`, as a checkpointer stores it."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="replace").decode()
    return text


def compute_digest(value: Any) -> str:
    """Return a 64-bit non-cryptographic hash of `value`'s JSON, in hexadecimal."""
    return xxh3_64_hexdigest(dump_compact_json(value).encode(errors="replace"))
