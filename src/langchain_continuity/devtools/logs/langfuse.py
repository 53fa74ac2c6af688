"""Parses Langfuse's traces and observations, from a download, an API response or an export."""

from collections.abc import Iterable, Iterator
from typing import Any

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.json_files import parse_embedded_json
from langchain_continuity.devtools.logs.traces import TraceSpan, extract_final_state, parse_spans
from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    ReadError,
    get_fields,
    get_first_string,
    has_any_field,
    locate_items,
    require_list,
    require_object,
)

_LIST_FIELDS = ("data", "traces", "observations")
_PARENT_FIELDS = ("parentobservationid", "parent_observation_id")


def is_export(value: Any) -> bool:
    """Return whether `value` is a trace or an observation, or a list or an object of them."""
    if isinstance(value, list):
        return bool(value) and is_export(value[0])
    fields = get_fields(value)
    if _is_observation(fields) or _is_trace(fields):
        return True
    return any(is_export(fields[name]) for name in (*_LIST_FIELDS, "trace") if name in fields)


def parse_export(values: list[LocatedValue]) -> list[RunFragment]:
    """Return one fragment for each generation in `values`, the top-level values of an export.

    Raises:
        ReadError: An observation is invalid, or none has messages.
    """
    fragments = parse_spans(_iter_spans(values))
    if not fragments:
        raise ReadError("no Langfuse generation holds messages; export them with input and output")
    return fragments


def _is_observation(fields: dict[str, Any]) -> bool:
    required_fields = (("type",), ("traceid", "trace_id"), ("starttime", "start_time"))
    return all(has_any_field(fields, *names) for names in required_fields)


def _is_trace(fields: dict[str, Any]) -> bool:
    has_trace_field = has_any_field(fields, "observations", "bookmarked", "htmlpath", "html_path")
    return has_trace_field and "id" in fields and "timestamp" in fields


def _iter_spans(values: Iterable[LocatedValue]) -> Iterator[TraceSpan]:
    for location, value in values:
        if isinstance(value, list):
            yield from _iter_spans(locate_items(value, location, "item"))
            continue
        fields = require_object(value, location, "a Langfuse trace or observation")
        if _is_observation(fields) or _is_trace(fields):
            yield _build_span(fields, location)
        elif "trace" in fields:
            yield from _iter_spans([(location, fields["trace"])])
        elif not has_any_field(fields, *_LIST_FIELDS):
            raise ReadError(f"{location}: an observation needs a type, a traceId and a startTime")
        for name in _LIST_FIELDS:
            children = require_list(fields.get(name, []), location, name)
            # A list of traces gives only the IDs of their observations.
            children = [child for child in children if not isinstance(child, str)]
            yield from _iter_spans(locate_items(children, location, "item"))


def _build_span(fields: dict[str, Any], location: str) -> TraceSpan:
    metadata = get_fields(parse_embedded_json(fields.get("metadata")))
    is_generation = get_first_string(fields, "type").upper() == "GENERATION"
    record = None
    if is_generation:
        record = _extract_model_call(fields, location)
    elif not get_first_string(fields, *_PARENT_FIELDS):
        record = extract_final_state(parse_embedded_json(fields.get("output")))
    return TraceSpan(
        location=location,
        span_id=get_first_string(fields, "id"),
        trace_id=get_first_string(fields, "traceid", "trace_id", "id"),
        thread_id=get_first_string(metadata, "thread_id")
        or get_first_string(fields, "sessionid", "session_id"),
        start_time=get_first_string(fields, "starttime", "start_time", "timestamp"),
        name=get_first_string(fields, "name"),
        metadata=metadata,
        record=record,
        is_model_call=is_generation,
    )


def _extract_model_call(fields: dict[str, Any], location: str) -> dict[str, Any] | None:
    """Return the request and response of a generation, or `None` if it failed or is no chat."""
    request = parse_embedded_json(fields.get("input"))
    output = parse_embedded_json(fields.get("output"))
    if not output or fields.get("level") == "ERROR":
        return None
    if isinstance(request, str) and request.startswith(("[{", '{"')):
        raise ReadError(f"{location}: input is incomplete JSON; export it without truncation")
    if isinstance(request, list):
        request = {
            "messages": [item for item in request if not _is_tool_definition(item)],
            "tools": [item["content"] for item in request if _is_tool_definition(item)],
        }
    if not has_any_field(request, "messages", "input"):
        return None
    if has_any_field(output, "role", "choices", "output"):
        return {"request": request, "response": output}
    if has_any_field(output, "type"):
        output = [output]
    return {"request": request, "response": {"output": _convert_output(output)}}


def _convert_output(output: Any) -> Any:
    """Return `output` if it is a list of output items, and otherwise one assistant message."""
    if isinstance(output, list) and all(has_any_field(item, "role", "type") for item in output):
        return output
    return [{"role": "assistant", "content": output}]


def _is_tool_definition(item: Any) -> bool:
    """Return whether `item` is a tool's schema, which Langfuse's callback appends as a message."""
    if not isinstance(item, dict) or item.get("role") != "tool":
        return False
    return "tool_call_id" not in item and isinstance(item.get("content"), dict)
