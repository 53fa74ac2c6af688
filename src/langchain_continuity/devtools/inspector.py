"""Renders reports as one self-contained HTML page."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files
from os import PathLike
from pathlib import Path

from langchain_continuity.devtools.figures import CallFigures, Marker, Totals, measure_calls
from langchain_continuity.devtools.page_data import InternTable, JsonObject, encode_threads
from langchain_continuity.devtools.replay_results import TuningPlot
from langchain_continuity.devtools.search_index import Appearance, index_thread
from langchain_continuity.devtools.search_patterns import (
    MAX_QUERY_LENGTH,
    QUERY_SYNTAX,
    build_value_pattern,
)
from langchain_continuity.devtools.text_trace import Trace, trace_text
from langchain_continuity.devtools.threads import group_reports_by_thread
from langchain_continuity.reports.report import ContextReport

MAX_TEXT_LENGTH = 1_000_000
"""The number of characters of one message that the page includes."""

# Concatenated in this order into one script, so they share a scope.
_SCRIPT_FILES = (
    "elements.js",
    "messages.js",
    "changes.js",
    "details.js",
    "chart.js",
    "search.js",
    "overview.js",
    "page.js",
)


class Inspector:
    """Collects reports and displays them as an HTML file, or inline in a Jupyter cell.

    Args:
        reports: Reports that were collected earlier.

    Example:
        ```python
        inspector = Inspector()
        stack = context_stack(16_000, on_report=inspector, record_requests=True)
        create_agent(model, tools, middleware=stack).invoke(question)
        inspector.save("run.html")
        print(inspector.search("order 72"))
        ```
    """

    def __init__(self, reports: Iterable[ContextReport] = ()) -> None:
        self.reports = list(reports)
        """The reports of all threads, in the order received. Clear the list to reset."""

    def __call__(self, report: ContextReport) -> None:
        self.reports.append(report)

    def search(self, text: str) -> Trace:
        """Return which requests contained `text`, why the others did not, and how to retain it.

        The page's search box gives the same result.

        Args:
            text: The query. Case, whitespace and thousands separators are ignored. It matches
                part of a word only if no text has it as whole words.

        Raises:
            ValueError: `text` is blank or too long, or no requests were recorded.
        """
        return trace_text(list(self.reports), text)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to a file.

        Args:
            path: The file to create or overwrite.
        """
        Path(path).write_text(render_html(self.reports), encoding="utf-8")

    def _repr_html_(self) -> str:
        # Without `allow-same-origin`, the page cannot access the notebook or its server.
        return (
            '<iframe sandbox="allow-scripts" title="Context inspector" '
            'style="width:100%;height:860px;border:0" '
            f'srcdoc="{escape(render_html(self.reports))}"></iframe>'
        )


def render_html(reports: Iterable[ContextReport], *, plot: TuningPlot | None = None) -> str:
    """Return the page as an HTML document.

    Args:
        reports: The reports to display.
        plot: The result of `tune`, to display above the threads.
    """
    style = _read_asset("page.css")
    script = "\n".join(map(_read_asset, _SCRIPT_FILES))
    policy = (
        f"default-src 'none'; style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(script)}"
    )
    data = _serialize_page_data(reports, plot)
    values = {"policy": policy, "style": style, "script": script, "data": data}
    return re.sub(r"\{\{(\w+)\}\}", lambda match: values[match[1]], _read_asset("page.html"))


def _serialize_page_data(reports: Iterable[ContextReport], plot: TuningPlot | None) -> str:
    threads = group_reports_by_thread(reports)
    encoded_threads, texts = encode_threads(threads)
    all_calls: list[CallFigures] = []
    strings = InternTable()
    outcomes = InternTable()
    for thread, encoded in zip(threads, encoded_threads, strict=True):
        appearances = index_thread(thread, encoded, texts, range(len(texts)))
        encoded["appearances"] = [
            _encode_appearance(appearance, outcomes, strings) for appearance in appearances
        ]
        calls = list(measure_calls(thread.reports))
        _add_figures(encoded, calls)
        all_calls += calls
    data = {
        "threads": encoded_threads,
        "tiles": Totals(all_calls).build_tiles(),
        "outcomes": list(outcomes),
        "strings": list(strings),
        "texts": [text[:MAX_TEXT_LENGTH] for text in texts],
        "untruncated_lengths": {
            index: len(text) for index, text in enumerate(texts) if len(text) > MAX_TEXT_LENGTH
        },
        "limits": {"text": MAX_TEXT_LENGTH, "query": MAX_QUERY_LENGTH},
        "query_syntax": QUERY_SYNTAX,
        "value_patterns": {
            value["value"]: build_value_pattern(value["kind"], value["value"])
            for call in all_calls
            for value in call.missing_values
            if "ref" in value
        },
        "plot": plot,
    }
    # With every `<` escaped, no text can close the `<script>` element.
    return json.dumps(data, separators=(",", ":"), default=str).replace("<", "\\u003c")


def _encode_appearance(
    appearance: Appearance, outcomes: InternTable, strings: InternTable
) -> tuple[int | None, ...]:
    """Return `appearance` with the index of its outcome, whose texts are indexes of `strings`."""
    text_index, first, last, outcome = appearance
    if outcome is None:
        return text_index, first, last, None
    why, keep, code_parts = outcome.explanation
    string_indexes = map(strings.intern_value, (outcome.where, why, keep, *code_parts))
    return text_index, first, last, outcomes.intern_value((outcome.seen, *string_indexes))


def _add_figures(encoded_thread: JsonObject, calls: Sequence[CallFigures]) -> None:
    totals = Totals(calls)
    encoded_thread["tiles"] = totals.build_tiles()
    encoded_thread["cells"] = totals.build_cells()
    encoded_thread["markers"] = [
        {"className": marker, "label": marker.label, "callIndexes": call_indexes}
        for marker in Marker
        if (call_indexes := [index for index, call in enumerate(calls) if marker in call.markers])
    ]
    for encoded_call, call in zip(encoded_thread["calls"], calls, strict=True):
        encoded_call["cost"] = round(call.cost)
        encoded_call["unmanaged_cost"] = round(call.unmanaged_cost)
        if call.missing_values:
            encoded_call["missing_values"] = call.missing_values


def _read_asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    """Return the Content-Security-Policy source expression that allows the inline `source`."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
