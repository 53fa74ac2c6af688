"""Finds the values that each recorded response copied from its history.

This module evaluates the library, so it imports nothing from it: a metric that shared the
library's heuristics could not detect what those heuristics miss.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from langchain_core.messages import BaseMessage

type ValueKind = Literal["identifier", "line", "word", "figure"]
"""As in the output of `replay --json`. A `word` is a short phrase, and a `figure` is a number."""

type _IndexKey = str | tuple[str, ...]
"""A word, or a 4-gram of words."""

# All in characters.
_MIN_LINE_LENGTH = 20
_MIN_NUMBER_LENGTH = 3
_PHRASE_LENGTHS = range(3, 81)
_NUMBER_SCAN_LIMIT = 200
"""Numbers are extracted only from arguments that are shorter than this."""

_NOVEL_VALUE_PENALTY = 3
"""With this weight, a parameter's copy score is positive if over 3/4 of its values are copies."""

_IDENTIFIER_CANDIDATE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./@-]{2,}[A-Za-z0-9]")
_IDENTIFIER_CHARACTER = re.compile(r"[0-9_/@]")
_NUMBER = re.compile(r"(?<![\w.])[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?(?!\w)", re.ASCII)
_LINE_NUMBER = re.compile(r"^(?: *|\S+[:-])[0-9]+(?:[\t→|:]|-(?![0-9]))", re.MULTILINE)
# Scripts above U+0DFF have no spaces between words, so each of their characters is one word.
_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u0dff]+|[^\W_]")


class RequiredValue(NamedTuple):
    """A value that a response used and that an earlier message of the run contains."""

    kind: ValueKind
    value: str
    ref: str
    """The ref of the latest earlier message that contains `value`."""


class SearchableText:
    """The text and tool arguments of `messages`, without JSON escapes, extracted on first use."""

    def __init__(self, *messages: BaseMessage) -> None:
        self._messages = messages

    @cached_property
    def text(self) -> str:
        parts: list[str] = []
        for message in self._messages:
            parts.append(message.text)
            parts.extend(value for _, value in _extract_arguments(message))
        return "\n".join(parts)

    @cached_property
    def numbers(self) -> set[str]:
        return _extract_numbers(self.text)

    def has_value(self, required_value: RequiredValue) -> bool:
        """Return whether the messages contain `required_value`."""
        if required_value.kind == "figure":
            return required_value.value in self.numbers
        return required_value.value in self.text


def find_required_values(
    messages: Sequence[BaseMessage], prefix_text: str = ""
) -> list[list[RequiredValue]]:
    """Return the required values of each assistant message in `messages`.

    Args:
        messages: The messages of one run.
        prefix_text: The system prompt and the tool schemas. Every request contains them, so a
            value that occurs in `prefix_text` is not required from the history.
    """
    history = _HistoryIndex(
        value for message in messages for _, value in _extract_arguments(message)
    )
    candidates_by_response = []
    for message in messages:
        if message.type == "ai":
            candidates_by_response.append(list(history.find_candidates(message)))
        history.add_message(message)

    # The copy scores are final only after the last message, so filtering is a second pass.
    def filter_candidates(candidates: list[_Candidate]) -> list[RequiredValue]:
        required_values: dict[str, RequiredValue] = {}
        for kind, value, message_index, parameter_path in candidates:
            if message_index is None or value in prefix_text:
                continue
            if not parameter_path or history.copy_scores[parameter_path] > 0:
                ref = f"m{message_index + 1}"
                required_values.setdefault(value, RequiredValue(kind, value, ref))
        return list(required_values.values())

    return [filter_candidates(candidates) for candidates in candidates_by_response]


def extract_identifiers(text: str) -> list[str]:
    """Return the codes, dates, paths, addresses and symbol names in `text`."""
    candidates = _IDENTIFIER_CANDIDATE.findall(text.replace("\\n", " "))
    return list(filter(_IDENTIFIER_CHARACTER.search, candidates))


def _extract_numbers(text: str) -> set[str]:
    numbers = (number.replace(",", "") for number in _NUMBER.findall(text))
    return {number for number in numbers if len(number) >= _MIN_NUMBER_LENGTH}


def _split_words(text: str) -> list[str]:
    return _WORD.findall(text.replace("\\n", " "))


def _get_middle_ngram(words: Sequence[str]) -> tuple[str, ...]:
    """Return the middle 4-gram of `words`, or `()` if there are fewer than 6.

    It excludes the first and last word, which may be parts of longer words in the source text.
    """
    middle = len(words) // 2
    return tuple(words[middle - 2 : middle + 2]) if middle > 2 else ()


def _is_content_line(line: str) -> bool:
    """Return whether `line` is long enough to compare and is not a single identifier."""
    if len(line) < _MIN_LINE_LENGTH or not _WORD.search(line):
        return False
    return extract_identifiers(line) != [line.strip("./~")]


