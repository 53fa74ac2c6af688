"""Finds the existing cache breakpoints of a request, and the positions that benefit from one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import AnyMessage
from langchain_core.tools import BaseTool

from langchain_continuity.messages.content import (
    CACHE_BREAKPOINT_KEYS,
    CACHE_CONTROL,
    normalize_blocks,
)

STABLE_PREFIX_KEY = "continuity_lasting"
"""A key in the `response_metadata` of a message that the next compaction is likely to retain."""

type ModelInput = tuple[list[AnyMessage], dict[str, Any]]
"""The messages and the keyword arguments with which a model is invoked."""


def find_breakpoints(messages: Iterable[AnyMessage], tools: Iterable[Any]) -> list[Any]:
    """Return the value of each cache breakpoint in `messages` and `tools`."""
    blocks = [*message.content for message in messages if isinstance(message.content, list)]
    return [*_iter_breakpoints(item) for item in (*blocks, *tools)]


def _iter_breakpoints(item: Any) -> Iterator[Any]:
    """Yield the breakpoints of `item`, a content block or a tool, including nested ones."""
    if not isinstance(item, dict):
        return
    for key in CACHE_BREAKPOINT_KEYS:
        if item.get(key):
            yield item[key]
    for key in ("extras", "value"):
        yield from _iter_breakpoints(item.get(key))
    nested_content = item.get("content")
    if isinstance(nested_content, list):
        for block in nested_content:
            yield from _iter_breakpoints(block)


def find_system_prompt_end(messages: Sequence[AnyMessage]) -> list[int]:
    """Return a list with the index of the last leading system message, if it ends in text."""
    system_count = 0
    while system_count < len(messages) and messages[system_count].type == "system":
        system_count += 1
    if system_count and has_trailing_text(messages[system_count - 1]):
        return [system_count - 1]
    return []


def find_stable_prefix_ends(messages: Sequence[AnyMessage]) -> list[int]:
    """Return the index of the compacted history's last message, then of the user message before it.

    The last of all `messages` is excluded, because it always has a breakpoint.
    """
    stable_indexes = [
        index
        for index, message in enumerate(messages)
        if STABLE_PREFIX_KEY in message.response_metadata
    ]
    if not stable_indexes:
        return []
    last_stable_index = stable_indexes[-1]
    user_indexes = [index for index in range(last_stable_index) if messages[index].type == "human"]
    return [
        index
        for index in (last_stable_index, *user_indexes[-1:])
        if index < len(messages) - 1 and has_trailing_text(messages[index])
    ]


def has_trailing_text(message: AnyMessage) -> bool:
    """Return whether the last block of `message` is non-blank text, which accepts a breakpoint."""
    blocks = normalize_blocks(message.content)
    if not blocks:
        return False
    last_block = blocks[-1]
    return last_block.get("type") == "text" and bool(last_block.get("text", "").strip())


def insert_breakpoints(
    messages: Sequence[AnyMessage],
    message_indexes: Iterable[int],
    add_breakpoint: Callable[[Any], list[Any]],
) -> list[AnyMessage]:
    """Return a copy of `messages` with a breakpoint at the end of selected messages.

    Args:
        messages: The messages of the request. They are not modified.
        message_indexes: The indexes of the messages that get a breakpoint.
        add_breakpoint: Takes the last block of a message and returns the blocks that replace it.
    """
    updated_messages = list(messages)
    for message_index in message_indexes:
        message = updated_messages[message_index]
        *leading_blocks, last_block = normalize_blocks(message.content)
        content = [*leading_blocks, *add_breakpoint(last_block)]
        updated_messages[message_index] = message.model_copy(update={"content": content})
    return updated_messages


def find_tool_cache_control(tools: Sequence[BaseTool | dict[str, Any]]) -> object:
    """Return the `cache_control` value of the last of `tools` that has one, or None."""
    for tool in reversed(tools):
        extras = tool if isinstance(tool, dict) else tool.extras
        if extras and CACHE_CONTROL in extras:
            return extras[CACHE_CONTROL]
    return None


def add_tool_cache_control(tool: BaseTool, cache_control: object) -> BaseTool:
    """Return a copy of `tool` with `cache_control` in its `extras`."""
    extras = {**(tool.extras or {}), CACHE_CONTROL: cache_control}
    return tool.model_copy(update={"extras": extras})
