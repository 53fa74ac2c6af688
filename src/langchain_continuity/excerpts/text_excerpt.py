"""Selects the relevant lines of a log, source file, diff or prose text, within a token budget."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count, islice, repeat

from langchain_continuity.excerpts.document import MAX_QUERY_CHARS, Document, HtmlDocument
from langchain_continuity.excerpts.line_ranges import PassageSelection
from langchain_continuity.search.bm25 import (
    compute_term_weights,
    interleave_rankings,
    select_top_indexes,
)
from langchain_continuity.text.exception_clauses import find_exception_clauses
from langchain_continuity.text.identifiers import (
    FieldValue,
    extract_field_values,
    format_field_values,
)
from langchain_continuity.text.languages import build_phrase_pattern, get_phrases
from langchain_continuity.text.terms import extract_terms
from langchain_continuity.text.token_budget import TokenBudget

_ERROR_LINE = re.compile(
    rf"(?i:{build_phrase_pattern('troubles')})"
    r"|[a-z](?:Error|Exception):|\bFAIL\b|^Traceback|^E {2,}",
    re.MULTILINE,
)
_ERROR_PREFILTER = re.compile("|".join((*get_phrases("troubles"), "fail|exception|traceback|e  ")))
_LOG_LINE = re.compile(
    r"[0-9]{2}:[0-9]{2}:[0-9]{2}|\b(?:INFO|DEBUG|WARN|WARNING|ERROR|PASSED|FAILED|ok)\b"
    r"|^\s*(?:File \"|at )|^[=_-]{5}"
)
# A definition, a Markdown heading, or the header of a file or hunk in a diff.
_OUTLINE_LINE = re.compile(
    r"^[\s\d]*+(?:(?:export |pub |async |public |static )*(?:def|class|function|func|fn|struct"
    r"|interface) \w)|^(?: *\d+\s)?#{1,4} \w|^diff --git |^@@ |^\+\+\+ "
)
_HEX_DIGITS = b"0123456789abcdef"
_OMITTED_VALUES_LABEL = "In the parts left out:"
_OMITTED_VALUES_FRACTION = 0.55
_MAX_SCANNED_PASSAGES = 3_000
_MAX_DIFF_PREAMBLE_PASSAGES = 100
_MAX_RARE_TERMS = 12
_MAX_RARE_TERM_MATCHES = 30
_MAX_PRIORITY_ITEMS = 30
# The passages before and after a match. An edit needs the surrounding code, not only one line.
_LINE_CONTEXT = (1, 2)
_FUNCTION_CONTEXT = (10, 25)
_CLASS_CONTEXT = (40, 120)


def is_error_line(line: str) -> bool:
    """Return whether `line` reports an error, a failure or a traceback."""
    return bool(_ERROR_PREFILTER.search(line.lower()) and _ERROR_LINE.search(line))


def find_matching_passages(document: Document, queries: Sequence[str]) -> list[int]:
    """Return the indexes of the passages of `document` that match `queries`.

    The best BM25 match is first, followed by the passages with an exact rare term, and the rest.
    """
    ranker = document.ranker
    # In a long request, the topic is the term that is repeated most.
    term_counts = Counter([*extract_terms(query[:MAX_QUERY_CHARS]) for query in queries])
    weights = {
        term: weight * math.sqrt(term_counts[term] or 1)
        for term, weight in compute_term_weights(queries).items()
    }
    scores = ranker.score_texts(weights) + document.score_verbatim_matches(queries)
    ranking = select_top_indexes(scores, 200, min_score=scores.max(initial=0) * 0.3)

    # One ranking per rare term, so that the many matches of a common term do not displace them.
    term_rankings = []
    rarest_terms = sorted(weights, key=lambda term: -weights[term] * ranker.get_idf(term))
    for term in rarest_terms[:_MAX_RARE_TERMS]:
        indexes = ranker.find_matching_indexes(term)
        if len(indexes) <= _MAX_RARE_TERM_MATCHES:
            exact = (i for i in indexes.tolist() if term in extract_terms(document.passages[i]))
            term_rankings.append(sorted(exact, key=lambda index: -scores[index]))

    if isinstance(document, HtmlDocument):
        url_weights = {
            term: weight
            for term, weight in weights.items()
            if not len(ranker.find_matching_indexes(term)) and term in document.text
        }
        if url_weights:
            url_scores = document.url_ranker.score_texts(url_weights)
            ranking += select_top_indexes(url_scores, _MAX_RARE_TERM_MATCHES)
    return list(dict.fromkeys([*ranking[:1], *interleave_rankings(*term_rankings), *ranking]))


def render_text_matches(selection: PassageSelection, matches: Sequence[int]) -> list[str]:
    """Add `matches` and the context of the best ones to `selection`, and return its lines."""
    passages = selection.document.passages
    matches = matches[:20]
    indexes = [
        *matches[:4],
        *_add_context(matches[:1], *_LINE_CONTEXT),
        *matches,
        *_add_context(matches[:3], 2, 4),
    ]
    for index in _rank_definitions_first(passages, matches)[:1]:
        preceding_passages = passages[max(index - _FUNCTION_CONTEXT[1], 0) : index + 1]
        if any(map(_OUTLINE_LINE.match, preceding_passages)):
            indexes += _add_context([index], *_FUNCTION_CONTEXT)
    unique_indexes = dict.fromkeys(_add_file_headers(_find_file_headers(passages), indexes))
    candidates = ((index, "") for index in unique_indexes if 0 <= index < len(passages))
    list(selection.select_passages(candidates))
    return selection.render_lines()


class _OverviewBuilder:
    """Adds passages to `selection`, collapsing the repeated lines of a log.

    Two passages count as repeats if they have the same template: the text without hex digits.
    """

    def __init__(self, selection: PassageSelection) -> None:
        passages = selection.document.passages
        self._selection = selection
        self._templates = "\n".join(passages).encode().translate(None, _HEX_DIGITS).split(b"\n")
        self._template_counts = Counter(self._templates)
        self._selected_templates: set[bytes] = set()
        self._passage_count = len(passages)
        self.file_headers = _find_file_headers(passages)

        sample = passages[:: len(passages) // 100 + 1]
        has_log_lines = sum(bool(_LOG_LINE.search(line)) for line in sample) > len(sample) / 4
        is_repetitive = len(self._template_counts) < len(passages) / 3
        self.is_log = not self.file_headers and (has_log_lines or is_repetitive)

        # In reverse order, so that the lowest index of each template is the one that remains.
        pairs = zip(reversed(self._templates), reversed(range(len(passages))), strict=False)
        self.first_occurrences = sorted(dict(pairs).values())
        """The index of the first passage with each template."""

    def get_repeat_count(self, index: int) -> int:
        """Return the number of passages with the same template as the one at `index`."""
        return self._template_counts[self._templates[index]]

    def add_passages(
        self, indexes: Iterable[int], fraction: float, *, skip_repeats: bool = False
    ) -> None:
        """Select the passages at `indexes` that fit, up to `fraction` of the total budget.

        With `skip_repeats`, a log line is skipped if its template has already been selected.
        """
        candidates = self._iter_candidates(indexes, skip_repeats=skip_repeats and self.is_log)
        for index in self._selection.select_passages(candidates, fraction):
            self._selected_templates.add(self._templates[index])

    def _iter_candidates(
        self, indexes: Iterable[int], *, skip_repeats: bool
    ) -> Iterator[tuple[int, str]]:
        for index in _add_file_headers(self.file_headers, indexes):
            if not 0 <= index < self._passage_count:
                continue
            is_repeat = self._templates[index] in self._selected_templates
            if is_repeat and skip_repeats:
                continue
            repeat_count = self.get_repeat_count(index) if self.is_log and not is_repeat else 1
            yield index, f" (×{repeat_count:,} alike)" if repeat_count > 1 else ""


def render_text_overview(selection: PassageSelection, matches: Sequence[int]) -> list[str]:
    """Fill `selection` with an overview of its document, and return the lines.

    Each step adds one category of passages, up to a fraction of the budget. `matches` are the
    indexes of the matching passages, best first.
    """
    document = selection.document
    passages = document.passages
    last_index = len(passages) - 1
    builder = _OverviewBuilder(selection)
    is_log = builder.is_log
    first_occurrences = builder.first_occurrences
    outline = builder.file_headers[:_MAX_SCANNED_PASSAGES] or [
        i for i in first_occurrences[:_MAX_SCANNED_PASSAGES] if _OUTLINE_LINE.match(passages[i])
    ]

    builder.add_passages([*matches[:1], last_index, 0], 1)
    builder.add_passages(matches[1:4], 0.4)
    builder.add_passages(_find_neighbors_on_same_line(document, matches[:4]), 0.4)
    if is_log or not outline:  # in source code, "error" is an ordinary word
        all_errors = (index for index in first_occurrences if is_error_line(passages[index]))
        errors = list(islice(all_errors, _MAX_SCANNED_PASSAGES))
        first_and_last = chain(errors[:3], reversed(errors))
        builder.add_passages(first_and_last, 0.35 if is_log else 0.1, skip_repeats=True)
        if is_log:
            builder.add_passages(_add_context(errors[:3], *_LINE_CONTEXT), 0.1, skip_repeats=True)
    builder.add_passages(_find_exception_passages(passages), 0.2)
    builder.add_passages(range(last_index, -1, -1)[:20], 0.15 if is_log else 0.03)
    builder.add_passages(_add_context(matches[:3], *_LINE_CONTEXT), 0.15)
    code_matches = _rank_definitions_first(passages, matches) if outline else []
    builder.add_passages(_add_context(code_matches, *_FUNCTION_CONTEXT), 0.25)

    if is_log:
        most_repeated = sorted(first_occurrences, key=builder.get_repeat_count, reverse=True)
        least_repeated = sorted(first_occurrences, key=builder.get_repeat_count)
        builder.add_passages(most_repeated[:5], 0.15, skip_repeats=True)
        builder.add_passages(least_repeated, 1, skip_repeats=True)
        return selection.render_lines()

    builder.add_passages(outline, 0.25)
    builder.add_passages(matches, 0.15)
    token_budget = selection.token_budget
    values_tokens = _OMITTED_VALUES_FRACTION * token_budget.total_tokens
    with token_budget.allocate_child(values_tokens) as values_budget:
        selected_text = "\n".join(passages[index] for index in selection.annotations)
        priority_indexes = [*matches[:_MAX_PRIORITY_ITEMS], *outline, *matches]
        value_lines = _render_omitted_values(
            passages, priority_indexes, selected_text, values_budget
        )
    builder.add_passages(_add_context(code_matches, *_CLASS_CONTEXT), 0.2)
    builder.add_passages(_add_context(matches, *_LINE_CONTEXT), 0.3)
    builder.add_passages(range(last_index), 1)
    return selection.render_lines() + value_lines


def _add_context(indexes: Iterable[int], before_count: int, after_count: int) -> Iterator[int]:
    """Yield each of `indexes`, then the indexes after and before it, nearest first."""
    for index in indexes:
        yield from range(index, index + after_count + 1)
        yield from range(index - 1, index - before_count - 1, -1)


def _find_neighbors_on_same_line(document: Document, indexes: Iterable[int]) -> Iterator[int]:
    """Yield the passages adjacent to each of `indexes` within the same long line."""
    line_numbers = document.line_numbers
    for index in indexes:
        for neighbor in (index + 1, index - 1):
            if 0 <= neighbor < len(line_numbers) and line_numbers[neighbor] == line_numbers[index]:
                yield neighbor


def _rank_definitions_first(passages: Sequence[str], matches: Sequence[int]) -> list[int]:
    """Return the best `matches`, with the definition of a name before its uses."""
    return sorted(matches[:4], key=lambda index: not _OUTLINE_LINE.match(passages[index]))


def _find_file_headers(passages: Sequence[str]) -> list[int]:
    """Return the index of the line that names each file, if `passages` are a diff.

    A log that only quotes a diff further down is not one.
    """
    if not any(line.startswith("+++ ") for line in passages[:_MAX_DIFF_PREAMBLE_PASSAGES]):
        return []
    headers = []
    for index in compress(count(), map(str.startswith, passages, repeat("+++ "))):
        if index > 0 and passages[index - 1].startswith("--- "):
            is_deleted = passages[index].startswith("+++ /dev/null")
            headers.append(index - 1 if is_deleted else index)
    return headers


def _add_file_headers(file_headers: Sequence[int], indexes: Iterable[int]) -> Iterator[int]:
    """Yield each of `indexes` after its file's header, so it is not attributed to another file."""
    for index in indexes:
        if preceding_count := bisect_right(file_headers, index):
            yield file_headers[preceding_count - 1]
        yield index


