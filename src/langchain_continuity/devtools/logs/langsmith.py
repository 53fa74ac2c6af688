"""Parses LangSmith exports, flat or nested. Each model call becomes one run fragment."""

from collections.abc import Iterable, Iterator
from typing import Any

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.json_files import parse_json
from langchain_continuity.devtools.logs.request_logs import THREAD_ID_FIELDS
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

_CHILD_RUN_FIELDS = ("runs", "traces", "child_runs")


def is_export(value: Any) -> bool:
    """Return whether `value` is a LangSmith run, or a list or an object that contains runs."""
    if isinstance(value, list):
        return bool(value) and is_export(value[0])
    fields = get_fields(value)
    children = (fields[name] for name in _CHILD_RUN_FIELDS if name in fields)
    return "run_type" in fields or any(map(is_export, children))


def parse_export(values: list[LocatedValue]) -> list[RunFragment]:
    """Return one fragment for each model call in `values`, the top-level values of an export.

    Raises:
        ReadError: A run is invalid, or no run has messages.
    """
    fragments = parse_spans(
        _build_span(run, location) for location, run in _flatten_runs(values, "")
    )
    if not fragments:
        raise ReadError("no LangSmith run holds messages; export them with inputs and outputs")
    return fragments


def _flatten_runs(values: Iterable[LocatedValue], parent_trace_id: str) -> Iterator[LocatedValue]:
    """Yield every run in `values` and their descendants, normalized by `_normalize_run`."""
    for location, value in values:
        if isinstance(value, list):
            yield from _flatten_runs(locate_items(value, location, "run"), parent_trace_id)
            continue
        run = require_object(value, location, "a LangSmith run")
        trace_id = (
            get_first_string(run, "trace_id")
            or parent_trace_id
            or get_first_string(run, "id", "run_id")
        )
        if "run_type" in run:
            yield location, _normalize_run(run, trace_id, location)
        elif not has_any_field(run, *_CHILD_RUN_FIELDS):
            raise ReadError(f"{location}: a LangSmith run needs a run_type")
        for name in _CHILD_RUN_FIELDS:
            children = require_list(run.get(name, []), location, name)
            yield from _flatten_runs(locate_items(children, location, "run"), trace_id)


def _normalize_run(run: dict[str, Any], trace_id: str, location: str) -> dict[str, Any]:
    """Return `run` with `trace_id`, and with `inputs`, `outputs`, `extra`, `metadata` as dicts."""
    objects = {name: _parse_object(run, name, location) for name in ("inputs", "outputs", "extra")}
    metadata = _parse_object(objects["extra"], "metadata", location)
    # The LangSmith command line writes the metadata to these top-level fields.
    for name in ("metadata", "custom_metadata"):
        metadata |= _parse_object(run, name, location)
    return {**run, **objects, "metadata": metadata, "trace_id": trace_id}


def _parse_object(fields: dict[str, Any], name: str, location: str) -> dict[str, Any]:
    """Return the object in `fields[name]`, which a bulk export stores as a JSON string."""
    value = fields.get(name, {})
    if isinstance(value, str):
        if value.strip() in ("", "null"):
            return {}
        parsed = parse_json(value)
        if parsed is not None:
            value = parsed
    return require_object(value, location, f"an object as {name}")


def _build_span(run: dict[str, Any], location: str) -> TraceSpan:
    is_model_call = run["run_type"] == "llm"
    record = None
    if is_model_call:
        record = _extract_model_call(run, location)
    elif "parent_run_id" not in run:
        record = extract_final_state(run["outputs"])
    return TraceSpan(
        location=location,
        span_id=get_first_string(run, "id", "run_id"),
        trace_id=run["trace_id"],
        # The top-level `session_id` of a run identifies its project, not its thread.
        thread_id=get_first_string(run["metadata"], *THREAD_ID_FIELDS)
        or get_first_string(run, "thread_id"),
        start_time=get_first_string(run, "start_time"),
        name=get_first_string(run, "name"),
        metadata=run["metadata"],
        record=record,
        is_model_call=is_model_call,
    )


def _extract_model_call(run: dict[str, Any], location: str) -> dict[str, Any] | None:
    """Return the request and response of `run`, or `None` if it failed or is no chat."""
    request = dict(run["inputs"])
    if not run["outputs"] or not has_any_field(request, "messages", "input"):
        return None
    batch = request.get("messages")
    if isinstance(batch, list) and batch and isinstance(batch[0], list):
        request["messages"] = batch[0]
    if tools := _parse_object(run["extra"], "invocation_params", location).get("tools"):
        request.setdefault("tools", tools)
    return {"request": request, "response": run["outputs"]}
