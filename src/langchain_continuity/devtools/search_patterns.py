"""The regular expressions of a search, in the syntax that Python and JavaScript share."""

import json
import re

MAX_QUERY_LENGTH = 1_000

_WHITESPACE = r"[ \t\r\n\u00a0\u3000]"
_AFTER_JSON_ESCAPE = r"(?<=\\[nrt])"
# Only ASCII has boundaries, since many other scripts have no spaces between words.
_WORD_START = rf"(?:(?<![A-Za-z0-9])|(?![A-Za-z0-9])|{_AFTER_JSON_ESCAPE})"
_WORD_END = r"(?:(?<![A-Za-z0-9])|(?![A-Za-z0-9]))"
_NUMBER_START = rf"(?:(?<![A-Za-z0-9_.])|{_AFTER_JSON_ESCAPE})(?!(?<=[0-9],)[0-9]{{3}}(?![0-9]))"
_DECIMAL_END = r"(?![A-Za-z0-9_])"
_INTEGER_END = r"(?![A-Za-z0-9_]|(?:\.[0-9]+|,[0-9]{3})(?![A-Za-z0-9_]))"


def _escape_text(text: str) -> str:
    """Return a pattern for `text`. JavaScript rejects some of the escapes of `re.escape`."""
    return re.sub(r"[^0-9A-Za-z\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _build_character_pattern(character: str) -> str:
    """Return a pattern for `character` or its JSON escape, as in tool arguments and results."""
    json_escape = json.dumps(character)[1:-1]
    if json_escape == character:
        return _escape_text(character)
    return f"(?:{_escape_text(character)}|{_escape_text(json_escape)})"


_CHARACTER_PATTERNS = {
    **{character: _build_character_pattern(character) for character in map(chr, range(128))},
    # Whitespace also matches its JSON escapes, and the `|` that starts a quoted line.
    " ": rf"(?:\n\||\\[nrt]|{_WHITESPACE})+",
    # A thousands separator is optional in both the query and the text.
    **{digit: f"{digit}(?:,(?=[0-9]{{3}}))?" for digit in "0123456789"},
    ",": "(?:,|(?<=[0-9])(?=[0-9]{3}))",
}

QUERY_SYNTAX = {
    "whitespace": _WHITESPACE,
    "characters": _CHARACTER_PATTERNS,
    "word_start": _WORD_START,
    "word_end": _WORD_END,
}
"""The parts from which the page assembles the patterns of `compile_query`."""


def compile_query(query: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns that match `query` anywhere, and as whole words.

    Raises:
        ValueError: `query` is blank or too long.
    """
    if len(query) > MAX_QUERY_LENGTH:
        raise ValueError(f"Search for at most {MAX_QUERY_LENGTH:,} characters, not {len(query):,}.")
    words = list(filter(None, re.split(_WHITESPACE, query)))
    if not words:
        raise ValueError("Give a text to search for.")
    source = _build_loose_pattern(" ".join(words))
    whole_word_source = f"{_WORD_START}{source}{_WORD_END}"
    return re.compile(source, re.IGNORECASE), re.compile(whole_word_source, re.IGNORECASE)


def build_value_pattern(kind: str, value: str) -> str:
    """Return the case-sensitive pattern for the texts that hold a `RequiredValue`."""
    if kind == "figure":
        number_end = _DECIMAL_END if "." in value else _INTEGER_END
        return f"{_NUMBER_START}{_build_loose_pattern(value)}{number_end}"
    return "".join(map(_build_character_pattern, value))


def _build_loose_pattern(text: str) -> str:
    return "".join(
        _CHARACTER_PATTERNS.get(character) or _build_character_pattern(character)
        for character in text
    )
