"""Parses message lists, and request bodies with or without their responses."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, takewhile
from operator import not_
from typing import Any

from langchain_core.messages import AnyMessage

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.messages import (
    get_unsupported_type,
    parse_messages,
    parse_tool,
)
from langchain_continuity.devtools.logs.responses import mark_hosted_calls
from langchain_continuity.devtools.logs.run import Run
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

THREAD_ID_FIELDS = ("thread_id", "session_id", "conversation_id")


def parse_records(values: list[LocatedValue], default_name: str) -> list[RunFragment]:
    """Return the fragments in a file of records, or one fragment for a file of single messages.

    Args:
        values: The top-level values of the file.
        default_name: The name of a run that has no ID.

    Raises:
        ReadError: A value is invalid, or `values` has both records and single messages.
    """
    records: list[LocatedValue] = []
    single_messages: list[LocatedValue] = []
    for location, value in values:
        if isinstance(value, list) and value and all(map(_is_record, value)):
            records += locate_items(value, location, "run")
        elif _is_record(value):
            records.append((location, value))
        else:
            single_messages.append((location, value))
        if records and single_messages:
            # A value that is neither a record nor a message raises a more specific error here.
            parse_run(single_messages, default_name)
            raise ReadError(f"{location}: single messages and whole runs are mixed")
    if single_messages:
        return [RunFragment(parse_run(single_messages, default_name))]
    fragments = []
    for number, (location, value) in enumerate(records, 1):
        name = f"{default_name} #{number}" if len(records) > 1 else default_name
        fragments.append(parse_record(value, location, name))
    return fragments


def parse_record(value: Any, location: str, default_name: str) -> RunFragment:
    """Return the fragment for one record.

    Args:
        value: A message list, a request body, or an object with `request` and `response`.
        location: The location of `value`, for error messages.
        default_name: The name of the run if the record has no ID.

    Raises:
        ReadError: The record is invalid.
    """
    if isinstance(value, list):
        value = {"messages": value}
    record = require_object(value, location, "a run")
    request = require_object(record.get("request", record), location, "a request")
    input_items = _locate_input_items(request, location)
    response = get_fields(record.get("response", record if "input" in record else None))
    output_values = mark_hosted_calls(_extract_output(response, location))
    output_items = locate_items(output_values, location, "output")
    definitions = require_list(request.get("tools", []), location, "tools")
    tools = [
        parse_tool(definition, tool_location)
        for tool_location, definition in locate_items(definitions, location, "tool")
    ]
    thread_id = get_first_string(record, *THREAD_ID_FIELDS)
    name = thread_id or get_first_string(record, "id", "task_id") or default_name
    run = parse_run(input_items, name)
    output_messages, skipped_outputs = _parse_items(output_items)
    return RunFragment(
        run._replace(
            messages=run.messages + output_messages,
            tools=tools,
            skipped_items=skipped_outputs + Counter(run.skipped_items),
        ),
        thread_id,
        response_id=get_first_string(response, "id"),
        previous_response_id=get_first_string(request, "previous_response_id"),
        failed=not output_messages and ("response" in record or "error" in record),
    )


def parse_run(items: Sequence[LocatedValue], name: str) -> Run:
    """Return the run for a list of messages or Responses API items.

    Raises:
        ReadError: An item of a supported type is invalid.
    """
    messages, skipped_items = _parse_items(items)
    return build_run(messages, name)._replace(skipped_items=skipped_items)


def _parse_items(items: Sequence[LocatedValue]) -> tuple[list[AnyMessage], Counter[str]]:
    """Return the messages in `items`, and the number of unsupported items of each type."""
    unsupported_types = [get_unsupported_type(value) for _, value in items]
    supported_items = compress(items, map(not_, unsupported_types))
    return parse_messages(supported_items), Counter(filter(None, unsupported_types))


def build_run(messages: list[AnyMessage], name: str) -> Run:
    """Return a run whose system prompt is the text of the leading system `messages`."""
    system_messages = list(takewhile(lambda message: message.type == "system", messages))
    system_prompt = "\n".join(message.text for message in system_messages if message.text)
    return Run(messages[len(system_messages) :], system_prompt, name=name)


def _is_record(value: Any) -> bool:
    if isinstance(value, list) or has_any_field(value, "messages"):
        return True
    return has_any_field(value, "input", "request") and not has_any_field(value, "role", "call_id")


def _locate_input_items(request: dict[str, Any], location: str) -> list[LocatedValue]:
    """Return the items of `request`, starting with a system message that may be empty."""
    values = request.get("messages", request.get("input"))
    if "messages" not in request and isinstance(values, str):
        values = [{"role": "user", "content": values}]
    system_prompt = request.get("system", request.get("instructions", ""))
    if not isinstance(system_prompt, str | list):
        raise ReadError(f"{location}: system must be text")
    system_value = {"role": "system", "content": system_prompt}
    values = require_list(values, location, "messages")
    return [(f"{location}, system", system_value), *locate_items(values, location, "message")]


def _extract_output(response: dict[str, Any], location: str) -> list[Any]:
    """Return the output of a LangChain, OpenAI or Anthropic `response`. A failed call has none."""
    if "role" in response:
        return [response]
    for name in ("generations", "choices"):
        choices = require_list(response.get(name, []), location, name)
        if not choices:
            continue
        first_choice = choices[0]
        if first_choice and isinstance(first_choice, list):
            # LangChain has one list of generations for each prompt.
            first_choice = first_choice[0]
        choice = require_object(first_choice, location, "an answer")
        return [choice.get("message", {"role": "assistant", "content": choice.get("text")})]
    output = response.get("output", response.get("messages", response.get("message", [])))
    if isinstance(output, dict):
        return _extract_output(get_fields(output), location) or [output]
    if isinstance(output, list):
        return output
    return [{"role": "assistant", "content": output}]
