"""Converts text in any script to search terms, and measures the similarity of two terms."""

import re
import string
import unicodedata
from collections.abc import Sequence
from operator import eq
from threading import Lock

import Stemmer

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.text.languages import get_phrases

UNSPACED_CHAR_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
)
"""Scripts without spaces, or with agglutinated suffixes. They are matched by character bigrams."""

MAX_TERM_CHARS = 64
_QUERY_END_CHARS = 2_000

_UNSPACED_RUN = re.compile(f"([{UNSPACED_CHAR_RANGES}]+)")
_CAMEL_CASE_CAPITAL = re.compile(r"([A-Z])(?:(?<=[a-z][A-Z])|(?<=[A-Z]{2})(?=[a-z]{2}))")
_CAPITALS_WITH_SPACE = frozendict({letter: f" {letter}" for letter in string.ascii_uppercase})
_ASCII_PUNCTUATION_TO_SPACE = str.maketrans(dict.fromkeys(string.punctuation, " "))
_DIACRITICS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
_PUNCTUATION = re.compile(
    f"[{re.escape(string.punctuation)}\u00a0-\u00bf\u060c\u061f\u0964\u2000-\u2bff\u3000-\u303f"
    "\ufeff]"
)

_STOP_WORDS = frozenset(get_phrases("function_words"))
_STEMMERS = [Stemmer.Stemmer(language) for language in get_phrases("stemmer")]
_STEMMER_LOCK = Lock()  # a Snowball stemmer is stateful


def normalize_words(text: str) -> str:
    """Return `text` without case, diacritics or punctuation, and with spaces between its words."""
    parts = _CAMEL_CASE_CAPITAL.split(text)  # several times faster than `sub` with a template
    parts[1::2] = map(_CAPITALS_WITH_SPACE.__getitem__, parts[1::2])
    text = "".join(parts).casefold()
    if text.isascii():
        return text.translate(_ASCII_PUNCTUATION_TO_SPACE)
    text = _DIACRITICS.sub("", unicodedata.normalize("NFKD", text))
    text = unicodedata.normalize("NFC", text)
    return _PUNCTUATION.sub(" ", " ".join(_UNSPACED_RUN.split(text)))


def tokenize_texts(texts: Sequence[str]) -> list[list[str]]:
    """Return the normalized words of each of `texts`."""
    if not texts:
        return []
    # Many short texts are normalized several times faster as one string.
    joined = normalize_words("\n".join([text.replace("\n", " ") for text in texts]))
    return list(map(str.split, joined.split("\n")))


def is_unspaced(word: str) -> bool:
    """Return whether `word` starts with a character in `UNSPACED_CHAR_RANGES`."""
    return not word.isascii() and _UNSPACED_RUN.match(word) is not None


def truncate_middle(text: str) -> str:
    """Return the start and the end of a long `text`, where a message states its request."""
    if len(text) <= 2 * _QUERY_END_CHARS:
        return text
    return f"{text[:_QUERY_END_CHARS]} {text[-_QUERY_END_CHARS:]}"


def extract_terms(text: str) -> Sequence[str]:
    """Return the search terms of `text`, in order and without stop words."""
    terms: list[str] = []
    for word in normalize_words(text).split():
        if not word.isascii() and is_unspaced(word):
            terms += [word[i : i + 2] for i in range(max(len(word) - 1, 1))]
        elif word not in _STOP_WORDS:
            terms.append(word[:MAX_TERM_CHARS])
    return tuple(terms)


@memoize_by_text
def stem_word(word: str) -> tuple[str, ...]:
    """Return the stem of `word` in each language that has a stemmer."""
    with _STEMMER_LOCK:
        return tuple(stemmer.stemWord(word) for stemmer in _STEMMERS)


def extract_stems(text: str) -> set[str]:
    """Return a short stem for each term of `text`, to test whether two texts share a topic."""
    return {
        min(stem_word(term), key=len)[:6] if term.isalpha() else term
        for term in extract_terms(text)
    }


def count_common_prefix(*words: str) -> int:
    """Return the number of leading characters that all `words` share."""
    for index, characters in enumerate(zip(*words, strict=False)):
        if len(set(characters)) > 1:
            return index
    return min(map(len, words))


def compute_term_similarity(term: str, word: str) -> float:
    """Return 1 if `term` and `word` share a stem, less for a prefix or a compound, and else 0."""
    if term == word or any(map(eq, stem_word(term), stem_word(word), strict=True)):
        return 1.0
    prefix_length = count_common_prefix(term, word) if term[:4] == word[:4] else 0
    if prefix_length >= 4 and prefix_length >= min(6, len(term) - 1, len(word) - 1):
        return 0.6 * prefix_length / max(len(term), len(word))
    return 0.3 if len(term) >= 5 and term in word else 0.0


def fold_case_and_whitespace(text: str) -> str:
    """Return `text` case-folded, with each run of whitespace collapsed to one space."""
    return " ".join(text.casefold().split())


def contains_quote(text: str, quote: str) -> bool:
    """Return whether a non-blank `quote` occurs in `text`, ignoring case and whitespace."""
    if not quote.strip():
        return False
    return quote in text or fold_case_and_whitespace(quote) in fold_case_and_whitespace(text)
