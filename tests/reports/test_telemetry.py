"""Spans and metrics, as the OpenTelemetry SDK's in-memory exporters receive them."""

import subprocess
import sys

import pytest
from langchain_core.messages import AIMessage
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from support.builders import FILLER, make_history, make_tool, make_tool_call_message

from langchain_continuity import (
    BudgetExceededError,
    ToolResultTrimmingMiddleware,
    context_stack,
    context_update,
    disable_opentelemetry,
    enable_opentelemetry,
)
from langchain_continuity.testing import ScriptedChatModel

SECRET = "swordfish"
HISTORY = [f"The password is {SECRET}.", AIMessage("Noted."), *make_history(8, FILLER * 30), "Go."]


class Exporters:
    def __init__(self):
        self.span_exporter = InMemorySpanExporter()
        self.metric_reader = InMemoryMetricReader()
        self.tracer_provider = TracerProvider()
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.span_exporter))
        self.meter_provider = MeterProvider([self.metric_reader])

    def get_spans(self, name):
        return [span for span in self.span_exporter.get_finished_spans() if span.name == name]

    def sum_counter(self, name, attributes=frozendict()):
        data = self.metric_reader.get_metrics_data()
        metrics = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        points = [*metric.data.data_points for metric in metrics if metric.name == name]
        return sum(p.value for p in points if attributes.items() <= dict(p.attributes).items())

    def dump_json(self):
        spans = [span.to_json() for span in self.span_exporter.get_finished_spans()]
        return "".join(spans) + self.metric_reader.get_metrics_data().to_json()


@pytest.fixture
def exporters():
    exporters = Exporters()
    enable_opentelemetry(
        tracer_provider=exporters.tracer_provider, meter_provider=exporters.meter_provider
    )
    yield exporters
    disable_opentelemetry()


def test_compaction_span_is_child_of_current_span(make_session, exporters):
    session = make_session(context_stack(3_000), name="support")
    with exporters.tracer_provider.get_tracer("test").start_as_current_span("turn") as parent:
        session.run_turn(HISTORY)
        session.run_turn("Thanks.")
    [span] = exporters.get_spans("compaction")
    assert span.parent.span_id == parent.get_span_context().span_id
    assert parent.start_time < span.start_time < span.end_time < parent.end_time
    assert span.attributes["gen_ai.conversation.id"] == session.thread_id
    assert span.attributes["gen_ai.agent.name"] == "support"
    assert span.attributes["continuity.compaction.target"] == "history"
    assert span.attributes["continuity.compaction.tokens_before"] > 3_000
    assert 0 < span.attributes["continuity.compaction.tokens_after"] < 3_000


def test_shortening_old_results_exports_span(make_session, exporters):
    pages = (f"Page {n}. {FILLER * 30}" for n in range(99))
    tools = [make_tool("turn_page", lambda: next(pages))]
    session = make_session([ToolResultTrimmingMiddleware(budget=4_000)], tools)
    session.run_turn("Read.", *(make_tool_call_message("turn_page") for _ in range(12)))
    spans = exporters.get_spans("compaction")
    assert len(spans) == session.compaction_count > 0
    assert spans[0].attributes["continuity.compaction.target"] == "tool_results"


def test_metrics_agree_with_reports(make_session, exporters):
    session = make_session(context_stack(3_000))
    session.run_turn("Hello")
    session.run_turn(HISTORY)
    session.call_tool("recall", ref="m3")
    reports = session.reports
    expected_counts = {
        "continuity.requests": 4,
        "continuity.compactions": 1,
        "continuity.cache.breaks": 1,
        "continuity.recall.calls": 1,
        "continuity.budget.errors": 0,
        "continuity.request.tokens": sum(report.tokens for report in reports),
        "continuity.request.unmanaged_tokens": sum(report.unmanaged_tokens for report in reports),
        "continuity.cache.reused_tokens": sum(report.reused_tokens for report in reports),
    }
    assert {name: exporters.sum_counter(name) for name in expected_counts} == expected_counts
    attributes = {"continuity.section": "tools", "gen_ai.request.model": "scripted"}
    tool_tokens = sum(report.sections.get("tools", 0) for report in reports)
    assert exporters.sum_counter("continuity.request.tokens", attributes) == tool_tokens > 0


def test_budget_error_is_counted_and_adds_no_tokens(make_session, exporters):
    with pytest.raises(BudgetExceededError):
        make_session(context_stack(1_000)).run_turn(FILLER * 200)
    assert exporters.sum_counter("continuity.budget.errors") == 1
    assert exporters.sum_counter("continuity.request.tokens") == 0


def test_summary_exports_span_and_usage(make_session, exporters):
    usage = {"input_tokens": 900, "output_tokens": 20, "total_tokens": 920}
    reply = AIMessage(f"- The password is {SECRET}. [m1]", usage_metadata=usage)
    auxiliary_model = ScriptedChatModel(default=reply, model_name="small")
    session = make_session(context_stack(8_000, model=auxiliary_model, record_requests=True))
    session.run_turn(HISTORY, **context_update(compact=True))
    span = exporters.get_spans("summary")[0]
    assert span.attributes["gen_ai.request.model"] == "small"
    assert span.attributes["gen_ai.usage.input_tokens"] == 900
    call_count = len(auxiliary_model.requests)
    assert exporters.sum_counter("continuity.auxiliary.calls") == call_count
    output_tokens = exporters.sum_counter(
        "continuity.auxiliary.tokens", {"gen_ai.token.type": "output"}
    )
    assert output_tokens == 20 * call_count
    assert exporters.sum_counter("continuity.auxiliary.time") > 0
    assert SECRET not in exporters.dump_json()


def test_failed_summary_has_error_status_without_exception_text(make_session, exporters):
    auxiliary_model = ScriptedChatModel(default=ConnectionError(SECRET))
    session = make_session(context_stack(8_000, model=auxiliary_model))
    session.run_turn(HISTORY, **context_update(compact=True))
    span = exporters.get_spans("summary")[0]
    assert span.status.status_code is StatusCode.ERROR
    assert "ConnectionError" in span.attributes["error.type"]
    assert SECRET not in exporters.dump_json()


def test_nothing_is_exported_after_disabling(make_session, exporters):
    disable_opentelemetry()
    make_session(context_stack(3_000)).run_turn(HISTORY)
    assert not exporters.get_spans("compaction")
    assert exporters.sum_counter("continuity.requests") == 0


@pytest.mark.slow
def test_missing_api_raises_only_when_enabled():
    code = (
        "import sys; sys.modules['opentelemetry'] = None; import langchain_continuity as c; "
        "c.context_stack(8_000); print('imported'); c.enable_opentelemetry()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "the extra [opentelemetry]" in result.stderr
