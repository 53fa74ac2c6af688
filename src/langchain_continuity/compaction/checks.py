"""The checks of a summary's claim that code can make. Each returns why it fails, or `None`.

They compare values and sources, not meaning, which `verification.py` leaves to the model.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from langchain_continuity.compaction.dialogue import USER_ROLES
from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.formatting import describe_replaced_values
from langchain_continuity.text.identifiers import contains_value, find_identifiers_and_numbers
from langchain_continuity.text.languages import build_phrase_pattern, get_phrases
from langchain_continuity.text.terms import extract_stems, normalize_words

_QUOTE = re.compile(r'(?<![\w"])"([^"]+)"|“([^”]+)”|「([^」]+)」|`([^`]+)`')
_ELLIPSIS = re.compile(r"…|\.{3}")
_ESCAPE_SEQUENCE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")
_NUMBER = re.compile(r"[0-9]+(?:[,'’\u00a0\u202f][0-9]{3}(?![0-9]))*(?:\.[0-9]+)?")
_GROUP_SEPARATOR = re.compile(r"[^0-9.]")
_QUANTITY = re.compile(r"[0-9][0-9.,'’\u00a0\u202f]*(?:[a-z]{1,4}|[AP]M|[KMGT]i?B?)?")
"""A number with an optional unit or ordinal suffix, which a paraphrase may format differently."""
_COMPOUND_SEPARATOR = re.compile(r"[/-]")
_IDENTIFIER_PART = re.compile(r"[0-9_@]|\w\.\w\w")
_USER_CLAUSE = re.compile(
    rf"(?:\w{{1,3}} )?(?:{build_phrase_pattern('the_user')})(?!['’]s|的)(?:[^.;。；]|\.\w)*",
    re.IGNORECASE,
)
"""A first clause whose subject is the user."""


class Source(NamedTuple):
    """A message that a claim cites. The text of a tool result starts with its call."""

    ref: str
    role: str
    text: str


class Claim(NamedTuple):
    """One statement of a summary, with the heading that it is under and its sources."""

    section: str
    text: str
    sources: Sequence[Source]


Check = Callable[[Claim], str | None]


def check_values(claim: Claim) -> str | None:
    """Reject a claim with an identifier, a number or a quote that its sources lack."""
    source_text = _join_sources(claim.sources)
    if value := _find_missing_value(claim.text, source_text):
        return f"{value} is not in its sources"
    quotes = ["".join(groups) for groups in _QUOTE.findall(claim.text)]
    source_letters = _extract_letters(source_text) if quotes else ""
    for fragment in (*_ELLIPSIS.split(quote) for quote in quotes):
        if _extract_letters(fragment) not in source_letters:
            return "its quote is not in its sources"
    return None


def check_attribution(claim: Claim) -> str | None:
    """Reject a claim about the user that is supported only by a tool's text."""
    clause = _USER_CLAUSE.match(claim.text)
    dialogue = [source for source in claim.sources if source.role != "tool"]
    if clause is None or len(dialogue) == len(claim.sources):
        return None
    cites_user = any(source.role in USER_ROLES for source in dialogue)
    if not cites_user or _find_missing_value(clause[0], _join_sources(dialogue)):
        return "it attributes a tool's text to the user"
    return None


def find_fact_conflict(text: str, states: Iterable[FactState]) -> str | None:
    """Return why the claim `text` conflicts with a declared fact or task, or `None`.

    Code cannot tell what a claim says about a pending task, so no claim may name one. The task's
    own line gives its status.
    """
    for state in states:
        if warnings := describe_replaced_values(text, [state]):
            return warnings[0]
        if state.status == "pending" and set() < extract_stems(state.key) <= extract_stems(text):
            return f"{state.key!r} is still pending"
    return None


def _join_sources(sources: Iterable[Source]) -> str:
    """Return the text of `sources` as it is, and again with its JSON escapes decoded."""
    text = "\n".join(f"{source.ref} {source.text}" for source in sources)
    if "\\" not in text:
        return text
    decoded = _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return f"{text}\n{decoded}"


def _extract_letters(text: str) -> str:
    """Return `text` without case, punctuation, markup or whitespace."""
    return "".join(normalize_words(text).split())


def _find_missing_value(text: str, source_text: str) -> str | None:
    """Return the first identifier or number in `text` that `source_text` lacks, or `None`."""
    folded_source = source_text.casefold()
    source_numbers: set[str] | None = None
    for token in find_identifiers_and_numbers(text):
        if contains_value(folded_source, token.casefold()):
            continue
        if source_numbers is None:
            source_numbers = {*_iter_numbers(source_text), *_iter_number_words(folded_source)}
        # A compound such as "3-day" or "read/write" is checked part by part.
        for part in _COMPOUND_SEPARATOR.split(token):
            if _QUANTITY.fullmatch(part):
                is_present = source_numbers.issuperset(_iter_numbers(part))
            else:
                is_present = not _IDENTIFIER_PART.search(part)
            if not is_present and not contains_value(folded_source, part.casefold()):
                return token
        if _is_code(token):
            return token
    return None


def _is_code(token: str) -> bool:
    """Return whether `token` is a path, a date or a code, whose parts must not be recombined."""
    parts = _COMPOUND_SEPARATOR.split(token)
    has_code_prefix = parts[0].isupper() and parts[0].isalpha() and parts[-1].isdigit()
    is_date = len(parts) == 3 and all(map(str.isdigit, parts)) and len(parts[0]) == 4
    return token.startswith(("/", "http")) or has_code_prefix or is_date


def _iter_numbers(text: str) -> Iterator[str]:
    """Yield each number in `text`, without group separators and insignificant zeros."""
    for number in _NUMBER.findall(text):
        integer, _, fraction = _GROUP_SEPARATOR.sub("", number).partition(".")
        yield f"{integer.lstrip('0')}.{fraction.rstrip('0')}"


def _iter_number_words(folded_text: str) -> Iterator[str]:
    """Yield the value of each spelled-out number in `folded_text`, as `_iter_numbers` would."""
    for entry in get_phrases("number_words"):
        value, *words = entry.split()
        if any(contains_value(folded_text, word) for word in words):
            yield from _iter_numbers(value)


BUILTIN_CHECKS: tuple[Check, ...] = (check_values, check_attribution)
