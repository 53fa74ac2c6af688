"""Parses messages and tool definitions in the OpenAI, Anthropic and LangChain formats.

LangChain's own converters are too strict for a log and too lossy for a replay: they reject a
model's malformed arguments, drop a result's error flag and put a user's text before the results.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import ValidationError

from langchain_continuity.devtools.logs.json_files import parse_json
from langchain_continuity.devtools.logs.responses import ITEM_TYPES, convert_response_items
from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    ReadError,
    format_preview,
    get_fields,
    get_first_string,
    require_list,
    require_object,
)

_MESSAGE_CLASSES: frozendict[str, type[AnyMessage]] = frozendict(
    user=HumanMessage,
    human=HumanMessage,
    assistant=AIMessage,
    ai=AIMessage,
    system=SystemMessage,
    developer=SystemMessage,
    tool=ToolMessage,
)
_TEXT_BLOCK_TYPES = {"text", "input_text", "output_text", "refusal"}
_TOOL_CALL_BLOCK_TYPES = {"tool_use", "tool_call", "function_call"}


def parse_messages(values: Iterable[LocatedValue]) -> list[AnyMessage]:
    """Return the LangChain messages for `values`, which are chat messages or Responses API items.

    Raises:
        ReadError: A value is not a valid message.
    """
    chat_messages = convert_response_items(values)
    return [*_parse_message(value, location) for location, value in chat_messages]


def get_unsupported_type(value: Any) -> str:
    """Return the type of `value` if it is an item but no message, call or result, or else `""`."""
    fields = get_fields(value)
    if fields.get("role") == "exit":
        return "exit"  # The last entry in a list of mini-swe-agent's messages.
    item_type = get_first_string(fields, "type")
    is_message = (
        item_type in ("constructor", "chat", "function")
        or _get_message_class(item_type) is not None
        or ("role" in fields and not fields.keys().isdisjoint(("content", "tool_calls")))
    )
    return "" if is_message or item_type in ITEM_TYPES else item_type


def parse_tool(value: Any, location: str) -> dict[str, Any]:
    """Return a function's `name`, `description` and `parameters`, or a built-in tool's fields.

    Raises:
        ReadError: `value` is not a valid tool definition.
    """
    definition = require_object(value, location, "a tool")
    function = require_object(definition.get("function", definition), location, "a function")
    if "name" not in function and definition.get("type", "function") != "function":
        return definition
    name = function.get("name")
    parameters = function.get("parameters", function.get("input_schema", {}))
    properties = parameters.get("properties", {}) if isinstance(parameters, dict) else None
    if not isinstance(name, str) or not isinstance(properties, dict):
        raise ReadError(f"{location}: a tool needs a name, and parameters that are a JSON schema")
    if not name.isprintable():
        raise ReadError(f"{location}: the name {name[:40]!r} has a control character")
    description = str(function.get("description", ""))
    return {"name": name, "description": description, "parameters": parameters}


def parse_content_blocks(content: Any, location: str) -> list[dict[str, Any]]:
    """Return `content` as a list of blocks, with all text in non-empty blocks of type `text`.

    Raises:
        ReadError: `content` has an invalid or unsupported block.
    """
    if isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        content = [content]
    blocks = []
    for block in content:
        if isinstance(block, str | int | float):
            block = {"type": "text", "text": str(block)}
        if not isinstance(block, dict) or not isinstance(block.get("type", ""), str):
            raise ReadError(f"{location}: {format_preview(block)} is not a content block")
        if "toolUse" in block or "toolResult" in block:
            raise ReadError(f"{location}: Bedrock's Converse format is not read")
        if block.get("type") in _TEXT_BLOCK_TYPES:
            block = {"type": "text", "text": get_first_string(block, "text", "refusal")}
        if block != {"type": "text", "text": ""}:
            blocks.append(block)
    return blocks


def _build_content(blocks: list[dict[str, Any]]) -> str | list[Any]:
    """Return `blocks` joined into a string if all are text, otherwise `blocks` unchanged."""
    if all(block.get("type") == "text" for block in blocks):
        return "\n".join(block["text"] for block in blocks)
    return blocks


def _get_message_class(role: str) -> type[AnyMessage] | None:
    return _MESSAGE_CLASSES.get(role.strip().lower().removesuffix("messagechunk"))


def _unwrap_message(value: Any, location: str) -> tuple[type[AnyMessage], dict[str, Any]]:
    """Return the message class and the fields of `value`, without any serialization envelope."""
    fields = require_object(value, location, "a message")
    role = fields.get("role", fields.get("type"))
    if role == "constructor" and isinstance(fields.get("id"), list):
        # LangChain's `dumpd` format, in which `id` ends with the class name.
        class_name = str(fields["id"][-1:]).strip("[]'")
        role = class_name.removesuffix("Chunk").removesuffix("Message")
    payload = fields.get("kwargs", fields.get("data"))
    if payload and "content" not in fields:
        fields = require_object(payload, location, "a message's fields")
        # A `ChatMessage` has its role in the payload.
        role = fields.get("role", role)
    if "function_call" in fields or role == "function":
        raise ReadError(f"{location}: OpenAI's old function_call format is not read")
    message_class = _get_message_class(str(role))
    if message_class is None:
        actual = 'no role or "messages"' if role is None else f"the role {str(role)[:40]!r}"
        raise ReadError(f"{location}: has {actual}; expected user, assistant, tool or system")
    if "content" not in value and "content" not in fields and message_class is not AIMessage:
        raise ReadError(f"{location}: has no content")
    return message_class, fields


def _parse_message(value: Any, location: str) -> Iterator[AnyMessage]:
    """Yield a `ToolMessage` for each `tool_result` block in `value`, then the message itself."""
    message_class, fields = _unwrap_message(value, location)
    blocks = parse_content_blocks(fields.get("content", ""), location)
    extra_fields: dict[str, Any] = {}
    if message_class is ToolMessage:
        if "tool_call_id" not in fields:
            raise ReadError(f"{location}: a tool message needs a tool_call_id")
        extra_fields = {name: fields[name] for name in ("tool_call_id", "status") if name in fields}
    elif message_class is AIMessage:
        call_blocks = [block for block in blocks if block.get("type") in _TOOL_CALL_BLOCK_TYPES]
        blocks = [block for block in blocks if block.get("type") not in _TOOL_CALL_BLOCK_TYPES]
        tool_calls = _get_tool_call_values(fields, location) or call_blocks
        extra_fields = _parse_tool_calls(tool_calls, location)
    else:
        result_blocks = [block for block in blocks if block.get("type") == "tool_result"]
        blocks = [block for block in blocks if block.get("type") != "tool_result"]
        for block in result_blocks:
            yield from _parse_message(_convert_result_block(block, location), location)
        if result_blocks and not blocks:
            return
    try:
        yield message_class(content=_build_content(blocks), **extra_fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_name = "".join(map(str, first_error["loc"][:1]))
        raise ReadError(f"{location}: {field_name}: {first_error['msg']}") from None


def _convert_result_block(block: dict[str, Any], location: str) -> dict[str, Any]:
    """Return the tool message for an Anthropic `tool_result` block."""
    result = require_object(block, location, "a tool result")
    if "tool_use_id" not in result:
        raise ReadError(f"{location}: a tool_result block needs a tool_use_id")
    return {
        "role": "tool",
        "tool_call_id": result["tool_use_id"],
        "content": result.get("content", ""),
        "status": "error" if result.get("is_error") is True else "success",
    }


def _get_tool_call_values(fields: dict[str, Any], location: str) -> list[Any]:
    """Return the tool calls that an assistant message lists outside its content."""
    tool_calls = [
        *require_list(fields.get(name, []), location, name)
        for name in ("tool_calls", "invalid_tool_calls")
    ]
    # Early versions of LangChain stored tool calls in `additional_kwargs`.
    kwargs = require_object(fields.get("additional_kwargs", {}), location, "additional_kwargs")
    return tool_calls or require_list(kwargs.get("tool_calls", []), location, "tool_calls")


def _parse_tool_calls(values: list[Any], location: str) -> dict[str, Any]:
    """Return the `tool_calls` and `invalid_tool_calls` arguments of `AIMessage`."""
    valid_calls = []
    invalid_calls = []
    for value in values:
        call = require_object(value, location, "a tool call")
        function = require_object(call.get("function", call), location, "a function")
        name = function.get("name")
        if not isinstance(name, str) or call.keys().isdisjoint(("call_id", "id")):
            raise ReadError(f"{location}: a tool call needs a name and an id")
        call_id = get_first_string(call, "call_id", "id")
        raw_args = function.get("arguments", function.get("args", function.get("input"))) or {}
        args = parse_json(raw_args) if isinstance(raw_args, str) else raw_args
        if isinstance(args, dict):
            valid_calls.append({"id": call_id, "name": name, "args": args})
        else:
            # Models do produce malformed arguments, so this is not an error in the log.
            invalid_calls.append(
                {"id": call_id, "name": name, "args": str(raw_args), "error": None}
            )
    return {"tool_calls": valid_calls, "invalid_tool_calls": invalid_calls}
