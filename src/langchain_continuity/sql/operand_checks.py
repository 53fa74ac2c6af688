"""Wraps each value that SQLite would convert to a number in a call that refuses other text.

SQLite converts text such as 'n/a' to 0 without an error. The check runs on the values, so it covers
aliases, subqueries, expressions and JSON paths as well as columns.
"""

import re
from collections.abc import Collection
from itertools import pairwise

from langchain_continuity.sql.functions import CHECK_NUMBER, CHECK_NUMBER_PREFIX
from langchain_continuity.sql.tokenizer import (
    Token,
    TokenType,
    quote_name,
    replace_tokens,
    tokenize,
)

_NUMERIC_OPERATORS = frozenset({"+", "-", "*", "/", "%", "&", "|", "~", "<<", ">>"})
_SIGNS = frozenset("+-~")
_TEXT_OPERATORS = frozenset({"||", "->", "->>"})
"""They have a higher precedence than `_NUMERIC_OPERATORS`, and a lower one than a sign."""
_NUMERIC_FUNCTIONS = frozenset(
    {"sum", "total", "avg", "median", "stddev", "abs", "round", "sign", "ceil", "ceiling", "floor"}
    | {"trunc", "mod", "pow", "power", "sqrt", "exp", "ln", "log", "log2", "log10"}
)
_FORMAT_FUNCTIONS = frozenset({"printf", "format"})
_FORMAT_ARGUMENT = re.compile(r"%[-+ #!,.0-9l]*([^-+ #!,.0-9l])")
_NUMERIC_CONVERSIONS = frozenset("diufeEgGxXo")
_NUMERIC_TYPE = re.compile(r"int|real|floa|doub|numeric|decimal")
_TEXT_TYPE = re.compile(r"char|clob|text|blob")
_RESERVED_TERMS = frozenset(
    {"(", "case", "cast", "exists", "null", "current_date", "current_time", "current_timestamp"}
)
_CALL_END = "/*checked*/)"


def add_operand_checks(sql: str, excluded_functions: Collection[str]) -> str:
    """Return the valid statement `sql` with a check around each numeric operand and argument.

    Args:
        sql: A statement that SQLite compiles.
        excluded_functions: The names of the functions that check their own arguments.
    """
    scanner = _OperandScanner(tokenize(sql), _NUMERIC_FUNCTIONS.difference(excluded_functions))
    scanner.scan_expressions(0)
    replacements: dict[Token, str] = {}
    for first, last, function_name in scanner.checks:
        text = replacements.get(first, sql[first.start : first.end])
        replacements[first] = _format_call_start(function_name) + text
        replacements[last] = replacements.get(last, sql[last.start : last.end]) + _CALL_END
    return replace_tokens(sql, replacements)


def remove_operand_checks(column_name: str) -> str:
    """Return `column_name`, which SQLite may have copied from an expression, as it was written."""
    for text in (*map(_format_call_start, (CHECK_NUMBER, CHECK_NUMBER_PREFIX)), _CALL_END):
        column_name = column_name.replace(text, "")
    return column_name


def _format_call_start(function_name: str) -> str:
    """The name is quoted because it may directly follow a keyword, as in `SELECT(a) * 2`."""
    return f"{quote_name(function_name)}("


