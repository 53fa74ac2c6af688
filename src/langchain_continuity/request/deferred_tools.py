"""Omits `recall` and `note_fact` until they are needed, so that a short thread is unchanged."""

import json
from collections.abc import Sequence
from typing import Any, Self

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

from langchain_continuity import providers
from langchain_continuity.messages.content import CACHE_CONTROL
from langchain_continuity.providers.base import get_model_profile
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import Tool, get_tool_name, serialize_tool_schema
from langchain_continuity.request.reasons import PrefixBreak
from langchain_continuity.request.records import (
    ContextInjection,
    CutoffRecord,
    MessageOverride,
    OmittedMediaRecord,
)
from langchain_continuity.state.record_store import CompactionEvent, Record
from langchain_continuity.text.markup import NOTE_FACT, RECALL

_DEFERRABLE_NAMES = (RECALL, NOTE_FACT)


class EnabledToolsRecord(Record):
    """The builtin tools that were added to `request.tools`. They stay for the whole thread."""

    family = "tools_offered"

    names: list[str]


class ToolAddition(ContextInjection):
    """Adds tools through a message, which leaves the cached prefix unchanged."""

    section = "tools"
    is_optional = False

    names: list[str]

    def after_compaction(self, compaction: CompactionEvent) -> Self:
        message_index = max(self.message_index, compaction.cutoff_index)
        return self.model_copy(update={"message_index": message_index})


class BuiltinToolAddition(ToolAddition):
    family = "own_tool_note"


def build_tool_addition_blocks(
    model: BaseChatModel, tools: Sequence[BaseTool]
) -> list[dict[str, Any]] | None:
    """Return message blocks that add `tools`, or `None` if they must go in `request.tools`."""
    if not get_model_profile(model).get("mid_conversation_tools"):
        return None
    functions = [json.loads(serialize_tool_schema(tool)).get("function") for tool in tools]
    # Only the adapter can serialize a tool with a provider-specific type or options.
    has_provider_options = any(set(tool.extras or ()) - {CACHE_CONTROL} for tool in tools)
    if has_provider_options or not all(functions):
        return None
    return providers.get_provider(model).build_tool_addition_blocks(functions)


def defer_tools(call: Call) -> None:
    """Remove the deferrable tools from the request, then add back those already enabled."""
    tools = call.request.tools
    deferred = [tool for tool in tools if isinstance(tool, BaseTool) and _is_deferrable(tool)]
    if not deferred:
        return
    deferred_ids = set(map(id, deferred))
    call.deferred_tools = deferred
    call.request = call.request.override(
        tools=[tool for tool in tools if id(tool) not in deferred_ids]
    )

    enabled_names = _get_enabled_names(call)
    for addition in call.ledger.all(BuiltinToolAddition):
        added_tools = _find_deferred_tools(call, addition.names)
        if addition.blocks == build_tool_addition_blocks(call.request.model, added_tools):
            _mark_added_by_message(call, addition.names)
        else:  # The blocks were built for another provider.
            call.remove_injections([addition], PrefixBreak.TOOLS)
            enabled_names += addition.names
    _add_to_tool_list(call, enabled_names)

    if _has_omitted_content(call):
        enable_tools(call, RECALL)


def enable_tools(call: Call, *names: str) -> None:
    """Make the deferred tools in `names` available for the rest of the thread."""
    tools = _find_deferred_tools(call, names)
    if not tools:
        return
    new_names = [tool.name for tool in tools]
    blocks = None
    # Before the first request there is no cached prefix to preserve, and no message may follow a
    # pending server tool call.
    if call.sent_count and not call.transcript.parsed_messages[-1].provider_state.pending_call_ids:
        blocks = build_tool_addition_blocks(call.request.model, tools)
    if blocks:
        call.add_injection(
            BuiltinToolAddition, (), "+".join(new_names), blocks=blocks, names=new_names
        )
        _mark_added_by_message(call, new_names)
    else:
        _add_to_tool_list(call, new_names)


def restore_enabled_tools(call: Call, request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Return `request` with the builtin tools that were enabled after it was created.

    A retry between two of the library's middlewares repeats such an earlier request.
    """
    if request.tools is call.request.tools:
        return request
    present_names = set(map(get_tool_name, request.tools))
    missing_tools = [
        tool
        for tool in call.request.tools
        if _is_deferrable(tool) and get_tool_name(tool) not in present_names
    ]
    return request.override(tools=[*request.tools, *missing_tools]) if missing_tools else request


def _is_deferrable(tool: Tool) -> bool:
    return get_tool_name(tool) in _DEFERRABLE_NAMES and is_builtin_tool(tool)


def _has_omitted_content(call: Call) -> bool:
    """Return whether the request omits anything that `recall` can retrieve."""
    preamble = call.transcript.parsed_messages[: call.transcript.preamble_count]
    return (
        any(parsed.role == "packet" for parsed in preamble)
        or call.ledger.has_records(CutoffRecord)
        or call.ledger.has_records(OmittedMediaRecord)
        or any(override.omits_content for override in call.ledger.all(MessageOverride))
    )


def _get_enabled_names(call: Call) -> list[str]:
    record = call.ledger.get(EnabledToolsRecord)
    return list(record.names) if record else []


def _find_deferred_tools(call: Call, names: Sequence[str]) -> list[BaseTool]:
    return [tool for name in names for tool in call.deferred_tools if tool.name == name]


def _pop_deferred_tools(call: Call, names: Sequence[str]) -> list[BaseTool]:
    tools = _find_deferred_tools(call, names)
    call.deferred_tools = [tool for tool in call.deferred_tools if tool.name not in names]
    return tools


def _mark_added_by_message(call: Call, names: Sequence[str]) -> None:
    call.log.added_tools += [tool.name for tool in _pop_deferred_tools(call, names)]


def _add_to_tool_list(call: Call, names: Sequence[str]) -> None:
    """Move the deferred tools in `names` to `request.tools`, and record that for later calls."""
    if tools := _pop_deferred_tools(call, names):
        call.request = call.request.override(tools=[*call.request.tools, *tools])
        enabled_names = dict.fromkeys([*_get_enabled_names(call), *names])
        call.ledger.put(EnabledToolsRecord(names=list(enabled_names)))