def _flatten_value(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten_value(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from _flatten_value(child, path)
    elif value is not None and not isinstance(value, bool):
        yield path, str(value)


def _extract_arguments(message: BaseMessage) -> list[tuple[str, str]]:
    """Return the path (`tool.parameter`) and the text of each scalar in the tool calls."""
    tool_calls = getattr(message, "tool_calls", ())
    return [*_flatten_value(call["args"], call["name"]) for call in tool_calls]


class _Candidate(NamedTuple):
    """A value in a response that may have been copied from the history."""

    kind: ValueKind
    value: str
    message_index: int | None
    """The index of the latest earlier message that contains `value`."""
    parameter_path: str = ""
    """If set, `value` is required only if this parameter's final copy score is positive."""


class _HistoryIndex:
    """An inverted index of the messages so far, so that no lookup scans the whole run.

    Args:
        argument_values: Every value that the run passes to a tool, including later calls.
    """

    def __init__(self, argument_values: Iterable[str]) -> None:
        lines = (*value.splitlines() for value in argument_values)
        ngrams = (_get_middle_ngram(_split_words(line)) for line in lines)
        self._indexed_ngrams = set[_IndexKey](filter(None, ngrams))
        """A line of frequent words has long postings for each word, but not for its 4-gram."""
        self._texts: list[str] = []
        self._postings: dict[_IndexKey, list[int]] = defaultdict(list)
        self._last_index_by_identifier: dict[str, int] = {}
        self._last_index_by_number: dict[str, int] = {}
        self._seen_arguments: set[tuple[str, str]] = set()
        self.copy_scores: Counter[str] = Counter()
        """By parameter path. Positive if the parameter's values are usually copies."""

    def add_message(self, message: BaseMessage) -> None:
        text = SearchableText(message).text
        message_index = len(self._texts)
        self._texts.append(text)
        words = _split_words(text)
        ngrams = zip(words, words[1:], words[2:], words[3:], strict=False)
        for key in self._indexed_ngrams.intersection(ngrams).union(words):
            self._postings[key].append(message_index)
        self._last_index_by_identifier |= dict.fromkeys(extract_identifiers(text), message_index)
        # The line numbers of a listing would make every number appear to have a source.
        numbers = _extract_numbers(_LINE_NUMBER.sub("", text))
        self._last_index_by_number |= dict.fromkeys(numbers, message_index)
        self._seen_arguments.update(_extract_arguments(message))

    def find_candidates(self, response: BaseMessage) -> Iterator[_Candidate]:
        """Yield the candidates in `response`, and update `copy_scores`."""
        yield from self._find_literals(response.text, include_numbers=True)
        for path, value in _extract_arguments(response):
            is_new = (path, value) not in self._seen_arguments
            if value.replace(".", "").isdigit():
                yield from self._find_numeric_argument(path, value, is_new)
                continue
            yield from self._find_literals(value, include_numbers=len(value) < _NUMBER_SCAN_LIMIT)
            is_phrase = len(value) in _PHRASE_LENGTHS and "\n" not in value
            if is_phrase and not extract_identifiers(value):
                yield _Candidate("word", value, self._find_latest_message(value))
            else:
                yield from self._find_lines(path, value, is_new)

    def _find_latest_message(self, text: str) -> int | None:
        """Return the index of the latest message that contains `text`, or `None`."""
        words = _split_words(text)
        keys: list[_IndexKey] = [*words]
        ngram = _get_middle_ngram(words)
        if ngram in self._indexed_ngrams:
            keys.append(ngram)
        postings = min((self._postings.get(key, []) for key in keys), key=len, default=[])
        return next((index for index in reversed(postings) if text in self._texts[index]), None)

    def _find_literals(self, text: str, *, include_numbers: bool) -> Iterator[_Candidate]:
        """Yield the known identifiers in `text`, and the numbers that are not part of one."""
        known_identifiers = self._last_index_by_identifier
        identifiers = [name for name in extract_identifiers(text) if name in known_identifiers]
        for identifier in identifiers:
            yield _Candidate("identifier", identifier, known_identifiers[identifier])
        if include_numbers:
            for number in sorted(_extract_numbers(text) - _extract_numbers(" ".join(identifiers))):
                yield _Candidate("figure", number, self._last_index_by_number.get(number))

    def _find_numeric_argument(self, path: str, value: str, is_new: bool) -> list[_Candidate]:
        # An amount is copied from an earlier message. A limit or an offset is chosen by the model
        # and may match an earlier number by chance, so the parameter's copy score decides.
        candidates = list(self._find_literals(value, include_numbers=True))
        if candidates and is_new:
            is_copy = any(candidate.message_index is not None for candidate in candidates)
            self._update_copy_score(path, is_copy)
        return [candidate._replace(parameter_path=path) for candidate in candidates]

    def _find_lines(self, path: str, value: str, is_new: bool) -> Iterator[_Candidate]:
        # An argument of any name is a copy if all its lines occur in earlier messages, as the old
        # text of an edit must. A repeated argument, such as the same command, is not evidence.
        lines = filter(_is_content_line, map(str.strip, value.splitlines()))
        source_indexes = {line: self._find_latest_message(line) for line in lines}
        is_copy = None not in source_indexes.values()
        if source_indexes and is_new:
            self._update_copy_score(path, is_copy)
        parameter_path = "" if is_copy and is_new else path
        for line, message_index in source_indexes.items():
            yield _Candidate("line", line, message_index, parameter_path)

    def _update_copy_score(self, path: str, is_copy: bool) -> None:
        self.copy_scores[path] += 1 if is_copy else -_NOVEL_VALUE_PENALTY
