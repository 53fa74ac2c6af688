"""Encodes reports as the JSON that the page displays and that a search reads.

Consecutive calls are mostly identical, so the encoding is deduplicated. Each text is stored once,
in `texts`. Each thread stores every distinct row once, in a pool, and a call references its rows
as a list of `[start, end)` ranges of that pool. The pools and their rows are:

- `request`: `RequestRow`
- `originals`: `OriginalRow`
- `omitted`: `OmittedRow`
- `tools` and `withheld`: the index in `texts` of a tool name
- `facts`: the index in `texts` of a fact's state, as JSON
"""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from langchain_continuity.devtools.explanations import OmissionCause, get_omission_cause
from langchain_continuity.devtools.figures import format_arguments
from langchain_continuity.devtools.threads import Thread
from langchain_continuity.reports.report import RECORDED_FIELDS, ContextReport, ReportItem
from langchain_continuity.reports.shared_texts import has_prefix
from langchain_continuity.request.reasons import PrefixBreak

type JsonObject = dict[str, Any]
type _Ranges = list[list[int]]

# These report fields are encoded separately, or the page does not use them.
_EXCLUDED_FIELDS = {
    *RECORDED_FIELDS,
    "items",
    "tools",
    "prices",
    "thread_id",
    "conversation",
    "parents",
    "auxiliary",
}
_REF_RANGE = re.compile(r"m([0-9]+)(?:-m([0-9]+))?")


class RequestRow(NamedTuple):
    """A message as it was sent."""

    ref: str
    section: str
    speaker: str
    text_index: int


class OriginalRow(NamedTuple):
    """A message as it is in the transcript."""

    ref: str
    speaker: str
    text_index: int


class OmittedRow(NamedTuple):
    """A report item that was truncated or excluded."""

    ref: str
    section: str
    status: str
    reason: str
    cause: OmissionCause
    first: int
    """The number of the item's first message, or 0 if the item is not a range of messages."""
    last: int


def encode_threads(threads: Iterable[Thread]) -> tuple[list[JsonObject], list[Any]]:
    """Return the `threads` and the `texts` of the page data."""
    texts = InternTable()
    return [_ThreadEncoder(texts).encode_thread(thread) for thread in threads], list(texts)


class InternTable(dict[Hashable, int]):
    """Maps each distinct value to its insertion index."""

    def intern_value(self, value: Hashable) -> int:
        """Return the index of `value`, which is added if it is new."""
        return self.setdefault(value, len(self))

    def intern_ranges(
        self, values: Iterable[Hashable], initial_ranges: Sequence[list[int]] = ()
    ) -> _Ranges:
        """Return a copy of `initial_ranges`, extended with the indexes of `values`."""
        ranges = [bounds.copy() for bounds in initial_ranges]
        for index in map(self.intern_value, values):
            if ranges and ranges[-1][1] == index:
                ranges[-1][1] += 1
            else:
                ranges.append([index, index + 1])
        return ranges


class _ThreadEncoder:
    """Encodes one thread. `texts` is shared by all threads."""

    def __init__(self, texts: InternTable) -> None:
        self._intern_text = texts.intern_value
        self._pools: dict[str, InternTable] = defaultdict(InternTable)
        self._previous_originals: Sequence[str] = []
        self._previous_speakers: Sequence[str] = []
        self._previous_original_ranges: _Ranges = []

    def encode_thread(self, thread: Thread) -> JsonObject:
        calls = [self._encode_call(report) for report in thread.reports]
        return {
            "name": thread.name,
            "subagent": thread.subagent,
            "parent": thread.parent,
            "calls": calls,
            "pools": {name: list(pool) for name, pool in self._pools.items()},
        }

    def _encode_call(self, report: ContextReport) -> JsonObject:
        call = report.model_dump(exclude=_EXCLUDED_FIELDS, exclude_defaults=True)
        call |= {name: round(value, 2) for name, value in call.items() if isinstance(value, float)}
        if report.prefix_break == PrefixBreak.TOOLS:
            call["tools_changed"] = True

        rows_by_pool: dict[str, Iterable[Hashable]] = {
            "tools": map(self._intern_text, report.tools),
            "omitted": (
                _build_omitted_row(item) for item in report.items if item.status != "included"
            ),
        }
        if report.request is not None:
            sections = [message["section"] for message in report.request]
            if "request" in sections:
                call["current_request_index"] = sections.index("request")
            call["originals"] = self._encode_originals(report)
            rows_by_pool["request"] = (
                self._build_request_row(message, report.speakers) for message in report.request
            )
            rows_by_pool["withheld"] = map(self._intern_text, report.withheld_tools or ())
            rows_by_pool["facts"] = map(self._intern_text, map(json.dumps, report.facts or ()))
        if report.answer:
            call["answer"] = self._encode_answer(report.answer)
        for name, rows in rows_by_pool.items():
            call[name] = self._pools[name].intern_ranges(rows)
        return call

    def _encode_answer(self, answer: JsonObject) -> JsonObject:
        tool_calls = [
            (tool_call["name"], self._intern_text(format_arguments(tool_call)))
            for tool_call in answer["tool_calls"]
        ]
        return {"text": self._intern_text(answer["text"]), "calls": tool_calls}

    def _build_request_row(self, message: JsonObject, speakers: Sequence[str] | None) -> RequestRow:
        ref = message["ref"]
        speaker = speakers[int(ref[1:]) - 1] if ref and speakers else message["role"]
        # The current request becomes history once it is answered. With two rows for the same
        # message, every turn would split the range of each later call.
        section = "history" if message["section"] == "request" else message["section"]
        return RequestRow(ref, section, speaker, self._intern_text(message["text"]))

    def _encode_originals(self, report: ContextReport) -> _Ranges:
        """Return the ranges of `report.originals`, encoding only the appended messages.

        All messages are encoded again if the thread was edited or rewound.
        """
        texts = report.originals or []
        speakers = report.speakers or []
        start = 0
        ranges: _Ranges = []
        if has_prefix(texts, self._previous_originals) and has_prefix(
            speakers, self._previous_speakers
        ):
            start = len(self._previous_originals)
            ranges = self._previous_original_ranges
        rows = (
            OriginalRow(f"m{index + 1}", speakers[index], self._intern_text(texts[index]))
            for index in range(start, len(texts))
        )
        ranges = self._pools["originals"].intern_ranges(rows, ranges)
        self._previous_originals = texts
        self._previous_speakers = speakers
        self._previous_original_ranges = ranges
        return ranges


def _build_omitted_row(item: ReportItem) -> OmittedRow:
    first = last = 0
    # A memory or a document may also be named `m5`.
    is_message_item = item.status == "trimmed" or item.section == "history"
    if is_message_item and (match := _REF_RANGE.fullmatch(item.ref)):
        first = int(match[1])
        last = int(match[2] or match[1])
    cause = get_omission_cause(item)
    return OmittedRow(item.ref, item.section, item.status, item.reason, cause, first, last)
