"""Reads JSON and JSON Lines files, plain or compressed with gzip or Zstandard."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from langchain_continuity.devtools.logs.validation import LocatedValue, ReadError

MAX_FILE_BYTES = 256_000_000
"""The limit on a file's size after decompression."""

_MAX_DEPTH = 100
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_PARQUET_MAGIC = b"PAR1"
_WHITESPACE = re.compile(r"[\s\ufeff]*+")


def read_json_values(path: Path) -> list[LocatedValue]:
    """Return the top-level JSON values in the file at `path`, each with its line number.

    Raises:
        ReadError: The file is unreadable, empty, too large or not JSON.
    """
    values = list(_parse_values(_read_text(path)))
    if not values:
        raise ReadError("the file is empty")
    return values


def parse_json(text: str) -> Any:
    """Return the JSON value in `text`, or `None` if it is invalid or nested too deeply."""
    try:
        value = json.loads(text)
        _check_depth(value)
    except ValueError, RecursionError:
        return None
    return value


def parse_embedded_json(value: Any) -> Any:
    """Return the object or list that the string `value` encodes, or else `value` itself."""
    parsed = value
    # An exporter may encode a string that already is JSON.
    while isinstance(parsed, str):
        parsed = parse_json(parsed)
    return parsed if isinstance(parsed, dict | list) else value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = _read_decompressed(file, MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ReadError(f"larger than {MAX_FILE_BYTES // 10**6} MB; split it")
        if data.startswith(_PARQUET_MAGIC):
            raise ReadError("this is Parquet; save its rows as JSON Lines")
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ReadError(f"byte {error.start}: not {error.encoding}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ReadError(getattr(error, "strerror", None) or f"broken gzip: {error}") from None


def _read_decompressed(file: BufferedReader, max_bytes: int) -> bytes:
    header = file.peek(len(_ZSTD_MAGIC))
    if header.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file).read(max_bytes)
    if not header.startswith(_ZSTD_MAGIC):
        return file.read(max_bytes)
    try:
        # This module is optional in a build of Python.
        from compression import zstd
    except ImportError:
        raise ReadError("this Python cannot read Zstandard; decompress the file") from None
    try:
        return zstd.ZstdFile(file).read(max_bytes)
    except (EOFError, zstd.ZstdError) as error:
        raise ReadError(f"broken Zstandard: {error}") from None


def _parse_values(text: str) -> Iterator[LocatedValue]:
    decoder = json.JSONDecoder()
    end = 0
    line_number = 1
    while (start := _skip_whitespace(text, end)) < len(text):
        line_number += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
            _check_depth(value)
        except json.JSONDecodeError as error:
            location = f"line {error.lineno}, column {error.colno}"
            excerpt = text[error.pos : error.pos + 20] or "the end of the file"
            raise ReadError(f"{location}: not JSON ({error.msg}, at {excerpt!r})") from None
        except ValueError:
            raise ReadError(f"line {line_number}: a number is too long") from None
        except RecursionError:
            raise ReadError(f"line {line_number}: nested over {_MAX_DEPTH} deep") from None
        yield f"line {line_number}", value
        line_number += text.count("\n", start, end)


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    return match.end() if match else offset


def _check_depth(value: Any, depth: int = 0) -> None:
    """Raise `RecursionError` if `value` is nested more than `_MAX_DEPTH` levels deep."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if not isinstance(value, dict | list):
        return
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        if isinstance(child, dict | list):
            _check_depth(child, depth + 1)
