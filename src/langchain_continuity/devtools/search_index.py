"""Precomputes the result of every search: for each text of a thread, its outcome on each call.

The page is a static file that cannot run Python. With this index, a search there and one by
`Inspector.search` are the same lookup: each call gets the outcome of the last `Appearance` that
covers it and whose text matches the query.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import chain, starmap, zip_longest
from typing import NamedTuple

from langchain_continuity.devtools.explanations import (
    EXTERNAL_CHANGE,
    UNSENT_ANSWER,
    Explanation,
    OmittedMessage,
    RemedyAdvisor,
    explain_error,
    explain_withheld_tool,
)
from langchain_continuity.devtools.page_data import JsonObject, OmittedRow, OriginalRow, RequestRow
from langchain_continuity.devtools.threads import Thread


class Outcome(NamedTuple):
    """The result of a search on one call."""

    seen: bool
    where: str
    explanation: Explanation = Explanation()


class Appearance(NamedTuple):
    """The outcome of a text on the calls `first` to `last`, which are numbered from 1."""

    text_index: int | None
    """`None` matches every query."""
    first: int
    last: int
    outcome: Outcome | None
    """`None` excludes the calls from the result."""


class _Interval(NamedTuple):
    """Consecutive calls that reference a row, not counting calls that have no answer."""

    row_index: int
    first: int
    last: int


def index_thread(
    thread: Thread, encoded: JsonObject, texts: Sequence[str], text_indexes: Container[int]
) -> list[Appearance]:
    """Return the appearances in one thread, in ascending order of precedence.

    Args:
        thread: The reports.
        encoded: The thread's entry in the result of `encode_threads`.
        texts: The `texts` of that result.
        text_indexes: The texts to index.
    """
    if not any("request" in call for call in encoded["calls"]):
        return []
    appearances = _ThreadIndexer(thread, encoded, texts, text_indexes).iter_appearances()
    return [
        appearance
        for appearance in appearances
        if appearance.text_index is None or appearance.text_index in text_indexes
    ]


def _format_location(row: RequestRow | OriginalRow) -> str:
    if isinstance(row, RequestRow) and not row.ref:
        return row.section
    return f"{row.ref} ({row.speaker})"


def _get_row_indexes(call: JsonObject, pool_name: str) -> Iterator[int]:
    return chain.from_iterable(starmap(range, call.get(pool_name, ())))


class _ThreadIndexer:
    def __init__(
        self,
        thread: Thread,
        encoded: JsonObject,
        texts: Sequence[str],
        text_indexes: Container[int],
    ) -> None:
        self._reports = thread.reports
        self._calls: list[JsonObject] = encoded["calls"]
        self._pools = encoded["pools"]
        self._texts = texts
        self._text_indexes = text_indexes
        self._advisor = RemedyAdvisor(thread)
        self._answered_calls = {
            number: call
            for number, call in enumerate(self._calls, 1)
            if "request" in call and "error" not in call
        }
        self._sent = self._find_intervals("request")
        self._offered = self._find_intervals("tools")
        self._stored = self._find_intervals("originals")

    def iter_appearances(self) -> Iterator[Appearance]:
        yield from self._index_unsent_answers()
        yield from sorted(self._index_removed_texts(), key=lambda appearance: appearance.first)
        yield from self._index_withheld_tools()
        yield from self._index_stored_messages()
        yield from self._index_sent_texts()
        yield from self._index_unanswered_calls()

    def _find_intervals(self, pool_name: str) -> list[_Interval]:
        """Return the intervals of all rows of a pool, in order of row and then of call."""
        intervals = []
        first_by_row: dict[int, int] = {}
        previous_rows: set[int] = set()
        # A last call that references no row ends every interval.
        end_call: JsonObject = {}
        for number, call in [*self._answered_calls.items(), (len(self._calls) + 1, end_call)]:
            rows = set(_get_row_indexes(call, pool_name))
            for row_index in rows ^ previous_rows:
                if row_index in rows:
                    first_by_row[row_index] = number
                else:
                    intervals.append(_Interval(row_index, first_by_row[row_index], number - 1))
            previous_rows = rows
        return sorted(intervals)

    def _index_unsent_answers(self) -> Iterator[Appearance]:
        """Yield the answers that the next call's transcript lacks, such as the last one."""
        outcome = Outcome(False, "the answer", UNSENT_ANSWER)
        report_pairs = zip_longest(self._reports, self._reports[1:])
        for number, (report, next_report) in enumerate(report_pairs, 1):
            if not (answer := self._calls[number - 1].get("answer")):
                continue
            next_texts = (next_report and next_report.originals) or ()
            message_index = len(report.originals or ())
            stored_text = next_texts[message_index] if message_index < len(next_texts) else ""
            for text_index in (answer["text"], *(index for _, index in answer["calls"])):
                if self._texts[text_index] not in stored_text:
                    yield Appearance(text_index, number, number, outcome)

    def _index_removed_texts(self) -> Iterator[Appearance]:
        """Yield each text from the call on which it left the transcript or the injected texts."""
        call_count = len(self._calls)
        for row_index, _, last in self._stored:
            row = self._pools["originals"][row_index]
            if last < call_count:
                outcome = Outcome(False, _format_location(row), EXTERNAL_CHANGE)
                yield Appearance(row.text_index, last + 1, call_count, outcome)
        stored_indexes = {row.text_index for row in self._pools["originals"]}
        for row_index, _, last in self._sent:
            row = self._pools["request"][row_index]
            if last < call_count and row.text_index not in stored_indexes:
                reason = self._calls[last].get("prefix_break", "a change in the request")
                explanation = self._advisor.explain_removed_injection(reason)
                outcome = Outcome(False, _format_location(row), explanation)
                yield Appearance(row.text_index, last + 1, call_count, outcome)
        outcome = Outcome(False, "tools", Explanation("The agent did not have the tool."))
        for row_index, _, last in self._offered:
            if last < call_count:
                yield Appearance(self._pools["tools"][row_index], last + 1, call_count, outcome)

    def _index_withheld_tools(self) -> Iterator[Appearance]:
        for row_index, first, last in reversed(self._find_intervals("withheld")):
            text_index = self._pools["withheld"][row_index]
            indexes = _get_row_indexes(self._calls[first - 1], "omitted")
            rows = (self._pools["omitted"][index] for index in indexes)
            reasons = [row.reason for row in rows if row.section == "tools"]
            explanation = explain_withheld_tool(self._texts[text_index], reasons)
            yield Appearance(text_index, first, last, Outcome(False, "tools", explanation))

    def _index_stored_messages(self) -> Iterator[Appearance]:
        """Yield each transcript message as not seen. Those that were sent take precedence later."""
        omissions_by_number = defaultdict[int, list[tuple[int, int, OmittedRow]]](list)
        for row_index, first, last in self._find_intervals("omitted"):
            item = self._pools["omitted"][row_index]
            for message_number in range(max(item.first, 1), item.last + 1):
                omissions_by_number[message_number].append((first, last, item))

        for row_index, stored_first, stored_last in self._stored:
            row = self._pools["originals"][row_index]
            if row.text_index not in self._text_indexes:
                continue
            location = _format_location(row)
            default_outcome = Outcome(False, location, EXTERNAL_CHANGE)
            yield Appearance(row.text_index, stored_first, stored_last, default_outcome)
            for first, last, item in _merge_omissions(omissions_by_number[int(row.ref[1:])]):
                first = max(first, stored_first)
                last = min(last, stored_last)
                if first <= last:
                    message = self._build_omitted_message(row, first)
                    explanation = self._advisor.explain_message(message, item.cause, item.reason)
                    outcome = Outcome(False, location, explanation)
                    yield Appearance(row.text_index, first, last, outcome)

    def _build_omitted_message(self, row: OriginalRow, call_number: int) -> OmittedMessage:
        speakers = self._reports[call_number - 1].speakers or ()
        later_indexes = range(int(row.ref[1:]), len(speakers))
        is_new_result = row.speaker.startswith("tool ") and all(
            speakers[index] != "assistant" for index in later_indexes
        )
        return OmittedMessage(row.ref, row.speaker, self._texts[row.text_index], is_new_result)

    def _index_sent_texts(self) -> Iterator[Appearance]:
        """Yield what the model saw. A transcript message takes precedence, the earliest first."""
        for row_index, first, last in self._offered:
            yield Appearance(self._pools["tools"][row_index], first, last, Outcome(True, "tools"))
        rows = self._pools["request"]
        for row_index, first, last in sorted(
            self._sent, key=lambda sent: (bool(rows[sent.row_index].ref), -sent.row_index)
        ):
            row = rows[row_index]
            yield Appearance(row.text_index, first, last, Outcome(True, _format_location(row)))

    def _index_unanswered_calls(self) -> Iterator[Appearance]:
        """Exclude each call that has no answer, except for the texts that no earlier call had."""
        known_row_counts = {"request": 0, "originals": 0}
        for number, call in enumerate(self._calls, 1):
            if number in self._answered_calls:
                for name, row_count in known_row_counts.items():
                    known_row_counts[name] = max([row_count, *(end for _, end in call[name])])
                continue
            yield Appearance(None, number, number, None)
            explanation = explain_error(self._reports[number - 1])
            for name, row_count in known_row_counts.items():
                for row_index in _get_row_indexes(call, name):
                    if row_index >= row_count:
                        row = self._pools[name][row_index]
                        outcome = Outcome(False, _format_location(row), explanation)
                        yield Appearance(row.text_index, number, number, outcome)


def _merge_omissions(
    omissions: list[tuple[int, int, OmittedRow]],
) -> list[tuple[int, int, OmittedRow]]:
    """Join adjacent `(first, last, item)` of one reason, as successive compactions produce."""
    merged: list[tuple[int, int, OmittedRow]] = []
    for first, last, item in sorted(omissions):
        if merged and merged[-1][1] + 1 == first and merged[-1][2].reason == item.reason:
            first = merged.pop()[0]
        merged.append((first, last, item))
    return merged
