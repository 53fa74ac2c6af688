"""Computes and formats the inspector page's markers and totals, which its scripts only display."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from statistics import median_high
from typing import Any, NamedTuple

from langchain_continuity.devtools.console import format_bill, format_count, format_miss_rate
from langchain_continuity.devtools.input_cost import compute_request_cost
from langchain_continuity.devtools.replay_results import ReplayedReport
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.text.markup import FIND_TOOLS, RECALL
from langchain_continuity.text.serialization import dump_compact_json


class Marker(StrEnum):
    """An event that the chart marks on a call. The value is its CSS class."""

    COMPACTION = "compaction"
    CACHE_BREAK = "break"
    SHORTENED_RESULT = "shortened"
    SHORT_CALL = "short"
    ERROR = "problem"

    @property
    def label(self) -> str:
        """The name that the page shows."""
        return self.name.lower().replace("_", " ")


class CallFigures(NamedTuple):
    """The values that are derived from one report. A call with an error has only `markers`."""

    report: ContextReport
    markers: set[Marker]
    cost: float = 0
    unmanaged_cost: float = 0
    missing_values: Sequence[dict[str, str]] = ()


class Tile(NamedTuple):
    """One total at the top of the page."""

    label: str
    value: str
    caption: str
    is_warning: bool = False


class Cell(NamedTuple):
    """One figure in the table of threads."""

    value: float
    text: str


def get_shortened_refs(report: ContextReport) -> set[str]:
    """Return the refs of the tool results that lost text or media in the request of `report`."""
    return {item.ref for item in report.items if item.shortened and item.section == "results"}


def format_arguments(tool_call: dict[str, Any]) -> str:
    """Return the arguments of `tool_call`. Those of a malformed call are already text."""
    arguments = tool_call["args"]
    return arguments if isinstance(arguments, str) else dump_compact_json(arguments)


def measure_calls(reports: Sequence[ContextReport]) -> Iterator[CallFigures]:
    """Yield the figures of each of `reports`, the calls of one thread."""
    previous_unmanaged_tokens = 0
    previous_shortened_refs: set[str] = set()
    for report in reports:
        if report.error:
            yield CallFigures(report, {Marker.ERROR})
            continue
        if isinstance(report, ReplayedReport):
            cost = report.cost
            unmanaged_cost = report.unmanaged_cost
            missing_values = report.missing_values
        else:
            cost = compute_request_cost(report.prices, report.tokens, report.reused_tokens)
            repeated_tokens = min(previous_unmanaged_tokens, report.unmanaged_tokens)
            unmanaged_cost = compute_request_cost(
                report.prices, report.unmanaged_tokens, repeated_tokens
            )
            missing_values = _list_recall_calls(report)
        shortened_refs = get_shortened_refs(report)
        conditions = {
            Marker.COMPACTION: report.compacted,
            Marker.CACHE_BREAK: report.prefix_break,
            Marker.SHORTENED_RESULT: shortened_refs - previous_shortened_refs,
            Marker.SHORT_CALL: missing_values,
            Marker.ERROR: report.unoffered_calls,
        }
        markers = {marker for marker, condition in conditions.items() if condition}
        yield CallFigures(report, markers, cost, unmanaged_cost, missing_values)
        previous_unmanaged_tokens = report.unmanaged_tokens
        previous_shortened_refs = shortened_refs


def _list_recall_calls(report: ContextReport) -> list[dict[str, str]]:
    """Return the `recall` and `find_tools` calls of a live response, as missing values.

    A live model cannot use a value that its request lacks, so these calls are its context misses.
    """
    if report.answer and report.answer["tool_calls"]:
        calls = [(call["name"], format_arguments(call)) for call in report.answer["tool_calls"]]
    else:
        calls = [(name, "") for name in report.tool_calls]
    return [
        {"kind": "recall_call", "value": f"{name}({arguments})"}
        for name, arguments in calls
        if name in (RECALL, FIND_TOOLS)
    ]


class Totals:
    """The totals of `calls`. A call with an error counts only as an error."""

    def __init__(self, calls: Sequence[CallFigures]) -> None:
        self._reports = [call.report for call in calls if not call.report.error]
        self._refused_count = sum(call.report.refused for call in calls)
        self._failed_count = len(calls) - len(self._reports) - self._refused_count
        self._marker_counts = Counter(marker for call in calls for marker in call.markers)
        self._tokens = sum(report.tokens for report in self._reports)
        self._cost = sum(call.cost for call in calls)
        self._relative_cost = self._cost / (sum(call.unmanaged_cost for call in calls) or 1)

    def build_cells(self) -> dict[str, Cell]:
        """Return a thread's cells, by the key of their column."""
        values = {
            "calls": len(self._reports),
            "tokens": self._tokens,
            "peak": max((report.tokens for report in self._reports), default=0),
            "cost": self._cost,
            "short": self._marker_counts[Marker.SHORT_CALL],
            "compactions": self._marker_counts[Marker.COMPACTION],
            "errors": self._marker_counts[Marker.ERROR],
        }
        cells = {key: Cell(value, f"{value:,.0f}") for key, value in values.items()}
        return cells | {"bill": Cell(self._relative_cost, format_bill(self._relative_cost))}

    def build_tiles(self) -> list[Tile]:
        """Return the totals for the top of the page."""
        reports = self._reports
        cells = self.build_cells()
        unmanaged_tokens = sum(report.unmanaged_tokens for report in reports)
        reused_fraction = sum(report.reused_tokens for report in reports) / (self._tokens or 1)
        miss_rate = format_miss_rate(cells["short"].value / (len(reports) or 1))
        break_count = self._marker_counts[Marker.CACHE_BREAK]
        overhead_ms = median_high([report.overhead_ms for report in reports] or [0])
        model_ms = median_high([report.model_ms for report in reports] or [0])
        unanswered = _join_counts({"refused": self._refused_count, "failed": self._failed_count})
        tiles = [
            Tile("Model calls", cells["calls"].text, unanswered and f"not counting {unanswered}"),
            Tile("Tokens sent", cells["tokens"].text, f"{unmanaged_tokens:,} with no middleware"),
            Tile("Cost", cells["cost"].text, f"{cells['bill'].text} of that with no middleware"),
            Tile(
                "Short calls",
                cells["short"].text,
                f"{miss_rate} of the calls",
                is_warning=cells["short"].value > 0,
            ),
            Tile(
                "Compactions", cells["compactions"].text, format_count(break_count, "cache break")
            ),
            Tile("Reusable from cache", f"{reused_fraction:.0%}", "of the tokens sent"),
            Tile(
                "Median time in library",
                f"{overhead_ms:,.1f} ms",
                f"{model_ms:,.1f} ms in the model",
            ),
        ]
        if cells["errors"].value:
            unoffered_count = sum(bool(report.unoffered_calls) for report in reports)
            caption = _join_counts({"called a tool that was not offered": unoffered_count})
            tiles.append(Tile("Errors", cells["errors"].text, caption, is_warning=True))
        return tiles


def _join_counts(counts: dict[str, int]) -> str:
    return " and ".join(f"{count:,} {label}" for label, count in counts.items() if count)
