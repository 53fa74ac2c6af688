"""Parses spans that follow OpenTelemetry's GenAI conventions, as OTLP JSON or console output."""

from collections.abc import Iterable, Iterator
from typing import Any

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.json_files import parse_embedded_json, parse_json
from langchain_continuity.devtools.logs.traces import TraceSpan, parse_spans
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
from langchain_continuity.text.serialization import dump_compact_json

_INPUT_ATTRIBUTE = "gen_ai.input.messages"
_OUTPUT_ATTRIBUTE = "gen_ai.output.messages"
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow")
# The fields of OTLP that lead to a span, or to the log record of an event.
_LIST_FIELDS = ("resourcespans", "scopespans", "spans", "resourcelogs", "scopelogs", "logrecords")
# For each type of media part, the field that has its data, and that field in LangChain's block.
_MEDIA_FIELDS = frozendict(
    blob=("content", "base64"), uri=("uri", "url"), file=("file_id", "file_id")
)
_SERVER_TOOL_PARTS = ("server_tool_call", "server_tool_call_response")
_NANOSECOND_DIGITS = 20


def is_export(value: Any) -> bool:
    """Return whether `value` is an OTLP request, a span or a list of spans."""
    if isinstance(value, list):
        return bool(value) and is_export(value[0])
    return has_any_field(value, "resourcespans", "resourcelogs") or _is_span(get_fields(value))


def parse_export(values: list[LocatedValue]) -> list[RunFragment]:
    """Return one fragment for each model call in `values`, the top-level values of an export.

    Raises:
        ReadError: A span is invalid, or none has messages.
    """
    fragments = parse_spans(_iter_spans(values))
    if not fragments:
        raise ReadError(
            f"no span has {_INPUT_ATTRIBUTE} and {_OUTPUT_ATTRIBUTE}; enable the capture of "
            "message content in your instrumentation"
        )
    return fragments


def _is_span(fields: dict[str, Any]) -> bool:
    has_span_id = "spanid" in fields or has_any_field(fields.get("context"), "span_id")
    return has_span_id and "attributes" in fields


def _iter_spans(values: Iterable[LocatedValue]) -> Iterator[TraceSpan]:
    for location, value in values:
        if isinstance(value, list):
            yield from _iter_spans(locate_items(value, location, "span"))
            continue
        fields = require_object(value, location, "a span")
        if "attributes" in fields:
            yield _build_span(fields, location)
        for name in _LIST_FIELDS:
            children = require_list(fields.get(name, []), location, name)
            if name in ("spans", "logrecords"):
                yield from _iter_spans(locate_items(children, location, "span"))
            else:
                yield from _iter_spans((location, child) for child in children)


def _build_span(fields: dict[str, Any], location: str) -> TraceSpan:
    attributes = _decode_attributes(fields["attributes"], location)
    # The conventions allow the messages to be in an event of the span instead.
    for event in require_list(fields.get("events", []), location, "events"):
        event_attributes = get_fields(event).get("attributes", {})
        attributes = _decode_attributes(event_attributes, location) | attributes
    identifiers = fields | get_fields(fields.get("context"))
    nanoseconds = get_first_string(fields, "starttimeunixnano", "timeunixnano")
    return TraceSpan(
        location=location,
        span_id=get_first_string(identifiers, "spanid", "span_id"),
        trace_id=get_first_string(identifiers, "traceid", "trace_id"),
        thread_id=get_first_string(attributes, "gen_ai.conversation.id", "session.id"),
        start_time=get_first_string(fields, "start_time") or nanoseconds.zfill(_NANOSECOND_DIGITS),
        name=get_first_string(fields, "name"),
        metadata={},
        record=_extract_model_call(attributes, location),
        is_model_call=attributes.get("gen_ai.operation.name") not in _AGENT_OPERATIONS,
    )


