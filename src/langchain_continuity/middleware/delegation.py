"""Marks the input of an agent that runs inside a tool call as a task, which no user wrote.

Most subagents, including those of deep agents, receive their task as a `HumanMessage`. Unmarked, it
would let the parent's model, or any text that the model has read, act with the user's authority.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AnyMessage

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, get_role
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.request.report_builder import get_run_config

TOOL_CALL_ID_METADATA_KEY = "lc_tool_call_id"
"""LangGraph sets this key in the metadata of everything that runs inside a tool call."""

_PARENT_MESSAGES: ContextVar[Sequence[AnyMessage] | None] = ContextVar(
    "continuity_parent_messages", default=None
)


@contextmanager
def set_parent_messages(messages: Sequence[AnyMessage]) -> Iterator[None]:
    """Declare `messages` as the thread of the agent whose tool call runs in this context."""
    with _PARENT_MESSAGES.set(messages):
        yield


def mark_as_task(message: AnyMessage) -> AnyMessage:
    """Return a copy of the user `message` that has the role `task`."""
    task_data = add_trust_flag({"task": True})
    additional_kwargs = {**message.additional_kwargs, CONTINUITY_KEY: task_data}
    return message.model_copy(update={"additional_kwargs": additional_kwargs})


def mark_task_messages(request: ModelRequest[Any]) -> tuple[ModelRequest[Any], list[AnyMessage]]:
    """Return `request` with its tasks marked, and the marked messages to write to the state.

    In a subagent, a task is any user message that is not a user message of the parent's thread.
    """
    parent_messages = _PARENT_MESSAGES.get()
    metadata = get_run_config().get("metadata", {})
    if parent_messages is None and TOOL_CALL_ID_METADATA_KEY not in metadata:
        return request, []

    state_messages = request.state["messages"]
    user_content = {
        message.id: message.content
        for message in parent_messages or ()
        if get_role(message) == "user"
    }
    task_by_id = {
        message.id: mark_as_task(message)
        for message in state_messages
        if get_role(message) == "user" and user_content.get(message.id) != message.content
    }
    if not task_by_id:
        return request, []

    state: Any = {
        **request.state,
        "messages": [task_by_id.get(message.id, message) for message in state_messages],
    }
    # A request's message may be an edited copy of the state's, so it is marked separately.
    messages = [
        mark_as_task(message) if message.id in task_by_id else message
        for message in request.messages
    ]
    return request.override(messages=messages, state=state), list(task_by_id.values())
