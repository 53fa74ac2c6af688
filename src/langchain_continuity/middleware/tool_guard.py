"""Applies an agent's `allow` policy to every agent that runs inside one of its tool calls.

A subagent may have none of the library's middlewares. The policy therefore reaches it through a
context variable, as a callback handler that LangChain calls before it runs any tool.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import StructuredTool, ToolException
from langchain_core.tracers.context import register_configure_hook
from langgraph.prebuilt.tool_node import ToolInvocationError

from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.middleware.delegation import TOOL_CALL_ID_METADATA_KEY
from langchain_continuity.request.prefix import Tool, get_tool_name
from langchain_continuity.tool_selection.permissions import ToolPolicy, is_allowed

_ASYNC_POLICY_TIMEOUT_SECONDS = 30
"""Ends the wait if the parent's event loop is itself blocked by a synchronous subagent."""


class ForbiddenToolError(ToolInvocationError):
    """A parent agent's policy forbids a tool. `ToolNode` returns `message` to the model."""

    def __init__(self, tool_name: str) -> None:
        self.tool_name = tool_name
        self.message = f"Error: no tool named {tool_name} is available."
        ToolException.__init__(self, self.message)


@dataclass(frozen=True)
class _ParentPolicy:
    """The policy of one enclosing agent, with the tool call that it has already allowed."""

    policy: ToolPolicy
    context: Any
    running_tool_name: str
    event_loop: asyncio.AbstractEventLoop | None

    async def allows_tool(self, io: IO, tool: Tool) -> bool:
        if get_tool_name(tool) == self.running_tool_name:
            return True
        policy = self._evaluate_blocking if io.is_blocking else self.policy
        return await is_allowed(io, policy, tool, self.context)

    def _evaluate_blocking(self, name: str, context: Any) -> bool | Awaitable[bool]:
        """Call `policy`. From a worker thread, await an async result on the parent's loop."""
        result = self.policy(name, context)
        event_loop = self.event_loop
        if not inspect.isawaitable(result) or not event_loop or event_loop is _get_running_loop():
            return result
        coroutine: Coroutine[Any, Any, bool] = ASYNC.resolve_awaitable(result)
        future = asyncio.run_coroutine_threadsafe(coroutine, event_loop)
        return future.result(_ASYNC_POLICY_TIMEOUT_SECONDS)


class _ToolGuard(BaseCallbackHandler):
    """Raises before a tool runs that one of `policies` forbids.

    It is synchronous because LangChain discards an async handler's error in a synchronous run.
    """

    raise_error = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self, policies: tuple[_ParentPolicy, ...]) -> None:
        self.policies = policies

    async def allows_tool(self, io: IO, tool: Tool) -> bool:
        for policy in self.policies:
            if not await policy.allows_tool(io, tool):
                return False
        return True

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **kwargs: Any) -> None:
        metadata = kwargs.get("metadata") or {}
        # Application code that invokes a tool passes no call ID. A `ToolNode` passes the model's,
        # and repeats it in the metadata even if it is None.
        metadata_call_id = metadata.get(TOOL_CALL_ID_METADATA_KEY, "")
        if kwargs.get("tool_call_id") is None and metadata_call_id is not None:
            return
        tool = StructuredTool(name=serialized["name"], args_schema={}, metadata=metadata)
        if not run_blocking(self.allows_tool(BLOCKING, tool)):
            raise ForbiddenToolError(tool.name)


_TOOL_GUARD: ContextVar[_ToolGuard | None] = ContextVar("continuity_tool_guard", default=None)
register_configure_hook(_TOOL_GUARD, inheritable=False)


@contextmanager
def enforce_in_subagents(policy: ToolPolicy | None, request: ToolCallRequest) -> Iterator[None]:
    """Apply `policy`, in addition to those of enclosing agents, while the tool call runs.

    Args:
        policy: The agent's `allow` policy, if it has one.
        request: A tool call that `policy` allows. Its runtime context is passed to `policy`.
    """
    if policy is None:
        yield
        return
    outer_guard = _TOOL_GUARD.get()
    outer_policies = outer_guard.policies if outer_guard else ()
    parent_policy = _ParentPolicy(
        policy, request.runtime.context, request.tool_call["name"], _get_running_loop()
    )
    with _TOOL_GUARD.set(_ToolGuard((*outer_policies, parent_policy))):
        yield


async def remove_forbidden_tools(request: ModelRequest[Any], io: IO) -> ModelRequest[Any]:
    """Return `request` without the tools that an enclosing agent's policy forbids."""
    guard = _TOOL_GUARD.get()
    if guard is None:
        return request
    return request.override(
        tools=[tool for tool in request.tools if await guard.allows_tool(io, tool)]
    )


def _get_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