def _find_exception_passages(passages: Sequence[str]) -> Iterator[int]:
    """Yield the indexes of the `passages` that contain part of an exception clause."""
    text = "\n".join(passages)
    for start, end in find_exception_clauses(text):
        first_index = text.count("\n", 0, start)
        yield from range(first_index, first_index + text.count("\n", start, end) + 1)


def _render_omitted_values(
    passages: Sequence[str],
    priority_indexes: Sequence[int],
    selected_text: str,
    token_budget: TokenBudget,
) -> list[str]:
    """Return a line with the identifiers in `passages` that are not in `selected_text`.

    The most frequent come first, and those in the passages at `priority_indexes` count extra.
    """
    priority_text = "\n".join(passages[index] for index in priority_indexes)
    priority_values = list(extract_field_values(priority_text))
    values = [*priority_values, *extract_field_values("\n".join(passages[:_MAX_SCANNED_PASSAGES]))]
    counts = Counter(value.text for value in values)
    for value in priority_values[:_MAX_PRIORITY_ITEMS]:
        counts[value.text] += 2
    omitted_texts = [text for text in counts if text not in selected_text]
    omitted_texts.sort(key=lambda text: -counts[text] / (20 + len(text)))
    if not (omitted_texts and token_budget.try_consume(_OMITTED_VALUES_LABEL)):
        return []

    first_value_by_text = {value.text: value for value in reversed(values)}
    selected_values: list[FieldValue] = []
    selected_fields = set()
    for text in omitted_texts:
        value = first_value_by_text[text]
        added_text = f", {text}" if value.field in selected_fields else f"; {value.field}={text}"
        if not token_budget.try_consume(added_text, overhead_tokens=0):
            break
        selected_values.append(value)
        selected_fields.add(value.field)
    if not selected_values:
        return []
    return [f"{_OMITTED_VALUES_LABEL} {format_field_values(selected_values)}"]