class _OperandScanner:
    """Finds the token ranges that need a check.

    A term is a literal, a name, a call, a `CASE` or a parenthesis. An operand is one term, or
    several that are joined by `_TEXT_OPERATORS`. Each `scan_` method takes the index of the first
    token of what it scans.
    """

    def __init__(self, tokens: list[Token], numeric_functions: Collection[str]) -> None:
        self.checks: list[tuple[Token, Token, str]] = []
        """The first token, the last token and the function of each check, innermost first."""
        self._tokens = tokens
        self._numeric_functions = numeric_functions

    def scan_expressions(self, index: int, *, is_in_case: bool = False) -> list[int]:
        """Return the index of each top-level `,`, `AS` and `ORDER`, then of the closing token."""
        separator_indexes = []
        operand_stop = -1
        while index < len(self._tokens) and self._get_syntax(index) != ")":
            syntax = self._get_syntax(index)
            follows_operand = index == operand_stop
            if follows_operand and is_in_case and syntax == "end":
                break
            if follows_operand and syntax in ("not", "isnull", "notnull"):
                index = operand_stop = index + 1
            elif follows_operand and self._tokens[index].type is TokenType.NAME:
                index += 1  # An alias, or a keyword that can also name a column, such as `LIKE`.
            elif self._is_term_start(index):
                is_signed = self._get_syntax(index - 1) in _SIGNS and operand_stop != index - 1
                index = operand_stop = self._scan_operand(index, is_signed=is_signed)
            else:
                if syntax in (",", "as", "order"):
                    separator_indexes.append(index)
                index += 2 if syntax in ("order", "group") else 1
        return [*separator_indexes, index]

    def _get_syntax(self, index: int) -> str:
        return self._tokens[index].syntax if 0 <= index < len(self._tokens) else ""

    def _is_term_start(self, index: int) -> bool:
        token = self._tokens[index]
        return token.type is not TokenType.SYNTAX or token.value in _RESERVED_TERMS

    def _scan_operand(self, start: int, *, is_signed: bool) -> int:
        """Return the index after the operand, and add a check if it has a numeric operator."""
        stop = self._scan_term(start)
        while not is_signed and self._get_syntax(stop) in _TEXT_OPERATORS:
            if not self._is_term_start(stop + 1):
                return stop
            stop = self._scan_term(stop + 1)
        before = self._get_syntax(start - 1)
        is_right_operand = before in _NUMERIC_OPERATORS and not (is_signed and before == "+")
        if before != "in" and (is_right_operand or self._get_syntax(stop) in _NUMERIC_OPERATORS):
            self._add_check(start, stop)
        return stop

    def _scan_term(self, start: int) -> int:
        """Return the index after the term."""
        syntax = self._get_syntax(start)
        if syntax in ("(", "case"):
            stop = self.scan_expressions(start + 1, is_in_case=syntax == "case")[-1] + 1
        elif self._get_syntax(start + 1) == "(":
            stop = self._scan_call(start)
        else:
            stop = start + 1
        while self._get_syntax(stop) in (".", "collate", "filter", "over"):
            if self._get_syntax(stop + 1) == "(":
                stop = self.scan_expressions(stop + 2)[-1] + 1
            elif self._get_syntax(stop) in (".", "collate") or self._is_name(stop + 1):
                stop += 2
            else:
                break
        return stop

    def _is_name(self, index: int) -> bool:
        return index < len(self._tokens) and self._tokens[index].type is TokenType.NAME

    def _scan_call(self, start: int) -> int:
        """Return the index after the argument list, and add a check to each numeric argument."""
        name = self._tokens[start].value
        opening_index = start + 1
        if self._get_syntax(opening_index + 1) in ("distinct", "all"):
            opening_index += 1
        separator_indexes = self.scan_expressions(opening_index + 1)
        stop = separator_indexes[-1] + 1
        following = (self._get_syntax(stop), self._get_syntax(stop + 1))
        if following in (("as", "("), ("as", "not"), ("as", "materialized")):
            return stop  # The column names of a common table expression.
        arguments = []
        for left, right in pairwise([opening_index, *separator_indexes]):
            if self._get_syntax(left) == "order":
                break
            arguments.append((left + 1, right))
        if name == "cast":
            type_name = " ".join(token.value for token in self._tokens[slice(*arguments[1])])
            if _NUMERIC_TYPE.search(type_name):
                self._add_check(*arguments[0], CHECK_NUMBER_PREFIX)
            elif not _TEXT_TYPE.search(type_name):  # SQLite takes DATE, for example, as NUMERIC.
                self._add_check(*arguments[0])
        elif name in _FORMAT_FUNCTIONS:
            template = self._tokens[opening_index + 1].value.replace("%%", "")
            conversions = _FORMAT_ARGUMENT.findall(template.replace("*", "d%"))
            for conversion, argument in zip(conversions, arguments[1:], strict=False):
                if conversion in _NUMERIC_CONVERSIONS:
                    self._add_check(*argument)
        elif name in self._numeric_functions:
            for argument in arguments:
                self._add_check(*argument)
        return stop

    def _add_check(self, start: int, stop: int, function_name: str = CHECK_NUMBER) -> None:
        first = self._tokens[start]
        if stop > start + 1 or not (first.type is TokenType.NUMBER or first.syntax == "null"):
            self.checks.append((first, self._tokens[stop - 1], function_name))
