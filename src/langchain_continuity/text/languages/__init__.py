"""Loads the word lists from the TOML files in this directory, one file per language."""

import re
import tomllib
from importlib.resources import files

_FIRST_UNSPACED_CHAR = "\u0e00"
_LANGUAGES: list[dict[str, str]] = [
    tomllib.loads(file.read_text(encoding="utf-8"))
    for file in sorted(files(__package__).iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
]


def get_phrases(list_name: str) -> tuple[str, ...]:
    """Return the distinct entries of the comma-separated list `list_name` in all languages."""
    entries = [*language.get(list_name, "").split(",") for language in _LANGUAGES]
    phrases = (" ".join(entry.split()) for entry in entries)
    return tuple(dict.fromkeys(filter(None, phrases)))


def build_phrase_pattern(list_name: str) -> str:
    """Return a regex for the entries of `list_name`, as whole words in scripts with spaces."""
    return "|".join(
        rf"\b{phrase}\b" if max(phrase) < _FIRST_UNSPACED_CHAR else phrase
        for phrase in map(re.escape, get_phrases(list_name))
    )
