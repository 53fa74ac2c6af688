"""Completes a `Call`: publishes its report and builds its state update."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langgraph.types import Command

from langchain_continuity.compaction.records import PageSize
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.middleware.stateless_runs import cache_stateless_run
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.request import report_builder
from langchain_continuity.request.call import Call
from langchain_continuity.request.reasoning import attach_prefix_hash
from langchain_continuity.request.report_texts import link_facts, record_texts
from langchain_continuity.request.usage import calibrate_from_response
from langchain_continuity.state.arrival_dates import record_arrival
from langchain_continuity.state.request_edits import record_request_edits
from langchain_continuity.state.scope import get_scope
from langchain_continuity.state.thread import ThreadRecord

_MAX_ERROR_CHARS = 1_000


@dataclass
class ReportContext:
    """The report's settings and timings, collected from all the middlewares of one call."""

    original_request: ModelRequest[Any]
    """The request that the outermost `ContinuityMiddleware` received."""
    started_at: float = field(default_factory=time.perf_counter)
    callbacks: list[Callable[[ContextReport], object]] = field(default_factory=list)
    record_requests: bool = False
    stream_reports: bool = False
    model_seconds: float = 0.0
    sent_at: float | None = None
    """When a `ContinuityMiddleware` last called its handler. None while one is preparing."""

    def record_model_duration(self, sent_at: float) -> None:
        """Set `model_seconds` once. The innermost middleware is the first to call this."""
        if not self.model_seconds:
            self.model_seconds = time.perf_counter() - sent_at


async def complete_call(
    call: Call, report_context: ReportContext, response: ModelResponse[Any]
) -> ExtendedModelResponse[Any]:
    """Publish the report, and return `response` with a command that persists `call.ledger`."""
    answer = next((message for message in response.result if isinstance(message, AIMessage)), None)
    report = await publish_report(call, report_context, answer=answer)
    report_builder.record_request(call, report)
    calibrate_from_response(call, report.tokens, answer)

    first_message_id = call.transcript.parsed_messages[0].id if len(call.transcript) else None
    call.ledger.put(ThreadRecord(scope=get_scope(call.context), first_message_id=first_message_id))
    call.ledger.put(PageSize.from_call(call))
    record_arrival(call.ledger, call.transcript, call.clock().date())
    record_request_edits(call.ledger, call.transcript.stored_messages, call.transcript.messages)
    result = attach_prefix_hash(
        response.result,
        call.request_messages,
        call.prefix.digest,
        had_reasoning=call.rendered.has_reasoning,
    )
    has_structured_response = response.structured_response is not None
    cache_stateless_run(call, answer, has_structured_response=has_structured_response)
    update: dict[str, Any] = {CONTINUITY_KEY: call.ledger.patch}
    if call.message_updates:
        update["messages"] = list(call.message_updates)
    return ExtendedModelResponse(
        ModelResponse(result, response.structured_response), Command(update=update)
    )


async def publish_report(
    call: Call,
    report_context: ReportContext,
    *,
    answer: AIMessage | None = None,
    error: Exception | None = None,
) -> ContextReport:
    """Build, deliver and return the report of a call that ended in `answer` or `error`."""
    original_request = report_context.original_request
    report = report_builder.build_report(call, original_request, answer)
    if report_context.record_requests:
        record_texts(report, call, original_request, answer)
        report.facts = [
            {**fact_state.model_dump(mode="json", exclude_none=True), "status": fact_state.status}
            for fact_state in load_facts(call.ledger).values()
        ]
        link_facts(report.facts, call.transcript)
    if isinstance(error, BudgetExceededError):
        report.error = str(error)
        report.refused = True
    elif error is not None:
        report.error = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS]
    report.model_ms = 1000 * report_context.model_seconds
    report.overhead_ms = 1000 * (time.perf_counter() - report_context.started_at) - report.model_ms
    report.auxiliary = call.log.auxiliary_usage
    report.overhead_ms -= report.auxiliary.wait_ms
    if report_context.stream_reports:
        call.request.runtime.stream_writer(report)
    await report_builder.deliver_report(call, report, report_context.callbacks)
    return report
