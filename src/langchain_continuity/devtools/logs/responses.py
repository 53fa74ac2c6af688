"""Converts the items of OpenAI's Responses API to chat messages."""

from collections.abc import Iterable, Iterator
from typing import Any

from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    ReadError,
    get_fields,
    get_first_string,
    require_object,
)

# The provider executes these itself, so they are content of a response and no result follows.
_HOSTED_ITEM_TYPES = {
    "reasoning",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "tool_search_call",
    "tool_search_output",
    "mcp_list_tools",
    "mcp_call",
    "mcp_approval_request",
    "program",
    "program_output",
}
_CLIENT_CALL_TYPES = {
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
}
_CLIENT_ITEM_TYPES = {*_CLIENT_CALL_TYPES, *(f"{name}_output" for name in _CLIENT_CALL_TYPES)}
ITEM_TYPES = frozenset({"message", "item_reference", *_HOSTED_ITEM_TYPES, *_CLIENT_ITEM_TYPES})
"""The types of item that `convert_response_items` reads."""


def convert_response_items(values: Iterable[LocatedValue]) -> Iterator[LocatedValue]:
    """Yield chat messages for `values`. A value that is not a Responses API item passes through.

    Consecutive output items (reasoning, text and tool calls) become one assistant message.

    Raises:
        ReadError: An item is invalid, or is a reference to an item that the log does not contain.
    """
    response: dict[str, Any] | None = None
    response_location = ""
    hosted_call_ids: set[str] = set()
    for location, value in values:
        item = require_object(value, location, "a message")
        item_type = get_first_string(item, "type")
        if item_type == "item_reference":
            raise ReadError(f"{location}: refers to an item that OpenAI stores and the log lacks")
        call_id = get_first_string(item, "call_id")
        if call_id and _is_hosted_shell_call(item):
            hosted_call_ids.add(call_id)
        is_hosted = call_id in hosted_call_ids or (
            item_type in _HOSTED_ITEM_TYPES and item.get("execution") != "client"
        )
        output = ("content", [item]) if is_hosted else _convert_output_item(item, location)
        if output:
            if response is None:
                response = {"role": "assistant", "content": [], "tool_calls": []}
                response_location = location
            field_name, field_values = output
            response[field_name] += field_values
            continue
        if response:
            yield response_location, response
            response = None
        if item_type.endswith("_output"):
            yield location, _convert_call_output(item, location)
        else:
            yield location, value
    if response:
        yield response_location, response


def mark_hosted_calls(output: list[Any]) -> list[Any]:
    """Return the `output` of one response, with a container for each shell call that it answers."""
    answered_ids = [
        item.get("call_id")
        for item in map(get_fields, output)
        if item.get("type") == "shell_call_output"
    ]
    return [
        {**item, "environment": {"type": "container_reference"}}
        if get_fields(item).get("type") == "shell_call" and item.get("call_id") in answered_ids
        else item
        for item in output
    ]


def _is_hosted_shell_call(item: dict[str, Any]) -> bool:
    environment_type = get_first_string(get_fields(item.get("environment")), "type")
    return item.get("type") == "shell_call" and environment_type.startswith("container")


def _convert_output_item(item: dict[str, Any], location: str) -> tuple[str, list[Any]] | None:
    """Return the assistant message field that `item` extends and the values to append to it.

    Return `None` if `item` is not model output.
    """
    item_type = get_first_string(item, "type")
    if item_type.endswith("_call"):
        if "call_id" not in item:
            raise ReadError(f"{location}: a {item_type[:40]!r} item needs a call_id")
        default_name = None if item_type == "function_call" else item_type.removesuffix("_call")
        default_args = {key: item[key] for key in ("input", "action", "operation") if key in item}
        tool_call = {
            "id": item["call_id"],
            "name": item.get("name", default_name),
            "args": item.get("arguments", default_args),
        }
        return "tool_calls", [tool_call]
    # Anthropic's responses also have the type "message", but each is complete and has a `model`.
    if item_type == "message" and item.get("role") == "assistant" and "model" not in item:
        content = item.get("content", [])
        return "content", content if isinstance(content, list) else [content]
    return None


def _convert_call_output(item: dict[str, Any], location: str) -> dict[str, Any]:
    call_id = get_first_string(item, "call_id", "id")
    if item["type"] == "tool_search_output":
        item = {**item, "output": {"tools": item.get("tools", [])}}
    if not call_id or "output" not in item:
        raise ReadError(f"{location}: a call's output needs a call_id and an output")
    output = item["output"]
    if item["type"] == "computer_call_output":
        output = [{"type": "input_image"}]
    elif item["type"] == "shell_call_output" and isinstance(output, list):
        streams = map(get_fields, output)
        output = [
            get_first_string(chunk, name) for chunk in streams for name in ("stdout", "stderr")
        ]
    return {"role": "tool", "tool_call_id": call_id, "content": output}
