"""What the exports of tracing services have in common: one span for each model call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.request_logs import parse_record
from langchain_continuity.devtools.logs.validation import get_first_string


class TraceSpan(NamedTuple):
    """A span of a trace, independent of the service that exported it."""

    location: str
    span_id: str
    trace_id: str
    thread_id: str
    """May be empty if another span of the trace has it."""
    start_time: str
    name: str
    metadata: dict[str, Any]
    """The metadata of the LangChain run, if the service keeps it."""
    record: dict[str, Any] | None
    """The span's messages, as `parse_record` reads them, or `None` if it has none."""
    is_model_call: bool
    """If false, `record` holds the messages that a whole run ended with."""


def parse_spans(spans: Iterable[TraceSpan]) -> list[RunFragment]:
    """Return a fragment for each span that has messages, except the calls that middlewares made.

    Raises:
        ReadError: The messages of a span are invalid.
    """
    spans = list(spans)
    thread_ids_by_trace = {span.trace_id: span.thread_id for span in spans if span.thread_id}
    traces_with_calls = {span.trace_id for span in spans if span.is_model_call and span.record}
    fragments = []
    for span in spans:
        is_redundant = not span.is_model_call and span.trace_id in traces_with_calls
        if span.record is None or is_redundant or _is_auxiliary_call(span):
            continue
        thread_id = span.thread_id or thread_ids_by_trace.get(span.trace_id, "")
        namespace = get_first_string(span.metadata, "langgraph_checkpoint_ns").rpartition("|")[0]
        name = "/".join(filter(None, (thread_id or span.trace_id, namespace)))
        fragment = parse_record(span.record, span.location, name)._replace(
            thread_id=thread_id,
            trace_id=span.trace_id,
            span_id=span.span_id,
            start_time=span.start_time.replace(" ", "T").removesuffix("Z"),
            is_final_state=not span.is_model_call,
        )
        fragments.append(fragment)
    return fragments


def extract_final_state(output: Any) -> dict[str, Any] | None:
    """Return the record for the `output` of a graph, or `None` if it has no `messages`."""
    if isinstance(output, dict) and "messages" in output:
        return {"messages": output["messages"]}
    return None


def _is_auxiliary_call(span: TraceSpan) -> bool:
    return "lc_source" in span.metadata or span.name.startswith("continuity ")
