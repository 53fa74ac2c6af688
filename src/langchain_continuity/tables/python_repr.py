"""Converts a Python repr to JSON. `ast.literal_eval` is too slow, and rejects dates."""

import ast
import re
import warnings

from langchain_continuity.text.serialization import dump_compact_json

_STRING = r"""'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+\""""
_ARGUMENTS = rf"""(?:[^()'"]++|{_STRING}|\([^()]*+\))*+"""
_SIMPLE_STRING = r"""'[^'"\\\n]*+'"""
# Most of a repr is JSON except for its quotes, and is matched in long runs.
_JSON_LIKE_RUN = (
    rf"{_SIMPLE_STRING}"
    rf"(?:[:{{}}\[\] ]++|{_SIMPLE_STRING}|-?[0-9][-+.0-9e]*+(?!:)|,(?!\s*+[\])}}]))*+"
)
# An unclosed quote is a token too, and aborts the conversion.
_TOKEN = re.compile(
    rf"""(?=[-'"(),\w])(?:({_JSON_LIKE_RUN})|[bu]?(?:{_STRING})|['"()]|,(?=\s*+[\])}}])"""
    rf"|(?<![\w.])(?:-?[0-9]++(?=:)|[A-Za-z_][\w.]*+(?:\({_ARGUMENTS}\))?))"
)
_FIXED_CONVERSIONS = frozendict(
    {
        **{word: word.lower() for word in ("True", "False", "true", "false", "null")},
        **dict.fromkeys(("None", "nan", "NaN", "NaT"), "null"),
        "(": "[",
        ")": "]",
        ",": "",  # only a trailing comma is a token
    }
)
_SINGLE_ARGUMENT_CALL = re.compile(r"""[\w.]+\('?([^'"(),\\]*)'?\)""")
_DATE_ARGUMENT = re.compile(r"(?<=[( ])[0-9]+(?=[,)])")
_ISO_PART_FORMATS = ("{}", "-{:0>2}", "-{:0>2}", "T{:0>2}", ":{:0>2}", ":{:0>2}", ".{:0>6}")


def convert_repr_to_json(text: str) -> str:
    """Return the Python repr `text` as JSON.

    Raises:
        ValueError: `text` has a token that cannot occur in a repr.
        SyntaxError: `text` has an invalid string literal.
    """
    conversions = dict(_FIXED_CONVERSIONS)

    def replace_token(match: re.Match[str]) -> str:
        token = match[0]
        if match.lastindex:  # a `_JSON_LIKE_RUN`
            return token.replace("'", '"')
        if token not in conversions:
            conversions[token] = _convert_token(token)
        return conversions[token]

    return _TOKEN.sub(replace_token, text)


def _convert_token(token: str) -> str:
    """Return a string literal, an integer key or a constructor call as a JSON string."""
    last_char = token[-1]
    if last_char in "'\"" and len(token) > 1:
        content = token[token.index(last_char) + 1 : -1]
        if "\\" not in content:
            return '"' + content.replace('"', '\\"') + '"'
        with warnings.catch_warnings(action="ignore"):  # an unknown escape is kept unchanged
            return dump_compact_json(str(ast.literal_eval(token)))
    if last_char != ")" and not token.lstrip("-").isdigit():
        raise ValueError("`token` is not a Python literal")
    if call := _SINGLE_ARGUMENT_CALL.fullmatch(token):  # a Decimal, a UUID or a NumPy scalar
        return f'"{call[1]}"'
    if token.startswith(("datetime.date(", "datetime.datetime(")):
        parts = zip(_ISO_PART_FORMATS, _DATE_ARGUMENT.findall(token), strict=False)
        token = "".join(part_format.format(part) for part_format, part in parts)
    return dump_compact_json(token)
