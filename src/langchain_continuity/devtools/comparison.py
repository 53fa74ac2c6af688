"""Replays runs with and without a middleware stack, and formats the comparison."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_continuity.devtools.agent_setup import AgentSetup, Stack
from langchain_continuity.devtools.console import (
    create_progress_bar,
    format_bill,
    format_count,
    format_miss_rate,
    wrap_paragraphs,
)
from langchain_continuity.devtools.figures import get_shortened_refs
from langchain_continuity.devtools.input_cost import CallMeasurement, ContextMiss, ReplayTotals
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.devtools.replay_results import ReplayedReport
from langchain_continuity.middleware.base import ContinuityMiddleware
from langchain_continuity.reports.report import ContextReport

_MAX_PRINTED_MISSES = 3


@dataclass
class Comparison:
    """The result of `compare_runs`. `str` formats it as the `replay` command prints it."""

    budget: int
    run_count: int = 0
    unmanaged: ReplayTotals = field(default_factory=ReplayTotals)
    managed: ReplayTotals = field(default_factory=ReplayTotals)
    compaction_count: int = 0
    compacted_message_count: int = 0
    truncated_result_count: int = 0
    max_withheld_tool_count: int = 0
    skipped_items: Counter[str] = field(default_factory=Counter)
    is_exact: bool = True
    """Whether every token count is exact."""
    notes: list[str] = field(default_factory=list)

    def add_reports(self, run: Run, reports: Sequence[ContextReport]) -> None:
        """Add the compactions and omissions in `reports`, the answered calls of `run`."""
        if not reports:
            return
        self.compaction_count += sum(report.compacted for report in reports)
        self.is_exact &= all(report.exact for report in reports)
        truncated_refs = {*get_shortened_refs(report) for report in reports}
        self.truncated_result_count += len(truncated_refs)
        tool_names = {tool["name"] for tool in run.tools if "name" in tool}
        withheld_count = max(len(tool_names.difference(report.tools)) for report in reports)
        self.max_withheld_tool_count = max(self.max_withheld_tool_count, withheld_count)
        for item in reports[-1].items:
            if item.status == "excluded" and item.section == "history":
                message_numbers = [int(ref[1:]) for ref in item.ref.split("-")]
                self.compacted_message_count += message_numbers[-1] - message_numbers[0] + 1

    def to_json(self) -> dict[str, Any]:
        """Return the output of `replay --json`."""
        return {
            "budget": self.budget,
            "runs": self.run_count,
            "compactions": self.compaction_count,
            "messages_folded": self.compacted_message_count,
            "results_shortened": self.truncated_result_count,
            "most_tools_withheld": self.max_withheld_tool_count,
            "skipped_items": dict(self.skipped_items),
            "exact": self.is_exact,
            "without": self.unmanaged.to_json(),
            "managed": self.managed.to_json(),
            "short_calls": [
                {
                    "thread": miss.thread,
                    "call": miss.call_number,
                    "lacked": [value._asdict() for value in miss.missing_values],
                }
                for miss in self.managed.context_misses
            ],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        unmanaged = self.unmanaged
        managed = self.managed
        miss_row = _format_row("short calls", 0, len(managed.context_misses))
        lines = [
            f"{format_count(self.run_count, 'run')}, "
            f"{format_count(unmanaged.calls, 'model call')}, budget {self.budget:,} tokens",
            f"{'':<22}{'without':>13}{'with':>13}",
            _format_row("input tokens", unmanaged.tokens, managed.tokens, managed.unmanaged_tokens),
            _format_row(
                "cache-adjusted cost", unmanaged.cost, managed.cost, managed.unmanaged_cost
            ),
            _format_row("peak request", unmanaged.peak, managed.peak, unmanaged.peak),
            _format_row("calls over budget", unmanaged.over_budget, managed.over_budget),
            f"{miss_row}{format_miss_rate(managed.context_miss_rate):>7}",
            "",
            f"Compactions: {self.compaction_count:,}",
            f"Left out: {format_count(self.compacted_message_count, 'message')} folded, "
            f"{format_count(self.truncated_result_count, 'result')} shortened or masked, "
            f"up to {format_count(self.max_withheld_tool_count, 'tool')} withheld",
            *map(_format_context_miss, managed.context_misses[:_MAX_PRINTED_MISSES]),
        ]
        if managed.refused:
            lines.append(
                "Refused, and in neither the figures nor the shares: "
                f"{format_count(managed.refused, 'call')} whose essentials do not fit."
            )
        return "\n".join([*lines, "", wrap_paragraphs(self.notes)])


def _format_row(label: str, unmanaged: float, managed: float, denominator: float = 0) -> str:
    percentage = f"{format_bill(managed / denominator):>7}" if denominator else ""
    return f"{label:<22}{unmanaged:>13,.0f}{managed:>13,.0f}{percentage}"


def _format_context_miss(miss: ContextMiss) -> str:
    first, *others = miss.missing_values
    suffix = f", and {len(others):,} more" if others else ""
    return (
        f"Short: call {miss.call_number} of {miss.thread!r} lacked the {first.kind} "
        f"{first.value[:60]!r} from {first.ref}{suffix}"
    )


def count_skipped_items(runs: Sequence[Run]) -> Counter[str]:
    """Return the sum of the `skipped_items` of `runs`."""
    return sum((Counter(run.skipped_items) for run in runs), Counter())


def list_caveats(runs: Sequence[Run], setup: AgentSetup) -> list[str]:
    """Return the assumptions and limits of a replay of `runs`, to print below its results."""
    prices = setup.prices
    caveats = [
        "A call is short when its recorded answer used something that the request no longer "
        "held. Each is billed one look-up.",
        f"Cost is in input tokens: a cache read is {prices.read:g} and a write "
        f"{prices.write:g}, from {prices.minimum:,} tokens up.",
    ]
    incomplete_count = sum(not (run.system or run.tools) for run in runs)
    if incomplete_count:
        caveats.append(
            "The log has no system prompt or tool schemas for "
            f"{format_count(incomplete_count, 'run')}. Yours count against the budget, so raise "
            "it by their size."
        )
    if schemaless_count := sum(bool(run.system) and _lacks_tool_schemas(run) for run in runs):
        caveats.append(
            "The log has tool calls but no tool schemas for "
            f"{format_count(schemaless_count, 'run')}. Yours count against the budget, so raise "
            "it by their size."
        )
    if skipped_items := count_skipped_items(runs):
        counts = ", ".join(f"{count:,} {name[:40]!r}" for name, count in skipped_items.items())
        caveats.append(f"Skipped the log's items of unsupported types: {counts}.")
    if not setup.counter.is_exact:
        caveats.append("Token counts are estimates.")
    return caveats


def _lacks_tool_schemas(run: Run) -> bool:
    return not run.tools and any(message.type == "tool" for message in run.messages)


def apply_stack_options(stack: Stack, budget: int, **options: Any) -> Stack:
    """Return `stack` with `budget` and `options` applied to the library's middlewares in it.

    An empty `ContinuityMiddleware` that has the options is inserted before the first of them.
    """
    for index, middleware in enumerate(stack):
        if isinstance(middleware, ContinuityMiddleware):
            return [*stack[:index], ContinuityMiddleware(budget=budget, **options), *stack[index:]]
    return stack


def compare_runs(
    runs: Sequence[Run], stack: Stack, budget: int, setup: AgentSetup, *, record: bool = False
) -> tuple[Comparison, list[ReplayedReport]]:
    """Replay `runs` with `stack`, and return the comparison and the recorded reports.

    Args:
        runs: The recorded runs.
        stack: The middlewares to measure.
        budget: The input token budget.
        setup: The model and the runtime context to simulate.
        record: Whether to return a report, with its request text, for every call.
    """
    comparison = Comparison(
        budget, len(runs), skipped_items=count_skipped_items(runs), notes=list_caveats(runs, setup)
    )
    replayed_reports: list[ReplayedReport] = []
    reports: list[ContextReport] = []
    measurements: list[CallMeasurement | None] = []
    stack = apply_stack_options(
        stack, budget, prices=setup.prices, on_report=reports.append, record_requests=record
    )

    def on_call(measurement: CallMeasurement | None) -> None:
        # A call may produce no report or several, so `measurements` is padded to align with them.
        measurements.extend([measurement] * (len(reports) - len(measurements)))
        progress.update()

    with create_progress_bar(sum(run.call_count for run in runs)) as progress:
        for run in runs:
            prepared_run = PreparedRun(run, setup)
            comparison.unmanaged += prepared_run.compute_unmanaged_totals(budget)
            comparison.managed += replay_run(prepared_run, stack, budget, on_call)
            comparison.add_reports(run, [report for report in reports if not report.error])
            if record:
                for report, measurement in zip(reports, measurements, strict=False):
                    replayed_reports.append(_build_replayed_report(run, report, measurement))
            reports.clear()
            measurements.clear()
    return comparison, replayed_reports


def _build_replayed_report(
    run: Run, report: ContextReport, measurement: CallMeasurement | None
) -> ReplayedReport:
    fields: dict[str, Any] = {**dict(report), "thread_id": run.name}
    if run.subagent:
        fields["parents"] = ["tools"]
    if not run.tools:
        # The log does not record which tools were offered.
        fields["unoffered_calls"] = []
    if measurement:
        fields |= measurement._asdict()
        fields["missing_values"] = [value._asdict() for value in measurement.missing_values]
    return ReplayedReport.model_construct(**fields)
