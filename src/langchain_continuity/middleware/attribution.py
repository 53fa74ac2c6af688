"""Guards a tool call: checks the tenant, and attributes no text of a tool or model to the user."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import cast

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.types import Command

from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, FROM_TOOL_KEY, get_role
from langchain_continuity.middleware.base import ContinuityMiddleware, cache_signature
from langchain_continuity.middleware.delegation import set_parent_messages
from langchain_continuity.middleware.pipeline import AsyncToolHandler, ToolHandler, ToolResult
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.state.refusals import check_run_tenant


class AttributingMiddleware(ContinuityMiddleware):
    """The base class of the middlewares that depend on the author of a message.

    In the transcript, a `HumanMessage` from a tool's `Command` is indistinguishable from a user
    turn after an interrupted run. It can only be attributed during the tool call.
    """

    @cache_signature
    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        with run_blocking(_enter_tool_call(request, BLOCKING)):
            return _attribute_result(request, handler(request))

    @cache_signature
    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        with await _enter_tool_call(request, ASYNC):
            return _attribute_result(request, await handler(request))


async def _enter_tool_call(request: ToolCallRequest, io: IO) -> AbstractContextManager[None]:
    """Check the tenant, and return the context in which a subagent recognizes its task.

    A resumed run executes its pending tool calls before any model call has checked the tenant.
    """
    record_store = RecordStore(request.state.get(CONTINUITY_KEY))
    await check_run_tenant(io, request.runtime, request.state, record_store)
    return set_parent_messages(request.state["messages"])


def _attribute_result(request: ToolCallRequest, result: ToolResult) -> ToolResult:
    """Return `result` with the tool's name attached to each user message that it adds."""
    # A tool may return a list of results, although LangChain's annotation omits that.
    results = cast(object, result)
    if isinstance(results, list):
        return cast(ToolResult, [_attribute_result(request, item) for item in results])
    if not isinstance(result, Command) or not isinstance(result.update, dict):
        return result
    added_messages = result.update.get("messages")
    if not isinstance(added_messages, list):
        return result
    # A tool that transfers control to another agent repeats the thread's existing messages.
    existing_content = {message.id: message.content for message in request.state["messages"]}

    def attribute_message(message: BaseMessage) -> BaseMessage:
        if get_role(message) != "user" or existing_content.get(message.id) == message.content:
            return message
        additional_kwargs = {
            **message.additional_kwargs,
            CONTINUITY_KEY: {FROM_TOOL_KEY: request.tool_call["name"]},
        }
        return message.model_copy(update={"additional_kwargs": additional_kwargs})

    messages = [attribute_message(message) for message in convert_to_messages(added_messages)]
    return replace(result, update={**result.update, "messages": messages})
