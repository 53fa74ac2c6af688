"""Parses JSON, JSON Lines and Python reprs."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

from langchain_continuity.tables.errors import MalformedError, TooDeepError
from langchain_continuity.tables.python_repr import convert_repr_to_json
from langchain_continuity.tables.table import format_cell
from langchain_continuity.text.serialization import replace_surrogates

MAX_NESTING_DEPTH = 100
_MAX_CAPTION_CHARS = 500
_MAX_START_CANDIDATES = 3
_MAX_PATH_CHARS = 120

_DATA_START = re.compile(r"^[ \t]*(?=[\[{(])|: (?=\[\{)", re.MULTILINE)
_CERTAIN_DATA_START = re.compile(r"""\{\s*["'}]|\[\s*[\[{("']|\[\s*\n""")
_DATA_FRAGMENT = re.compile(r"""[\[{]\s*$|["']: """, re.MULTILINE)
_FOOTER = re.compile(r"(?<=[\]}])\s*\n[^\[\]{}\"]+\Z")
_NEXT_VALUE_OR_END = re.compile(r"[^\s\ufeff,]|\Z")
_MIN_INTERRUPTIBLE_CHARS = 500_000
_create_decoder = partial(
    json.JSONDecoder,
    parse_float=Decimal,
    parse_constant=lambda name: None if name == "NaN" else name,
    strict=False,
)
_DECODER = _create_decoder()
# The C decoder holds the GIL, and so blocks every event loop, unless it calls Python code.
_INTERRUPTIBLE_DECODER = _create_decoder(
    object_hook=lambda value: value, parse_float=lambda text: Decimal(text)
)


def try_parse_json(text: str) -> tuple[Any, str] | None:
    """Return `parse_json(text)`, or None if the data is malformed or truncated."""
    try:
        return parse_json(text)
    except MalformedError:
        return None


def parse_json(text: str) -> tuple[Any, str] | None:
    """Return the data in `text` and its caption (title and footer), or None if there is no data.

    Raises:
        MalformedError: `text` starts as data, and is then invalid or truncated.
        TooDeepError: The nesting exceeds the interpreter's recursion limit.
    """
    for start in islice(_DATA_START.finditer(text, 0, _MAX_CAPTION_CHARS), _MAX_START_CANDIDATES):
        title = text[: start.end()]
        if _DATA_FRAGMENT.search(title):
            break  # this bracket is inside a malformed outer value
        body, footer = _split_footer(text[start.end() :].rstrip().removesuffix("```"))
        try:
            data = _decode_json_or_repr(body)
        except RecursionError:
            raise TooDeepError from None
        except (ValueError, SyntaxError, ArithmeticError) as error:
            if not _CERTAIN_DATA_START.match(body):
                continue
            # A later line may parse, but this one would be lost.
            location = ""
            if isinstance(error, json.JSONDecodeError):
                location = f" at line {error.lineno + title.count('\n')}"
            raise MalformedError(f"its data is malformed or cut off{location}") from None
        return data, re.sub(r"```\w*", "", title + footer).strip()
    return None


def _split_footer(text: str) -> tuple[str, str]:
    """Return the data and the footer of `text`. A short text is not searched for a footer."""
    if len(text) > 4 * _MAX_CAPTION_CHARS and (
        footer := _FOOTER.search(text, len(text) - _MAX_CAPTION_CHARS)
    ):
        return text[: footer.start()], footer[0]
    return text, ""


def _decode_json_or_repr(text: str) -> Any:
    try:
        return _decode_values(text)
    except json.JSONDecodeError as json_error:
        if text.rstrip()[-1] not in ")]}":
            raise
        try:
            return _decode_values(convert_repr_to_json(text))
        except ValueError, SyntaxError:
            raise json_error from None


def _decode_values(text: str) -> Any:
    """Return the object or array in `text`, or a list of them if there are several."""
    decoder = _DECODER if len(text) < _MIN_INTERRUPTIBLE_CHARS else _INTERRUPTIBLE_DECODER
    values = []
    offset = 0
    while offset < len(text):
        if text[offset] not in "[{":
            raise json.JSONDecodeError("Expecting an object or an array", text, offset)
        value, offset = decoder.raw_decode(text, offset)
        values.append(value)
        if next_value := _NEXT_VALUE_OR_END.search(text, offset):
            offset = next_value.start()
    return values[0] if len(values) == 1 else values


def unwrap_text(data: Any) -> str | None:
    """Return the text in `data` if it is MCP content blocks or like `{"result": "..."}`."""
    blocks = data.get("content", [data]) if isinstance(data, dict) else data
    if isinstance(blocks, list) and blocks and all(map(_is_text_block, blocks)):
        return replace_surrogates("\n".join(block["text"] for block in blocks))
    if isinstance(data, dict) and len(data) == 1:
        (value,) = data.values()
        if isinstance(value, str):
            return replace_surrogates(value)
    return None


def _is_text_block(block: Any) -> bool:
    return (
        isinstance(block, dict)
        and block.get("type") == "text"
        and isinstance(block.get("text"), str)
        and block.keys() <= {"type", "text", "annotations", "meta", "_meta", "id"}
    )


def iter_leaves(
    data: Any, path: str = "", depth: int = 0, *, join_flat_items: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the text of each scalar or empty container in `data`.

    Args:
        data: Parsed JSON.
        path: The path of `data` itself.
        depth: The nesting depth of `data` itself.
        join_flat_items: Whether a list item that is an object of scalars is yielded as one
            `key=value; key=value` leaf, so that its values stay together.

    Raises:
        TooDeepError: The nesting exceeds `MAX_NESTING_DEPTH`.
    """
    if depth > MAX_NESTING_DEPTH:
        raise TooDeepError
    if not (data and isinstance(data, dict | list)):
        yield path, format_cell(data)
        return
    # Every leaf repeats the path, so a long one would multiply the size of the output.
    prefix = f"{path[-_MAX_PATH_CHARS:]}." if path else ""
    is_object = isinstance(data, dict)
    children: Any = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in children:
        child_path = f"{prefix}{key}" if is_object else path
        if type(value) in (str, int):
            yield child_path, str(value)
        elif join_flat_items and not is_object and _is_flat_object(value):
            members = [f"{name}={format_cell(cell)}" for name, cell in value.items()]
            yield child_path, "; ".join(members)
        else:
            yield from iter_leaves(value, child_path, depth + 1, join_flat_items=join_flat_items)


def _is_flat_object(item: Any) -> bool:
    return type(item) is dict and bool(item) and {list, dict}.isdisjoint(map(type, item.values()))
