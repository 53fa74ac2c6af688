"""Extracts the values that a later step may need from a text, each with its field name."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from langchain_continuity.text.markup import format_inline

MAX_SCANNED_CHARS = 64_000
_MAX_FIELD_CHARS = 40
_MAX_IDENTIFIER_CHARS = 160

# 7,222.50, 1,23,456, 7'222 and 7.222,50 are each one number, unless they are cells of a longer row.
_GROUPED_NUMBER = (
    r"(?<!\w,)[0-9]{1,3}(?:(?:[,'’\u00a0\u202f][0-9]{2,3})*[,'’\u00a0\u202f][0-9]{3}(?:\.[0-9]+)?"
    r"|(?:\.[0-9]{3})+,[0-9]{1,2})(?!\.?[0-9]|,\w)"
)
_TOKEN = re.compile(
    rf"(?=[A-Za-z0-9_/])(?:{_GROUPED_NUMBER}"
    r"|(?:https?://)?/?[A-Za-z0-9_][A-Za-z0-9_./@-]*(?<![./-]))"
)
_IDENTIFIER_HINT = re.compile(r"[0-9_@/]|[a-z]\.[a-z]{2}")
_THREE_DIGITS = re.compile(r"[0-9]{3}")
_TRAILING_LABEL = re.compile(
    r"([^\W\d][\w-]{1,23})[\"'*]{0,2} ?[:：=#][\s\"'*`$]{0,4}$|\b(def|class) $"
)
_KEY_VALUE_LINE = re.compile(r"^[ \t*-]*+([^\W\d][\w-]{1,23}): ([^\W\d][\w-]{2,39})$", re.MULTILINE)
_IMPORT_STATEMENT = re.compile(r"[ \t\d]*+(?:from \S+ )?import ")
_LINE_NUMBER = re.compile(r"^ *[0-9]+[\t→]", re.MULTILINE)
_VALUE_START = re.compile(r"(?<![A-Za-z0-9])(?<![0-9][.,/-])")
_VALUE_END = re.compile(r"(?![A-Za-z0-9])(?![.,/-][0-9])")


class FieldValue(NamedTuple):
    """A value and the name of the field that it belongs to."""

    field: str
    text: str
    is_argument: bool = False
    """Whether the value was an argument of a tool call."""


def strip_line_numbers(text: str) -> str:
    """Return `text` without the line numbers that tools such as `cat -n` prepend."""
    return _LINE_NUMBER.sub("", text) if "\t" in text or "→" in text else text


def is_identifier(text: str) -> bool:
    """Return whether `text` is a code, date, path, address or symbol name.

    Such values cannot be guessed or paraphrased.
    """
    return 4 <= len(text) <= _MAX_IDENTIFIER_CHARS and _IDENTIFIER_HINT.search(text) is not None


def is_data(text: str) -> bool:
    """Return whether `text` is mostly values, as opposed to prose, code or a log."""
    sample = text[:4_000]
    encoded = sample.encode()
    digit_count = len(encoded) - len(encoded.translate(None, b"0123456789"))
    return sample.lstrip().startswith(("{", "[")) or digit_count > len(sample) / 6


def find_identifiers_and_numbers(text: str) -> list[str]:
    """Return the identifiers in `text` and its numbers of any length."""
    return [token for token in _TOKEN.findall(text) if is_identifier(token) or token[-1].isdigit()]


def contains_value(text: str, value: str) -> bool:
    """Return whether `value` is a whole token of `text`: 27 is not in 127, 27.5 or 2026-01-27."""
    offset = text.find(value)
    while offset >= 0:
        if _VALUE_START.match(text, offset) and _VALUE_END.match(text, offset + len(value)):
            return True
        offset = text.find(value, offset + 1)
    return False


def extract_field_values(text: str, field: str = "") -> Iterator[FieldValue]:
    """Yield each distinct identifier in `text`, then the plain words of `key: word` lines.

    Args:
        text: The text to scan, up to `MAX_SCANNED_CHARS`.
        field: The field name for all identifiers. By default each gets the label that precedes
            it in `text`, or else the name of its category, such as "path".
    """
    text = strip_line_numbers(text[:MAX_SCANNED_CHARS]).replace("\\n", "\n")
    seen_tokens = set()
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in seen_tokens:
            continue
        seen_tokens.add(token)
        if not (is_identifier(token) or _THREE_DIGITS.fullmatch(token)):
            continue
        start = match.start()
        is_tag_name = text[start - 1 : start] == "<"
        if field or not is_tag_name:
            yield FieldValue(field or _find_label(text, start) or _classify_token(token), token)
    if ": " in text:
        for key, word in _KEY_VALUE_LINE.findall(text):
            if not is_identifier(word):
                yield FieldValue(key, word)


def _classify_token(token: str) -> str:
    """Return the field name that the model sees for a `token` without a label."""
    if "/" in token:
        return "link" if token.startswith("http") else "path"
    return "figure" if token[0].isdigit() else "name"


def _find_label(text: str, start: int) -> str:
    """Return the label that precedes offset `start` on its line, or an empty string."""
    line_prefix = text[max(start - 120, 0) : start].rpartition("\n")[2]
    if _IMPORT_STATEMENT.match(text, start - len(line_prefix)):
        return "import"
    match = _TRAILING_LABEL.search(line_prefix[-30:])
    return (match[1] or match[2]) if match else ""


def format_field_values(values: Iterable[FieldValue]) -> str:
    """Return `values` grouped by field and deduplicated, as in `field=a, b; other=c`."""
    texts_by_field: dict[str, dict[str, None]] = {}
    for value in values:
        text = format_inline(value.text, _MAX_IDENTIFIER_CHARS)
        texts_by_field.setdefault(value.field, {})[text] = None
    return "; ".join(
        f"{format_inline(field or 'value', _MAX_FIELD_CHARS)}={', '.join(texts)}"
        for field, texts in texts_by_field.items()
    )
