"""Finds the exception clauses of a document, which summaries of a policy tend to omit."""

import re
from collections.abc import Iterator

from langchain_continuity.text.cue_words import find_cues, find_sentence_spans
from langchain_continuity.text.languages import get_phrases

EXCEPTION_PHRASES = get_phrases("exceptions")
_CONTRAST_PHRASES = get_phrases("contrasts")
EXCEPTION_PREFILTER = re.compile("|".join((*EXCEPTION_PHRASES, *_CONTRAST_PHRASES, r"\\u")))
"""Matches any lowercase text that may contain a clause, even one in JSON's Unicode escapes."""

_CODE_FRAGMENT = re.compile(
    r"[{}=<>\\]|\w\(|\w(?:Error|Exception)\b|\bexcept\s*(?::|[A-Z]\w+(?::| as))|exceptional"
    r"|[a-z] exceptions?\b(?!:| (?:is|are|to|for|of|appl))"
    r"|[0-9]{2}:[0-9]{2}:[0-9]{2}|[._]exceptions?\b|\w_\w|\($|^[\s\d→|]*+(?:#|//|/?\*\*?\s|import )"
)
_CODE_LINE = re.compile(
    r"[{}(\[]\s*$|\w\(.*\)[:;]?\s*$|\w (?:=|:=|=>|->) \S|^\W*\d*\W*(?:from \S+ )?import \S"
)
# A line break inside a sentence is only line wrapping.
_SOFT_LINE_BREAK = re.compile(r"(?<=[^\s.:!?。])\n(?=[ \t]*[a-zà-ÿ])")

_MAX_CLAUSES = 12
_MAX_MATCHES_PER_PHRASE = 40
_CONTEXT_CHARS = 400
_CODE_SAMPLE_CHARS = 20_000
_SENTENCE_OPENING_CHARS = 25
"""A phrase this close to the start of its sentence qualifies the previous sentence."""


def find_exception_clauses(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each exception clause in `text`.

    A span includes the previous sentence if the clause only qualifies that sentence.
    """
    matches = _find_phrase_matches(text)
    if not matches or is_source_code(text):
        return
    spans: list[tuple[int, int]] = []
    for offset, is_exception_phrase in matches:
        if len(spans) == _MAX_CLAUSES:
            return
        if any(start <= offset < end for start, end in spans):
            continue
        if span := _find_clause_span(text, offset, requires_modality=not is_exception_phrase):
            spans.append(span)
            yield span


def has_exception_clause(text: str) -> bool:
    return bool(EXCEPTION_PREFILTER.search(text.lower()) and any(find_exception_clauses(text)))


def _find_phrase_matches(text: str) -> list[tuple[int, bool]]:
    """Return `(offset, is_exception_phrase)` for each match, with contrast phrases last."""
    lowercase = text.replace("İ", "I").lower()  # the only letter whose lowercase form is longer
    matches = []
    for phrase in EXCEPTION_PHRASES + _CONTRAST_PHRASES:
        if text.isascii() and not phrase.isascii():
            continue
        offset = -1
        for _ in range(_MAX_MATCHES_PER_PHRASE):
            offset = lowercase.find(phrase, offset + 1)
            if offset < 0:
                break
            matches.append((offset, phrase in EXCEPTION_PHRASES))
    return sorted(matches, key=lambda match: (not match[1], match[0]))


def is_source_code(text: str) -> bool:
    lines = [line for line in text[:_CODE_SAMPLE_CHARS].splitlines() if line.strip()]
    code_line_count = sum(bool(_CODE_LINE.search(line)) for line in lines)
    return code_line_count > len(lines) / 5


def _find_clause_span(text: str, offset: int, *, requires_modality: bool) -> tuple[int, int] | None:
    """Return the span of the clause around the phrase at `offset`, or None if it is no clause."""
    window_start = max(offset - _CONTEXT_CHARS, 0)
    window = _SOFT_LINE_BREAK.sub(" ", text[window_start : offset + _CONTEXT_CHARS])
    phrase_offset = offset - window_start
    spans = find_sentence_spans(window)
    index = next((i for i, (_, end) in enumerate(spans) if end > phrase_offset), None)
    if index is None:
        return None

    start, end = spans[index]
    if window[start:end].endswith((":", "：")):  # a heading: the clauses are the items below it
        end = spans[min(index + 3, len(spans) - 1)][1]
    sentence = window[start:end]
    is_prose = sentence.count(" ") >= 4 or not sentence.isascii()
    if not is_prose or _CODE_FRAGMENT.search(sentence):
        return None
    if requires_modality and "modality" not in find_cues(sentence):
        return None

    if index > 0 and phrase_offset - start < _SENTENCE_OPENING_CHARS:
        previous_start, previous_end = spans[index - 1]
        if not _CODE_FRAGMENT.search(window[previous_start:previous_end]):
            start = previous_start
    return window_start + start, window_start + end
