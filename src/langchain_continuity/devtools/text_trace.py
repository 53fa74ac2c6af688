"""Traces a text through a run: which requests contained it, and why the others did not."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from langchain_continuity.devtools.explanations import format_literal
from langchain_continuity.devtools.page_data import encode_threads
from langchain_continuity.devtools.search_index import Appearance, Outcome, index_thread
from langchain_continuity.devtools.search_patterns import compile_query
from langchain_continuity.devtools.threads import Thread, group_reports_by_thread
from langchain_continuity.reports.report import ContextReport


class Span(NamedTuple):
    """Consecutive calls with the same search result. Calls are numbered from 1."""

    thread: str
    first: int
    last: int
    seen: bool
    """Whether the requests contained the text."""
    where: str
    """The message or section that contains the text, such as `m3 (user)` or `packet`."""
    why: str = ""
    """Why the requests did not contain the text."""
    keep: str = ""
    """How to retain the text."""
    code: str = ""
    """The code that `keep` refers to."""

    def __str__(self) -> str:
        calls = f"calls {self.first}-{self.last}"
        if self.first == self.last:
            calls = f"call {self.last}"
        if self.seen:
            return f"{self.thread}, {calls}: seen in {self.where}"
        heading = f"{self.thread}, {calls}: NOT seen, from {self.where}"
        return "\n    ".join(filter(None, [heading, self.why, self.keep, self.code]))


class Trace(list[Span]):
    """The spans of a search, in call order. `str` formats them for reading."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No recorded call or message holds this text."


def trace_text(reports: Iterable[ContextReport], text: str) -> Trace:
    """Return the spans of calls whose requests did and did not contain `text`.

    Args:
        reports: Reports that were made with `record_requests=True`.
        text: The query. Case, whitespace, thousands separators and JSON escapes are ignored. It
            matches part of a word only if no text has it as whole words.

    Raises:
        ValueError: `text` is blank or too long, or `reports` have no recorded requests.
    """
    pattern, whole_word_pattern = compile_query(text)
    threads = group_reports_by_thread(reports)
    if threads and all(report.request is None for thread in threads for report in thread.reports):
        raise ValueError("These reports hold no text. Pass record_requests=True to the stack.")
    encoded_threads, texts = encode_threads(threads)
    matches = {index for index, candidate in enumerate(texts) if pattern.search(candidate)}
    matches = {index for index in matches if whole_word_pattern.search(texts[index])} or matches
    trace = Trace()
    for thread, encoded in zip(threads, encoded_threads, strict=True):
        trace += _build_spans(thread, index_thread(thread, encoded, texts, matches), text)
    return trace


def _build_spans(thread: Thread, appearances: Sequence[Appearance], query: str) -> Iterator[Span]:
    """Yield one span for each run of calls on which the same outcome takes precedence."""
    outcomes: list[Outcome | None] = [None] * len(thread.reports)
    for _, first, last, outcome in appearances:
        outcomes[first - 1 : last] = [outcome] * (last - first + 1)
    last = 0
    for outcome, calls in groupby(outcomes):
        first = last + 1
        last += len(list(calls))
        if outcome:
            why, keep, code_parts = outcome.explanation
            code = format_literal(query).join(code_parts)
            yield Span(thread.name, first, last, outcome.seen, outcome.where, why, keep, code)
