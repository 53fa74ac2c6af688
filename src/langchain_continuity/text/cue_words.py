"""Splits text into sentences and finds cue words, which hint at a sentence's function.

Cues may rank or reject a sentence. They never label one.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.text.languages import get_phrases
from langchain_continuity.text.terms import is_unspaced, normalize_words

# Each is the name of a list in the language files.
_CUE_KINDS = (
    "standing",
    "demand",
    "restriction",
    "generality",
    "condition",
    "preference",
    "change",
    "pending",
    "negation",
    "modality",
    "pointer",
    "passing",
    "the_user",
    "you",
    "me",
)
QUALIFIER_CUES = frozenset(("negation", "condition", "modality", "pending"))
"""A sentence with one of these cues is not an unconditional assertion."""

# A period after a short number or an initial, or before a lowercase letter, ends no sentence.
_SENTENCE = re.compile(
    r"\S(?:[^.!?。！？؟।\n]++|(?<=\b[^\W_])\.|(?<=\b[0-9]{2})\.|(?<=\b[DMS]r)\.|\.(?= [a-zß-ÿа-я])"
    r"|[.!?]++(?![\"'”’)]*+(?:\s|$)))*+(?:[.!?。！？؟।]++[\"'”’)]*+)?"
)

type _Cue = tuple[str, str]
"""A phrase and its cue kind."""


def _index_cues() -> tuple[dict[str, list[_Cue]], list[_Cue]]:
    """Return the cues of spaced scripts by their first word, and the cues of unspaced scripts."""
    cues_by_first_word: dict[str, list[_Cue]] = defaultdict(list)
    unspaced_cues: list[_Cue] = []
    for kind in _CUE_KINDS:
        for phrase in get_phrases(kind):
            if is_unspaced(phrase):
                unspaced_cues.append((phrase, kind))
            else:
                words = normalize_words(phrase).split()
                cues_by_first_word[words[0]].append((f" {' '.join(words)} ", kind))
    return cues_by_first_word, unspaced_cues


_CUES_BY_FIRST_WORD, _UNSPACED_CUES = _index_cues()
_FIRST_WORDS = frozenset(_CUES_BY_FIRST_WORD)


def find_cues(sentence: str) -> set[str]:
    """Return the cue kinds that occur in `sentence`."""
    return find_cues_in_words(normalize_words(sentence).split())


def find_cues_in_words(words: Sequence[str]) -> set[str]:
    """Return the cue kinds that occur in `words`, the normalized words of one sentence."""
    sentence = f" {' '.join(words)} "
    kinds = {
        kind
        for word in _FIRST_WORDS.intersection(words)
        for phrase, kind in _CUES_BY_FIRST_WORD[word]
        if phrase in sentence
    }
    if not sentence.isascii():
        kinds.update(kind for phrase, kind in _UNSPACED_CUES if phrase in sentence)
    return kinds


def find_sentence_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end offset of each sentence in `text`. A line break ends a sentence."""
    return [match.span() for match in _SENTENCE.finditer(text)]


def is_question(text: str) -> bool:
    """Return whether `text` ends in a question mark, ignoring closing quotes and emphasis."""
    return text.rstrip("\"'”’)* \n").endswith(("?", "？", "؟"))


@memoize_by_text
def has_first_person_statement(text: str) -> bool:
    """Return whether `text` has a sentence in the first person that is not a question."""
    sentences = (text[start:end] for start, end in find_sentence_spans(text))
    return any(not is_question(sentence) and "me" in find_cues(sentence) for sentence in sentences)
