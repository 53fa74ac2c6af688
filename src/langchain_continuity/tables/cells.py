"""Normalizes the text of a cell."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from langchain_continuity.text.serialization import replace_surrogates

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00\u200b\ufeff]")
_HORIZONTAL_WHITESPACE = re.compile(r"[^\S\n]+")
_CURLY_TO_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")


def map_distinct[T](function: Callable[[str], T], cells: Sequence[str]) -> list[T]:
    """Return `function` applied to each of `cells`, calling it once per distinct cell."""
    results = {cell: function(cell) for cell in dict.fromkeys(cells)}
    return list(map(results.__getitem__, cells))


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, without lone surrogates."""
    return text if text.isascii() else unicodedata.normalize("NFC", replace_surrogates(text))


def normalize_cell(text: str) -> str:
    """Return `text` in NFC, without extra whitespace, invisible characters or curly quotes."""
    if not (text.isascii() and text.isprintable()) or "  " in text:
        text = normalize_unicode(_HORIZONTAL_WHITESPACE.sub(" ", _INVISIBLE.sub("", text)))
        text = text.translate(_CURLY_TO_STRAIGHT_QUOTES)
    return text.strip()


def normalize_cells(cells: list[str]) -> list[str]:
    """Return `normalize_cell` of each of `cells`, which in the usual case is `cells` itself."""
    joined = " ".join(["", *filter(None, cells), ""])
    if joined.isascii() and joined.isprintable() and "  " not in joined:
        return cells
    return map_distinct(normalize_cell, cells)


def fold_spelling(text: str) -> str:
    """Return `text` without differences in case, width, spacing, quotes or padding."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_CURLY_TO_STRAIGHT_QUOTES)
    return " ".join(text.casefold().split()).rstrip(".。").lstrip("0")