def _decode_attributes(attributes: Any, location: str) -> dict[str, Any]:
    """Return `attributes`, which are an object or OTLP's list of keys and values, as a dict."""
    if isinstance(attributes, dict):
        return attributes
    pairs = (
        require_object(pair, location, "an attribute")
        for pair in require_list(attributes, location, "attributes")
    )
    return {
        get_first_string(pair, "key"): _decode_value(pair.get("value"), location) for pair in pairs
    }


def _decode_value(value: Any, location: str) -> Any:
    """Return the JSON value of an OTLP `AnyValue`."""
    for kind, payload in get_fields(value).items():
        children = get_fields(payload).get("values", [])
        if kind == "kvlistvalue":
            return _decode_attributes(children, location)
        if kind == "arrayvalue":
            children = require_list(children, location, "values")
            return [_decode_value(child, location) for child in children]
        if kind == "intvalue" and isinstance(payload, str):
            return parse_json(payload)  # A 64-bit integer is encoded as a string.
        return payload
    return None


def _get_list_attribute(attributes: dict[str, Any], name: str, location: str) -> list[Any]:
    value = parse_embedded_json(attributes.get(name) or [])
    if isinstance(value, str):
        raise ReadError(
            f"{location}: {name} is not JSON; OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT may have cut it"
        )
    return require_list(value, location, name)


def _extract_model_call(attributes: dict[str, Any], location: str) -> dict[str, Any] | None:
    """Return the request and response in `attributes`, or `None` if either is missing."""
    inputs = _get_list_attribute(attributes, _INPUT_ATTRIBUTE, location)
    outputs = _get_list_attribute(attributes, _OUTPUT_ATTRIBUTE, location)
    if not (inputs and outputs):
        return None
    instructions = _get_list_attribute(attributes, "gen_ai.system_instructions", location)
    inputs = [{"role": "system", "parts": instructions}, *inputs]
    request = {
        "messages": [*_convert_message(message, location) for message in inputs],
        "tools": _get_list_attribute(attributes, "gen_ai.tool.definitions", location),
    }
    # Each output message is one alternative choice.
    response = {"messages": list(_convert_message(outputs[0], location))}
    return {"request": request, "response": response}


def _convert_message(value: Any, location: str) -> Iterator[dict[str, Any]]:
    """Yield the tool results and the unknown parts of a GenAI message, then the message."""
    message = require_object(value, location, "a message")
    blocks = []
    tool_calls = []
    has_results = False
    for part_value in require_list(message.get("parts"), location, "a message's parts"):
        part = require_object(part_value, location, "a message's part")
        part_type = get_first_string(part, "type")
        call_id = get_first_string(part, "id")
        if part_type == "tool_call":
            tool_calls.append({**part, "id": call_id})
        elif part_type == "tool_call_response":
            has_results = True
            content = part.get("response", part.get("result", ""))
            yield {"role": "tool", "tool_call_id": call_id, "content": _convert_result(content)}
        elif block := _convert_content_part(part, part_type):
            blocks.append(block)
        else:
            yield {"type": f"{part_type} part"}
    if blocks or tool_calls or not has_results:
        yield {"role": message.get("role"), "content": blocks, "tool_calls": tool_calls}


def _convert_result(result: Any) -> Any:
    """Return the content of a tool message. A list that is not of content blocks is data."""
    is_data = isinstance(result, list) and not all(has_any_field(item, "type") for item in result)
    return dump_compact_json(result) if is_data else result


def _convert_content_part(part: dict[str, Any], part_type: str) -> dict[str, Any] | None:
    """Return LangChain's content block for `part`, or `None` if its type is unknown."""
    if part_type in ("text", "reasoning"):
        return {"type": part_type, part_type: get_first_string(part, "content")}
    if part_type in _MEDIA_FIELDS:
        source_field, target_field = _MEDIA_FIELDS[part_type]
        modality = part.get("modality")
        return {
            "type": modality if modality in ("image", "audio", "video") else "file",
            "mime_type": get_first_string(part, "mime_type"),
            target_field: get_first_string(part, source_field),
        }
    return part if part_type in _SERVER_TOOL_PARTS else None
