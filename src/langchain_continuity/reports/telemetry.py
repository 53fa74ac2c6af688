"""Exports spans and metrics through the OpenTelemetry API. No message text is exported.

Attributes that the GenAI semantic conventions define have their `gen_ai` names. All metrics have
the prefix `continuity`, so that they do not double the counts of an instrumented model client.
"""

import time
from collections.abc import Mapping
from importlib.metadata import version

# `opentelemetry-api` is an optional dependency.
lazy from opentelemetry import metrics, trace

from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.text.markup import RECALL

type Attributes = Mapping[str, str | int | None]
"""An attribute whose value is None or an empty string is omitted."""

_SCOPE_NAME = "langchain_continuity"
_COUNTERS = frozendict(
    {
        "continuity.requests": ("{request}", "Requests sent to the agent's model."),
        "continuity.request.tokens": ("{token}", "Input tokens sent, by section."),
        "continuity.request.unmanaged_tokens": ("{token}", "Input tokens with no middleware."),
        "continuity.cache.reused_tokens": ("{token}", "Input tokens that repeat a cached prefix."),
        "continuity.cache.breaks": ("{request}", "Requests that changed the cached prefix."),
        "continuity.compactions": ("{request}", "Requests for which the history was compacted."),
        "continuity.recall.calls": ("{call}", "Calls of the recall tool."),
        "continuity.budget.errors": ("{error}", "Requests refused for exceeding the budget."),
        "continuity.auxiliary.calls": ("{call}", "Calls of the auxiliary model."),
        "continuity.auxiliary.tokens": ("{token}", "Tokens of the auxiliary model."),
        "continuity.auxiliary.time": ("s", "Time spent in calls of the auxiliary model."),
        "continuity.auxiliary.wait_time": ("s", "Time that requests waited for those calls."),
    }
)
"""The unit and the description of each counter, by name."""


class _Instruments:
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self.tracer = tracer
        self.counters = {
            name: meter.create_counter(name, unit, description)
            for name, (unit, description) in _COUNTERS.items()
        }


_instruments: _Instruments | None = None


def enable_opentelemetry(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Export the spans and metrics of every agent in this process.

    Args:
        tracer_provider: Defaults to OpenTelemetry's global tracer provider.
        meter_provider: Defaults to OpenTelemetry's global meter provider.

    Raises:
        ImportError: If `opentelemetry-api` is not installed.
    """
    global _instruments
    scope_version = version("langchain-continuity")
    try:
        tracer = trace.get_tracer(_SCOPE_NAME, scope_version, tracer_provider)
        meter = metrics.get_meter(_SCOPE_NAME, scope_version, meter_provider)
    except ImportError as error:
        raise ImportError(
            "enable_opentelemetry requires opentelemetry-api. Install langchain-continuity with "
            "the extra [opentelemetry]."
        ) from error
    _instruments = _Instruments(tracer, meter)


def disable_opentelemetry() -> None:
    """Stop the export that `enable_opentelemetry` started."""
    global _instruments
    _instruments = None


def is_telemetry_enabled() -> bool:
    """Return whether spans and metrics are exported."""
    return _instruments is not None


def record_span(
    operation: str, duration_seconds: float, attributes: Attributes, error_type: str | None = None
) -> None:
    """Export a span that ends now, as a child of the current span.

    Args:
        operation: The span's name and its `gen_ai.operation.name`.
        duration_seconds: The time since the operation started.
        attributes: The further attributes.
        error_type: If the operation failed, a fixed string that names the kind of failure.
    """
    if (instruments := _instruments) is None:
        return
    end_time = time.time_ns()
    span = instruments.tracer.start_span(
        operation,
        attributes=_omit_empty(
            {**attributes, "gen_ai.operation.name": operation, "error.type": error_type}
        ),
        start_time=end_time - int(duration_seconds * 1e9),
    )
    if error_type:
        span.set_status(trace.StatusCode.ERROR)
    span.end(end_time)


def record_auxiliary_span(
    purpose: str,
    model_name: str,
    thread_id: str | None,
    usage: AuxiliaryUsage,
    failure: str | None,
) -> None:
    """Export the span of one call of the auxiliary model that has just ended.

    Args:
        purpose: The task, such as `summary`.
        model_name: The auxiliary model's name.
        thread_id: The thread for which it was called.
        usage: The tokens and the duration of this call alone.
        failure: Why its response is unusable. It must not quote any message.
    """
    attributes = {
        "gen_ai.request.model": model_name,
        "gen_ai.conversation.id": thread_id,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    record_span(purpose.replace(" ", "_"), usage.model_ms / 1000, attributes, failure)


def record_report_metrics(report: ContextReport) -> None:
    """Add the figures of one model call to the counters."""
    if (instruments := _instruments) is None:
        return
    common_attributes = {"gen_ai.request.model": report.model, "gen_ai.agent.name": report.agent}

    def add_count(name: str, amount: float, attributes: Attributes = frozendict()) -> None:
        if amount:
            instruments.counters[name].add(amount, _omit_empty({**common_attributes, **attributes}))

    auxiliary = report.auxiliary
    add_count("continuity.auxiliary.calls", auxiliary.calls)
    for token_type, tokens in (
        ("input", auxiliary.input_tokens),
        ("output", auxiliary.output_tokens),
    ):
        add_count("continuity.auxiliary.tokens", tokens, {"gen_ai.token.type": token_type})
    add_count("continuity.auxiliary.time", auxiliary.model_ms / 1000)
    add_count("continuity.auxiliary.wait_time", auxiliary.wait_ms / 1000)
    if report.refused:
        add_count("continuity.budget.errors", 1)
        return

    add_count("continuity.requests", 1)
    for section, tokens in report.sections.items():
        add_count("continuity.request.tokens", tokens, {"continuity.section": section})
    add_count("continuity.request.unmanaged_tokens", report.unmanaged_tokens)
    add_count("continuity.cache.reused_tokens", report.reused_tokens)
    if report.prefix_break:
        add_count("continuity.cache.breaks", 1, {"continuity.cause": str(report.prefix_break)})
    add_count("continuity.compactions", int(report.compacted))
    add_count("continuity.recall.calls", report.tool_calls.count(RECALL))


def _omit_empty(attributes: Attributes) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None and value != ""}
