"""Exports a span for each step that compacts a request."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Concatenate

from langchain_continuity.reports.telemetry import is_telemetry_enabled, record_span
from langchain_continuity.request.call import Call
from langchain_continuity.request.report_builder import count_message_tokens, get_agent_name

type _CompactionStep[**P] = Callable[Concatenate[Call, P], None]


def trace_compaction[**P](target: str) -> Callable[[_CompactionStep[P]], _CompactionStep[P]]:
    """Return a decorator that exports a span whenever its function changes the request or raises.

    Args:
        target: What the function compacts: `history` or `tool_results`.
    """

    def decorate(compact: _CompactionStep[P]) -> _CompactionStep[P]:
        @wraps(compact)
        def compact_with_span(call: Call, /, *args: P.args, **kwargs: P.kwargs) -> None:
            if not is_telemetry_enabled():
                return compact(call, *args, **kwargs)
            attributes = {
                "gen_ai.request.model": call.model_name,
                "gen_ai.conversation.id": call.thread_id,
                "gen_ai.agent.name": get_agent_name(),
                "continuity.compaction.target": target,
                "continuity.compaction.tokens_before": _count_request_tokens(call),
            }
            revision = call.ledger.revision
            started_at = time.perf_counter()
            try:
                compact(call, *args, **kwargs)
            except Exception as error:
                duration_seconds = time.perf_counter() - started_at
                record_span("compaction", duration_seconds, attributes, type(error).__name__)
                raise
            if call.ledger.revision != revision:
                attributes["continuity.compaction.tokens_after"] = _count_request_tokens(call)
                record_span("compaction", time.perf_counter() - started_at, attributes)

        return compact_with_span

    return decorate


def _count_request_tokens(call: Call) -> int:
    return call.prefix.tokens + sum(count_message_tokens(call))
