"""Removes messages and tool call arguments, keeping each tool call paired with its result."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from langchain_core.messages import AnyMessage, RemoveMessage

from langchain_continuity.messages.parsed_message import parse_message

type _CallEditor = Callable[[dict[str, Any]], dict[str, Any] | None]

_EMPTY_ARGUMENTS = frozendict(args={}, input={}, arguments="{}", partial_json="{}")
"""The keys under which providers store a call's arguments, each with its empty value."""
_NESTED_CALL_KEYS = ("function", "toolUse", "value")
"""The keys under which OpenAI, Bedrock and `non_standard` blocks nest a call."""
_TOOL_CALL_FIELDS = ("content", "tool_calls", "invalid_tool_calls")


def remove_messages(
    messages: Sequence[AnyMessage], message_ids: Container[str | None]
) -> list[AnyMessage]:
    """Return `messages` without those in `message_ids`.

    The results of a removed message's tool calls are removed too. So is the call of a removed
    result, and its assistant message if nothing else is left of it.
    """
    remaining: dict[int, AnyMessage] = {}
    assistant_index = -1
    for message_index, message in enumerate(messages):
        if message.type == "ai":
            assistant_index = message_index
        tool_call_id = vars(message).get("tool_call_id")
        is_paired = assistant_index >= 0 and tool_call_id in _get_call_ids(
            messages[assistant_index]
        )
        if is_paired and assistant_index not in remaining:
            continue
        if message.id not in message_ids:
            remaining[message_index] = message
        elif is_paired:
            caller = _edit_tool_calls(remaining[assistant_index], {tool_call_id}, lambda _: None)
            remaining[assistant_index] = caller
            if parse_message(caller).is_blank:
                del remaining[assistant_index]
    return list(remaining.values())


def clear_call_arguments(message: AnyMessage, tool_call_ids: Container[str | None]) -> AnyMessage:
    """Return a copy of the assistant `message` in which `tool_call_ids` have no arguments."""
    return _edit_tool_calls(message, tool_call_ids, _clear_arguments)


def diff_messages(old: Sequence[AnyMessage], new: Sequence[AnyMessage]) -> list[Any]:
    """Return the update that turns `old` into `new`, which must add no message to it."""
    new_by_id = {message.id: message for message in new}
    updates: list[Any] = []
    for message in old:
        replacement = new_by_id.get(message.id)
        if replacement is None:
            updates.append(RemoveMessage(id=message.id or ""))
        elif not has_equal_content(message, replacement):
            updates.append(replacement)
    return updates


def has_equal_content(left: AnyMessage, right: AnyMessage) -> bool:
    """Return whether two messages have the same content and tool calls."""
    return all(vars(left).get(name) == vars(right).get(name) for name in _TOOL_CALL_FIELDS)


def _get_call_ids(message: Any) -> set[str]:
    calls = (*message.tool_calls, *message.invalid_tool_calls)
    return {call["id"] for call in calls if call["id"] is not None}


def _edit_tool_calls(
    message: AnyMessage, tool_call_ids: Container[str | None], edit_call: _CallEditor
) -> AnyMessage:
    """Apply `edit_call` to each copy of a call: providers repeat it in the content and kwargs."""

    def edit_items(items: Any) -> Any:
        if not isinstance(items, list):
            return items
        edited = (edit_call(item) if _is_call_in(item, tool_call_ids) else item for item in items)
        return [item for item in edited if item is not None]

    update = {name: edit_items(vars(message)[name]) for name in _TOOL_CALL_FIELDS}
    additional_kwargs = dict(message.additional_kwargs)
    # Gemini's adapter keeps an unused copy of the last call here.
    additional_kwargs.pop("function_call", None)
    if raw_calls := edit_items(additional_kwargs.pop("tool_calls", None)):
        additional_kwargs["tool_calls"] = raw_calls
    update |= {"content": update["content"] or "", "additional_kwargs": additional_kwargs}
    return message.model_copy(update=update)


def _is_call_in(item: Any, tool_call_ids: Container[str | None]) -> bool:
    if not isinstance(item, dict):
        return False
    call_id = item.get("call_id") or item.get("toolUseId") or item.get("id")
    if isinstance(call_id, str):
        return call_id in tool_call_ids
    return any(_is_call_in(item.get(key), tool_call_ids) for key in _NESTED_CALL_KEYS)


def _clear_arguments(call: dict[str, Any]) -> dict[str, Any]:
    cleared = call | {key: value for key, value in _EMPTY_ARGUMENTS.items() if key in call}
    for key in _NESTED_CALL_KEYS:
        if isinstance(call.get(key), dict):
            cleared[key] = _clear_arguments(call[key])
    return cleared
