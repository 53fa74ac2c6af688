"""Splits a SQL statement into tokens, and quotes names and strings."""

import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from enum import StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

_BARE_NAME = re.compile(r"(?:[A-Za-z_]|[^\x00-\x7f])(?:[\w$]|[^\x00-\x7f])*+")
_TOKEN = re.compile(
    r"(?P<comment>--[^\n]*+|/\*.*?(?:\*/|\Z))"
    r"|(?P<string>[xX]?'(?:[^']|'')*+')"
    r'|(?P<quoted>"(?:[^"]|"")*+"|`(?:[^`]|``)*+`|\[[^\]]*+\])'
    r"|(?P<number>0[xX]\w++|(?:[0-9][0-9_]*+\.?[0-9_]*+|\.[0-9][0-9_]*+)(?:[eE][-+]?[0-9]++)?)"
    rf"|(?P<word>{_BARE_NAME.pattern})"
    r"|(?P<symbol>->>?|[<>!=]=|<>|<<|>>|\|\||\S)",
    re.DOTALL,
)
_MAX_KEYWORD_CHARS = 20


class TokenType(StrEnum):
    NAME = auto()
    STRING = auto()
    NUMBER = auto()
    SYNTAX = auto()
    """An operator, punctuation or a reserved word."""


class Token(NamedTuple):
    type: TokenType
    value: str
    """The text without quotes. Names and reserved words are in lowercase."""
    start: int
    end: int

    @property
    def syntax(self) -> str:
        """The value of a token that is neither a literal nor a quoted name, or else ""."""
        is_quoted = self.end - self.start != len(self.value)
        return "" if is_quoted or self.type is TokenType.NUMBER else self.value


def tokenize(sql: str) -> list[Token]:
    """Return the tokens of `sql`, without comments."""
    tokens = []
    for match in _TOKEN.finditer(sql):
        text = match[0]
        match match.lastgroup:
            case "comment":
                continue
            case "string":
                token_type, value = TokenType.STRING, text[1:-1].replace("''", "'")
            case "quoted":
                token_type, value = (
                    TokenType.NAME,
                    text[1:-1].replace(text[-1] * 2, text[-1]).lower(),
                )
            case "number":
                token_type, value = TokenType.NUMBER, text
            case "word" if not _is_reserved_word(text.lower()):
                token_type, value = TokenType.NAME, text.lower()
            case _:
                token_type, value = TokenType.SYNTAX, text.lower()
        tokens.append(Token(token_type, value, *match.span()))
    return tokens


def replace_tokens(sql: str, replacements: Mapping[Token, str]) -> str:
    """Return `sql` with the text in `replacements` in place of each of its keys."""
    for token in sorted(replacements, key=lambda token: -token.start):
        sql = sql[: token.start] + replacements[token] + sql[token.end :]
    return sql


def _is_reserved_word(word: str) -> bool:
    is_candidate = word.isascii() and (word.isalpha() or word.startswith("current_"))
    return is_candidate and len(word) <= _MAX_KEYWORD_CHARS and not _can_name_column(word)


@lru_cache(maxsize=4_096)
def _can_name_column(word: str) -> bool:
    """Return whether the installed SQLite reads the unquoted `word` as a column name."""
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            row = connection.execute(f'SELECT {word} FROM (SELECT 7 AS "{word}")').fetchone()
        except sqlite3.Error:
            return False
    return bool(row == (7,))


def quote_name(name: str) -> str:
    """Return `name` as a quoted identifier."""
    return '"' + name.replace('"', '""') + '"'


def format_name(name: str) -> str:
    """Return `name` as a query must spell it: quoted only if necessary."""
    is_bare = name.isidentifier() and not _is_reserved_word(name.lower())
    return name if is_bare else quote_name(name)


def quote_string(text: str) -> str:
    """Return `text` as a string literal."""
    return "'" + text.replace("'", "''") + "'"
